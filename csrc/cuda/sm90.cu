// Hopper's kernels for one head dim, under the names that the host library asks for.
#include "attention_sm90.cuh"
#include "common/pack.h"
#include "common/statistics.h"

namespace sageattn {

constexpr int kDim = SAGEATTN_HEAD_DIM;

#define KERNEL(name, threads, resident_blocks, ...)                      \
  extern "C" __global__ void __launch_bounds__(threads, resident_blocks) \
      name(const __grid_constant__ Params params) {                      \
    __VA_ARGS__::run(params);                                            \
  }

using FastAttention = HopperAttention<kDim, Fast>;
using AccurateAttention = HopperAttention<kDim, Accurate>;

KERNEL(sageattn_statistics, kQuantizerThreads, 2, Statistics<kDim>)
KERNEL(sageattn_pack_fast, kQuantizerThreads, 2, Packer<kDim, Fast>)
KERNEL(sageattn_pack_accurate, kQuantizerThreads, 2, Packer<kDim, Accurate>)
KERNEL(sageattn_attend_fast, FastAttention::kThreads, 1, FastAttention)
KERNEL(sageattn_attend_accurate, AccurateAttention::kThreads, 1, AccurateAttention)

}  // namespace sageattn
