#include "host/launch/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "abi/tiling.h"
#include "host/launch/kernels.h"
#include "host/launch/sparse.h"

namespace sageattn {
namespace {

// What a round of heads may occupy of L2. A causal kernel rereads all of it for each query block.
constexpr int64_t kRoundBytes = 16 << 20;

void point_into(uint8_t* scratch, const ScratchLayout& layout, const Sizes& sizes, Params& params) {
  if (!params.items_claimed) point(params.items_claimed, scratch, 0);
  if (sizes.offsets) point(params.sequences, scratch, layout.sequences);
  if (params.mask.type > MaskType::kBool) point(params.mask.peaks, scratch, layout.mask_peaks);
  point(params.mask.flags, scratch, layout.mask_flags);
  point(params.mask.visible, scratch, layout.mask_visible);
  point(params.mask.live, scratch, layout.mask_live);
  point(params.statistics, scratch, layout.statistics);
  point(params.k_scales, scratch, layout.k_scales);
  point(params.tiles, scratch, layout.tiles);
  if (sizes.keeps_queries) point(params.slabs, scratch, layout.slabs);
}

void derive_scalars(const Format& format, const Sizes& sizes, double scale, Params& params) {
  params.batch = sizes.samples();
  params.query_heads = sizes.heads;
  params.kv_heads = sizes.kv_heads;
  params.key_tiles = sizes.key_tiles();
  params.has_int8_values = format.value_type == Number::kInt8;

  const int64_t most_parts = (kMaxCount / (params.batch * sizes.kv_heads) - 3) / 2;
  const int64_t passes = std::max(ceil_div(sizes.mean_keys(), kSampleRows), 1);
  const int64_t each = ceil_div(passes, std::clamp<int64_t>(most_parts, 1, kMaxScanParts));
  params.scan_parts = ceil_div(passes, each);  // as few as end as soon
  const int64_t heads_in_cache = kRoundBytes / (params.key_tiles * format.tile_bytes);
  params.heads_per_round =
      std::clamp<int64_t>(params.is_causal ? heads_in_cache : 1, 1, sizes.batch * sizes.kv_heads) *
      (sizes.heads / sizes.kv_heads);

  const double score_scale = std::abs(scale) / std::log(2.0);
  params.scale = std::clamp<double>(scale, -FLT_MAX, FLT_MAX);
  params.score_scale = format.is_exact ? std::min<double>(score_scale, FLT_MAX)
                                       : std::min<double>(score_scale / format.dim, kHuge);
}

void scan_mask(const Gpu& gpu, const Kernels& kernels, const Params& params) {
  const Mask& mask = params.mask;
  gpu.launch(kernels.clear_live_keys, ceil_div(count_live_tiles(params), kQuantizerThreads),
             &params);
  if (mask.peaks) gpu.launch(kernels.find_mask_peaks, mask.batch * mask.heads * mask.rows, &params);
  gpu.launch(kernels.classify_mask, ceil_div(count_mask_blocks(params), kQuantizerWarps), &params);
}

}  // namespace

void launch_attention(int gpu_index, Variant variant, const Sizes& sizes, int tasks, double scale,
                      Params params, uint8_t* scratch) {
  const Format format = format_of(variant, sizes.head_dim);
  require(format.has_few_keys_kernel || !(tasks & kAttendFewKeys), "no kernel for few keys");
  point_into(scratch, ScratchLayout(format, sizes), sizes, params);
  derive_scalars(format, sizes, scale, params);
  params.follows_packing = (tasks & kPackKeys) != 0;

  Gpu& gpu = Gpu::at(variant.vendor(), gpu_index);
  const Kernels& kernels = kernels_for(gpu, variant, format);
  if (tasks & kPackKeys) {
    if (params.sequences) gpu.launch(kernels.find_sequences, 1, &params);
    if (params.mask.type != MaskType::kNone) scan_mask(gpu, kernels, params);
    if (!format.is_exact) {
      gpu.launch(kernels.statistics, params.batch * params.kv_heads * statistics_jobs(params),
                 &params);
    }
    gpu.launch(kernels.pack, tensor_batch(params) * params.kv_heads * params.key_tiles, &params);
  }
  if (sizes.queries == 0) return;
  if (tasks & kPackQueries) {
    gpu.launch(kernels.queries, count_work(params, kQuantizerWarps * kWarpRows), &params);
  }
  if (params.selection.chosen) launch_selection(gpu, kernels, format, params);
  const int blocks =
      format.is_persistent ? gpu.multiprocessors() : count_work(params, format.block_queries);
  if (tasks & kAttend) gpu.launch(kernels.attend, blocks, &params);
  if (tasks & kAttendFewKeys) gpu.launch(kernels.attend_few_keys, blocks, &params);
}

}  // namespace sageattn
