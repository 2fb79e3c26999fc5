// Hopper's kernels for one head dim.
#include "attention_sm90.cuh"
#include "kernels.cuh"

namespace sageattn {

template <class Recipe>
using Attention = HopperAttention<kDim, Recipe>;

SAGEATTN_RECIPE(fast, Fast, Attention, 1)
SAGEATTN_RECIPE(accurate, Accurate, Attention, 1)

}  // namespace sageattn
