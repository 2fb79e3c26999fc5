#include "host/launch/decode.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "host/launch/kernels.h"
#include "host/launch/scratch.h"

namespace sageattn {
namespace {

constexpr int kFewParts = 3, kFewRows = 1024;
constexpr int kMostMergeBlocks = 1 << 20;  // which then take more rows, in turns

int64_t count_rows(int batch, const DecodeParams& params) {
  return int64_t(batch) * params.query_heads * params.q.rows;
}

// Contiguous: all outputs, and then all log-sum-exps.
States states_in(float* scratch, int batch, const ByteDecodeParams& params) {
  const int64_t head = params.q.rows, sample = params.query_heads * head, part = batch * sample;
  const int64_t dim = decoded_columns(params);
  return {scratch,
          scratch + params.splits * part * dim,
          {part * dim, sample * dim, head * dim, dim, 1},
          {part, sample, head, 1},
          StateType::kFloat32};
}

States after_first(States states) {
  states.outputs = static_cast<float*>(states.outputs) + states.output_strides[0];
  states.lses += states.lse_strides[0];
  return states;
}

}  // namespace

int decoded_columns(const ByteDecodeParams& params) {
  return params.cache.keys ? params.cache.width + kTallies : params.q.channels;
}

int64_t decode_floats(int batch, const ByteDecodeParams& params) {
  return params.splits * count_rows(batch, params) * (decoded_columns(params) + 1);
}

void launch_decode(int gpu_index, int target, int batch, double scale, ByteDecodeParams params,
                   float* scratch) {
  params.row_blocks = ceil_div(params.query_heads / params.kv_heads * params.q.rows, kDecodeRows);
  const int64_t blocks = int64_t(batch) * params.kv_heads * params.row_blocks * params.splits;
  require(blocks <= kMaxCount, "too many heads, rows or splits");
  params.query_flip = scale < 0 ? 0 : kPairSignBits;
  params.score_scale = std::min<double>(std::abs(scale) / std::log(2.0), FLT_MAX);
  const States merged = params.results;
  if (params.splits > 1) params.results = states_in(scratch, batch, params);

  Gpu& gpu = Gpu::at(vendor_of(target), gpu_index);
  // With nearly all multiprocessors loading, more bytes in flight only slow the memory down. But a
  // step of the 8-bit cache has half as many.
  params.prefetches = params.cache.keys || 4 * blocks <= 3 * gpu.multiprocessors();
  const int dim = params.cache.keys ? params.cache.width : params.q.channels;
  const int kind = params.cache.keys ? 2 : params.q.is_bfloat16;
  const int size = dim <= 64 ? 0 : dim <= kSliceChannels ? 1 : 2;
  gpu.launch(decode_kernels_for(gpu, target).decode[kind][size], blocks, &params);
  if (params.splits == 1) return;
  launch_merge(gpu_index, target,
               {params.results, after_first(params.results), merged, params.splits, batch,
                params.query_heads, params.q.rows, decoded_columns(params)});
}

void launch_merge(int gpu_index, int target, const MergeParams& params) {
  Gpu& gpu = Gpu::at(vendor_of(target), gpu_index);
  const DecodeKernels& kernels = decode_kernels_for(gpu, target);
  const int rows = params.batch * params.heads * params.rows;
  if (params.parts > kFewParts && rows <= kFewRows) {
    const bool is_wide = params.channels > kSliceChannels;
    gpu.launch(is_wide ? kernels.merge_wide_splits : kernels.merge_splits, rows, &params);
  } else {
    gpu.launch(kernels.merge, std::min(ceil_div(rows, kMergeWarps), kMostMergeBlocks), &params);
  }
}

void launch_mend(int gpu_index, int target, const MendParams& params) {
  Gpu& gpu = Gpu::at(vendor_of(target), gpu_index);
  // With an odd number of blocks, a warp's lanes seldom get the same query of different heads.
  const int blocks = ceil_div(params.rows, kMendWarps * 32) | 1;
  gpu.launch(decode_kernels_for(gpu, target).mend_rows, blocks, &params);
}

}  // namespace sageattn
