#include "host/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>
#include <mutex>
#include <tuple>

#include "common/tiles.h"
#include "host/driver.h"

namespace sageattn {
namespace {

// What a round of heads may occupy of L2. A causal kernel rereads all of it for each query block.
constexpr int64_t kRoundBytes = 16 << 20;

struct Kernels {
  Kernel find_sequences, clear_live_keys, find_mask_peaks, classify_mask;
  Kernel statistics, pack, queries, attend;
};

const Kernels& kernels_for(Gpu& gpu, Variant variant, const Format& format) {
  static std::mutex mutex;
  static std::map<std::tuple<Gpu*, int, RecipeId, int>, Kernels> loaded;
  const std::lock_guard lock(mutex);
  const std::tuple key(&gpu, variant.target, variant.recipe, format.dim);
  if (const auto known = loaded.find(key); known != loaded.end()) return known->second;
  const std::string file = code_object_of(variant, format), recipe = format.recipe_name;
  const auto load = [&](const std::string& name, int shared_bytes = 0) {
    return gpu.load(file, "sageattn_" + name, shared_bytes);
  };
  const int attend_bytes = format.block_queries ? format.shared_bytes : gpu.most_shared_bytes();
  const Kernels kernels = {load("find_sequences"),    load("clear_live_keys"),
                           load("find_mask_peaks"),   load("classify_mask"),
                           load("statistics"),        load("pack_" + recipe),
                           load("queries_" + recipe), load("attend_" + recipe, attend_bytes)};
  return loaded[key] = kernels;
}

void point_into(uint8_t* scratch, const ScratchLayout& layout, const Sizes& sizes, Params& params) {
  const auto point = [&](auto*& pointer, int64_t offset) {
    pointer = static_cast<std::decay_t<decltype(pointer)>>(static_cast<void*>(scratch + offset));
  };
  if (!params.items_claimed) point(params.items_claimed, 0);
  if (sizes.offsets) point(params.sequences, layout.sequences);
  if (params.mask.type > MaskType::kBool) point(params.mask.peaks, layout.mask_peaks);
  point(params.mask.flags, layout.mask_flags);
  point(params.mask.visible, layout.mask_visible);
  point(params.mask.live, layout.mask_live);
  point(params.statistics, layout.statistics);
  point(params.key_steps, layout.key_steps);
  point(params.tiles, layout.tiles);
  if (sizes.keeps_queries) point(params.slabs, layout.slabs);
}

void derive_scalars(const Format& format, const Sizes& sizes, double scale, Params& params) {
  params.batch = sizes.samples();
  params.query_heads = sizes.heads;
  params.kv_heads = sizes.kv_heads;
  params.key_tiles = sizes.key_tiles();
  params.has_int8_values = format.has_int8_values;

  const int64_t mean_keys = sizes.keys / std::max<int64_t>(sizes.offsets - 1, 1);
  const int64_t most_parts = (kMaxCount / (params.batch * sizes.kv_heads) - 3) / 2;
  params.scan_parts = std::clamp<int64_t>(ceil_div(mean_keys, kSampleRows), 1,
                                          std::min<int64_t>(kMaxScanParts, most_parts));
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

void launch_attention(int gpu_index, Variant variant, const Sizes& sizes, int steps, double scale,
                      Params params, uint8_t* scratch) {
  const Format format = format_of(variant, sizes.head_dim);
  point_into(scratch, ScratchLayout(format, sizes), sizes, params);
  derive_scalars(format, sizes, scale, params);

  Gpu& gpu = Gpu::at(variant.vendor(), gpu_index);
  const Kernels& kernels = kernels_for(gpu, variant, format);
  if (steps & kPackKeys) {
    if (params.sequences) gpu.launch(kernels.find_sequences, 1, &params);
    if (params.mask.type != MaskType::kNone) scan_mask(gpu, kernels, params);
    if (!format.is_exact) {
      gpu.launch(kernels.statistics, params.batch * params.kv_heads * statistics_jobs(params),
                 &params);
    }
    gpu.launch(kernels.pack, tensor_batch(params) * params.kv_heads * params.key_tiles, &params);
  }
  if (sizes.queries == 0) return;
  if (steps & kPackQueries) {
    gpu.launch(kernels.queries, count_work(params, kQuantizerWarps * kWarpRows), &params);
  }
  if (steps & kAttend) {
    const int queries = format.block_queries;
    gpu.launch(kernels.attend, queries ? count_work(params, queries) : gpu.multiprocessors(),
               &params);
  }
}

}  // namespace sageattn
