// The kernels of every other NVIDIA GPU, for one head dim.
#include "common/attention.h"
#include "kernels.cuh"
#include "mma.cuh"

namespace sageattn {

template <class Recipe>
using Attention = WarpAttention<kDim, Recipe, Mma>;

SAGEATTN_RECIPE(fast, WarpFast, Attention, 2)
SAGEATTN_RECIPE(accurate, WarpAccurate, Attention, 2)

}  // namespace sageattn
