// The kernels of every other NVIDIA GPU, for one head dim.
#include "mma.cuh"
// After Mma.
#include "common/kernels.h"

namespace sageattn {

SAGEATTN_RECIPE(fast, WarpFast, WarpLoop)
SAGEATTN_RECIPE(accurate, WarpAccurate, WarpLoop)
#if __CUDA_ARCH__ >= 890
SAGEATTN_RECIPE(fp8, WarpFp8, WarpLoop)
#endif

}  // namespace sageattn
