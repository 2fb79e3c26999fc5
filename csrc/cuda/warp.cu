// The kernels of every other NVIDIA GPU, for one head dim.
#include "mma.cuh"
// After Mma.
#include "common/kernels.h"

namespace sageattn {

SAGEATTN_MMA_VARIANTS(SAGEATTN_QUANTIZED_ATTENTION)
SAGEATTN_EXACT_VARIANTS(SAGEATTN_ATTENTION, WarpLoop)

}  // namespace sageattn
