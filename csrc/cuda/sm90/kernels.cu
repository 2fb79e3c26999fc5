// Hopper's kernels for one head dim.
#include "cuda/sm90/mainloop.cuh"
#include "mma.cuh"
// After Mma.
#include "common/kernels.h"

namespace sageattn {

template <class Recipe>
struct Attention<HopperLoop, Recipe> : HopperAttention<kDim, Recipe> {};

SAGEATTN_HOPPER_VARIANTS(SAGEATTN_QUANTIZED_ATTENTION)
SAGEATTN_EXACT_VARIANTS(SAGEATTN_ATTENTION, HopperLoop)
SAGEATTN_QUANTIZER(queries_fast, Queries<kDim, Fast>)  // whose norms have a limit

#define SAGEATTN_MERGER(number, name, Recipe, Loop) \
  SAGEATTN_KERNEL(merge_##name, kWarpLanes, 1, PartMerger<kDim, Recipe>)
SAGEATTN_HOPPER_VARIANTS(SAGEATTN_MERGER)
#if SAGEATTN_HEAD_DIM <= 128
SAGEATTN_EXACT_VARIANTS(SAGEATTN_MERGER, HopperLoop)
#endif

#if SAGEATTN_HEAD_DIM == 128
static_assert(HopperLoop::kHasFewKeysKernel<kDim, Fast>);
using FewKeysAttention = HopperAttention<kDim, Fast, kFewKeysQueries>;
SAGEATTN_ENTRY(attend_fast_few_keys, MappedParams, FewKeysAttention::kThreads, 1, FewKeysAttention)
#endif

}  // namespace sageattn
