#include "host/launch/attention.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <numeric>

#include "abi/tiling.h"
#include "host/launch/kernels.h"
#include "host/launch/sparse.h"

namespace sageattn {
namespace {

// What interleaved heads may occupy of L2. A causal kernel rereads all of it for each query block,
// and such heads read the same rows of a shared mask at about the same time.
constexpr int64_t kInterleavedBytes = 16 << 20;

void point_into(uint8_t* scratch, const ScratchLayout& layout, const Sizes& sizes, Params& params) {
  if (!params.items_claimed) point(params.items_claimed, scratch, 0);
  if (sizes.offsets) point(params.sequences, scratch, layout.sequences);
  if (params.mask.type > MaskType::kBool) point(params.mask.peaks, scratch, layout.mask_peaks);
  if (params.mask.rows > 1) point(params.mask.counts, scratch, layout.mask_counts);
  point(params.mask.flags, scratch, layout.mask_flags);
  point(params.mask.visible, scratch, layout.mask_visible);
  point(params.mask.runs, scratch, layout.mask_visible);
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

  const int64_t most_parts = (kMaxCount / (params.batch * sizes.kv_heads) - kSampleJobs) / 2;
  const int64_t passes = std::max(ceil_div(sizes.mean_keys(), kSampleRows), 1);
  const int64_t each = ceil_div(passes, std::clamp<int64_t>(most_parts, 1, kMaxScanParts));
  params.scan_parts = ceil_div(passes, each);  // as few as end as soon
  const int64_t heads_in_cache = kInterleavedBytes / (params.key_tiles * format.tile_bytes);
  const bool shares_biases = params.mask.peaks && params.mask.row_stride && sizes.mask_heads == 1;
  params.interleaved_heads =
      std::clamp<int64_t>(params.is_causal || shares_biases ? heads_in_cache : 1, 1,
                          sizes.batch * sizes.kv_heads) *
      (sizes.heads / sizes.kv_heads);

  const double score_scale = std::abs(scale) / std::log(2.0);
  params.scale = std::clamp<double>(scale, -FLT_MAX, FLT_MAX);
  params.score_scale = format.is_exact ? std::min<double>(score_scale, FLT_MAX)
                                       : std::min<double>(score_scale / format.dim, kHuge);
}

void prepare_keys(const Gpu& gpu, const Kernels& kernels, const Format& format,
                  const Params& params) {
  const Mask& mask = params.mask;
  const bool is_masked = mask.type != MaskType::kNone;
  if (params.sequences) gpu.launch(kernels.find_sequences, 1, &params);
  if (is_masked || (format.is_exact && format.is_persistent)) {
    const int entries = std::max({count_live_tiles(params), count_mask_rows(mask), 1});
    gpu.launch(kernels.clear, ceil_div(entries, kQuantizerThreads), &params);
  }
  if (mask.peaks) gpu.launch(kernels.find_mask_peaks, count_mask_rows(mask), &params);
  if (mask.is_of_blocks) {
    gpu.launch(kernels.classify_blocks, ceil_div(count_block_mask_scans(params), kQuantizerWarps),
               &params);
  } else if (is_masked) {
    gpu.launch(kernels.classify_mask, ceil_div(count_mask_blocks(params), kQuantizerWarps),
               &params);
  }
  if (format.is_exact) return;
  gpu.launch(kernels.statistics, params.batch * params.kv_heads * statistics_jobs(params), &params);
  gpu.launch(kernels.pack, tensor_batch(params) * params.kv_heads * params.key_tiles, &params);
}

// `sizes` count its rows, heads and samples. A dimension whose stride is 0 gets a single entry.
bool map_rows(const Gpu& gpu, const Tensor& tensor, const std::array<int64_t, 3>& sizes,
              uint32_t box_rows, MappedParams::Map& map) {
  const int64_t strides[] = {tensor.row_stride, tensor.head_stride, tensor.batch_stride};
  const int64_t whole_chunks = ceil_div(tensor.channels, 8) * 8;
  TensorBoxes boxes = {tensor.data, {uint64_t(tensor.channels)}, {}, {64, box_rows, 1, 1}};
  for (int i = 0; i < 3; ++i) {
    boxes.sizes[i + 1] = strides[i] ? sizes[i] : std::min<int64_t>(sizes[i], 1);
    boxes.byte_strides[i] = sizeof(uint16_t) * (strides[i] ? strides[i] : whole_chunks);
  }
  return gpu.map_tensor(boxes, &map);
}

void map_keys(const Gpu& gpu, MappedParams& params) {
  const Pages& pages = params.pages;
  const int box_keys = pages.columns > 1 ? std::gcd(pages.keys, kTileKeys) : kTileKeys;
  const int64_t rows = pages.keys ? pages.keys : params.k.rows;
  const auto map = [&](const Tensor& tensor, MappedParams::Map& to) {
    return tensor.is_chunked && (rows <= 1 || tensor.row_stride != 0) &&
           map_rows(gpu, tensor, {rows, params.kv_heads, pages.keys ? pages.count : params.batch},
                    box_keys, to);
  };
  if (!params.key_order && map(params.k, params.k_map) && map(params.v, params.v_map)) {
    params.box_keys = box_keys;
  }
}

// A bias for each score needs 128 entries for each query. At head dim 64 a stage has room for 64.
void map_bias(const Gpu& gpu, const Format& format, int block_queries, MappedParams& params) {
  const Mask& mask = params.mask;
  if (mask.entry_bytes != 2 || (mask.row_stride && format.dim < kTileKeys)) return;
  const Tensor bias = {static_cast<uint16_t*>(const_cast<void*>(mask.data)),
                       mask.batch_stride,
                       mask.head_stride,
                       mask.row_stride,
                       1,
                       mask.rows,
                       params.k.rows,
                       false,
                       false};
  const int rows = mask.row_stride ? block_queries : 1;
  if (map_rows(gpu, bias, {mask.rows, mask.heads, mask.batch}, rows, params.bias_map)) {
    params.bias_rows = rows;
  }
}

void attend(const Gpu& gpu, const Kernel& kernel, const Format& format, int block_queries,
            const Params& params) {
  if (!format.is_persistent) return gpu.launch(kernel, count_work(params, block_queries), &params);
  MappedParams mapped = {params, {}, {}, {}, 0, 0};
  if (format.is_exact) map_keys(gpu, mapped);
  if (format.value_type == Number::kE4m3) map_bias(gpu, format, block_queries, mapped);
  gpu.launch(kernel, gpu.multiprocessors(), &mapped);
}

// Computes the marked blocks again, in 16 bits and against all of their keys.
void redo_tripped_blocks(Gpu& gpu, Variant quantized, const Sizes& sizes, double scale,
                         Params params) {
  const Variant variant = quantized.exact(params.k.is_bfloat16);
  const Format& format = format_of(variant, sizes.head_dim);
  derive_scalars(format, sizes, scale, params);
  params.score_scale = std::min(params.score_scale, kHuge);  // as the first attempt's is capped
  params.guard.is_redoing = true, params.follows_packing = false;
  params.items_claimed += 1;
  params.selection = {}, params.split = {};
  if (params.mask.type == MaskType::kNone) params.key_order = nullptr;
  attend(gpu, kernels_for(gpu, variant, format).attend, format, format.block_queries, params);
}

}  // namespace

void launch_attention(int gpu_index, Variant variant, const Sizes& sizes, int tasks, double scale,
                      Params params, uint8_t* scratch) {
  const Format format = format_of(variant, sizes.head_dim);
  require(!(tasks & kAttendFewKeys) ||
              (format.has_few_keys_kernel && params.mask.type <= MaskType::kBool),
          "no kernel for few keys");
  const bool is_banded =
      params.is_causal || params.window_left < sizes.keys || params.window_right < sizes.queries;
  require(!(params.key_order && is_banded), "regrouped keys cannot have a band");
  const int block_queries = tasks & kAttendFewKeys ? kFewKeysQueries : format.block_queries;
  const ScratchLayout layout(format, sizes);
  point_into(scratch, layout, sizes, params);
  derive_scalars(format, sizes, scale, params);
  require(!params.split.items ||
              ((tasks & kAttend) && params.split.items <= count_work(params, block_queries)),
          "these items cannot be split");
  params.follows_packing = (tasks & kPrepareKeys) && !format.is_exact;
  if (is_whole_call(tasks) && !format.is_exact) {
    point(params.guard.blocks, scratch, layout.guard_blocks);
    point(params.guard.any_block, scratch, offsetof(Counters, any_block_tripped));
    params.guard.block_queries = block_queries;
  }

  Gpu& gpu = Gpu::at(variant.vendor(), gpu_index);
  const Kernels& kernels = kernels_for(gpu, variant, format);
  if (tasks & kPrepareKeys) prepare_keys(gpu, kernels, format, params);
  if (sizes.queries == 0) return;
  if (tasks & kPackQueries) {
    gpu.launch(kernels.queries, count_work(params, kQuantizerWarps * kWarpRows), &params);
  }
  if (params.selection.estimated) launch_selection(gpu, kernels, format, params);
  if (tasks & kAttend) attend(gpu, kernels.attend, format, block_queries, params);
  if (tasks & kAttendFewKeys) attend(gpu, kernels.attend_few_keys, format, block_queries, params);
  if (params.split.items) {
    gpu.launch(kernels.merge_parts, params.split.items * block_queries / kWarpRows, &params);
  }
  if (params.guard.blocks) redo_tripped_blocks(gpu, variant, sizes, scale, params);
}

}  // namespace sageattn
