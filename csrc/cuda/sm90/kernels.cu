// Hopper's kernels for one head dim.
#include "cuda/sm90/mainloop.cuh"
#include "mma.cuh"
// After Mma.
#include "common/kernels.h"

namespace sageattn {

template <class Recipe>
using HopperLoop = HopperAttention<kDim, Recipe>;

SAGEATTN_RECIPE(fast, Fast, HopperLoop)
SAGEATTN_RECIPE(accurate, Accurate, HopperLoop)
SAGEATTN_RECIPE(fp8, Fp8, HopperLoop)

#if SAGEATTN_HEAD_DIM == 128
static_assert(kHasFewKeysKernel<kDim, Fast>);
using FewKeysLoop = HopperAttention<kDim, Fast, kFewKeysQueries>;
SAGEATTN_KERNEL(attend_fast_few_keys, FewKeysLoop::kThreads, 1, FewKeysLoop)
#endif

}  // namespace sageattn
