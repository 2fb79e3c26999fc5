#include "host/launch/byte_cache.h"

#include "host/launch/kernels.h"
#include "host/launch/scratch.h"

namespace sageattn {
namespace {

void launch(int gpu_index, int target, Kernel DecodeKernels::* kernel, int blocks,
            const void* params) {
  Gpu& gpu = Gpu::at(vendor_of(target), gpu_index);
  if (blocks > 0) gpu.launch(decode_kernels_for(gpu, target).*kernel, blocks, params);
}

int row_blocks(const ByteCache& cache, int heads, const Tensor& tensor, int turns = 1) {
  return cache.batch * heads * ceil_div(tensor.rows, turns * cache.block_rows());
}

}  // namespace

void launch_edit(int gpu_index, int target, const CacheParams& params) {
  const ByteCache& cache = params.cache;
  launch(gpu_index, target, &DecodeKernels::edit, ceil_div(cache.batch, kCacheThreads), &params);
  launch(gpu_index, target, &DecodeKernels::narrow, row_blocks(cache, cache.heads, params.k),
         &params);
}

void launch_widening(int gpu_index, int target, const CacheParams& params) {
  const int blocks = row_blocks(params.cache, 2 * params.cache.heads, params.k, kWideningTurns);
  launch(gpu_index, target, &DecodeKernels::widen, blocks, &params);
}

void launch_survey(int gpu_index, int target, const VouchParams& params) {
  const int blocks = params.cache.batch * params.query_heads;
  launch(gpu_index, target, &DecodeKernels::survey, blocks, &params);
}

void launch_vouching(int gpu_index, int target, const VouchParams& params) {
  const int blocks = row_blocks(params.cache, params.query_heads, params.q);
  launch(gpu_index, target, &DecodeKernels::vouch, blocks, &params);
}

}  // namespace sageattn
