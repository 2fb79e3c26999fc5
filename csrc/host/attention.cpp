#include "host/attention.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>
#include <mutex>
#include <tuple>

#include "common/recipe.h"
#include "common/tiles.h"
#include "host/driver.h"

namespace sageattn {
namespace {

// What a round of heads may occupy of L2. A causal kernel rereads all of it for each query block.
constexpr int64_t kRoundBytes = 16 << 20;

// The sizes that the kernels get from their template arguments.
struct Format {
  int dim;
  int64_t statistics_bytes, tile_bytes;
};

template <int kDim, class FastRecipe, class AccurateRecipe>
Format format_of(Precision precision) {
  return {kDim, sizeof(HeadStatistics<kDim>),
          precision == Precision::kFast ? Tile<kDim, FastRecipe>::kBytes
                                        : Tile<kDim, AccurateRecipe>::kBytes};
}

template <int kDim>
Format format_of(Variant variant) {
  return variant.target == Variant::kHopper
             ? format_of<kDim, Fast, Accurate>(variant.precision)
             : format_of<kDim, WarpFast, WarpAccurate>(variant.precision);
}

Format format_of(Variant variant, int head_dim) {
  return head_dim <= 64 ? format_of<64>(variant) : format_of<128>(variant);
}

int count_tiles(int keys) { return std::max(1, ceil_div(keys, kTileKeys)); }

struct Kernels {
  Kernel statistics, pack, attend;
};

std::string file_of(int target, int dim) {
  const std::string suffix = "_d" + std::to_string(dim);
  return target == Variant::kPtx ? "ptx" + suffix + ".ptx"
                                 : "sm" + std::to_string(target) + suffix + ".cubin";
}

const Kernels& kernels_for(Gpu& gpu, Variant variant, const Format& format) {
  static std::mutex mutex;
  static std::map<std::tuple<Gpu*, int, Precision, int>, Kernels> loaded;
  const std::lock_guard lock(mutex);
  const std::tuple key(&gpu, variant.target, variant.precision, format.dim);
  if (const auto known = loaded.find(key); known != loaded.end()) return known->second;
  const std::string file = file_of(variant.target, format.dim);
  const std::string name = variant.precision == Precision::kFast ? "fast" : "accurate";
  const int shared_bytes = variant.target == Variant::kHopper ? gpu.most_shared_bytes() : 0;
  return loaded[key] = {gpu.load(file, "sageattn_statistics_" + name, 0),
                        gpu.load(file, "sageattn_pack_" + name, 0),
                        gpu.load(file, "sageattn_attend_" + name, shared_bytes)};
}

}  // namespace

ScratchLayout::ScratchLayout(Variant variant, int64_t kv_heads, int64_t keys, int head_dim) {
  const auto aligned = [](int64_t bytes) { return bytes + (-bytes & (kScratchAlignment - 1)); };
  const Format format = format_of(variant, head_dim);
  const int64_t tile_count = kv_heads * count_tiles(keys);
  statistics = kScratchAlignment;
  key_steps = statistics + aligned(kv_heads * format.statistics_bytes);
  tiles = key_steps + aligned(tile_count * sizeof(float));
  end = tiles + tile_count * format.tile_bytes;
}

void launch_attention(int gpu_index, Variant variant, double scale, Params params,
                      uint8_t* scratch) {
  const int kv_heads = params.batch * params.kv_heads;
  const Format format = format_of(variant, params.q.channels);
  const ScratchLayout layout(variant, kv_heads, params.k.rows, params.q.channels);
  params.items_claimed = reinterpret_cast<int32_t*>(scratch);
  params.statistics = scratch + layout.statistics;
  params.key_steps = reinterpret_cast<float*>(scratch + layout.key_steps);
  params.tiles = scratch + layout.tiles;

  params.key_tiles = count_tiles(params.k.rows);
  params.scan_parts = std::clamp(ceil_div(params.k.rows, kSampleRows), 1, kMaxScanParts);
  const int64_t heads_in_cache = kRoundBytes / (params.key_tiles * format.tile_bytes);
  params.heads_per_round = std::clamp<int64_t>(params.is_causal ? heads_in_cache : 1, 1, kv_heads) *
                           (params.query_heads / params.kv_heads);
  params.scale = std::clamp<double>(scale, -FLT_MAX, FLT_MAX);
  params.score_scale = std::min<double>(std::abs(scale) / std::log(2.0) / format.dim, kHuge);

  Gpu& gpu = Gpu::at(gpu_index);
  const Kernels& kernels = kernels_for(gpu, variant, format);
  gpu.launch(kernels.statistics, kv_heads * statistics_jobs(params), &params);
  gpu.launch(kernels.pack, kv_heads * params.key_tiles, &params);
  const int query_blocks =
      params.batch * params.query_heads * ceil_div(params.q.rows, kWarpLoopQueries);
  gpu.launch(kernels.attend,
             variant.target == Variant::kHopper ? gpu.multiprocessors() : query_blocks, &params);
}

}  // namespace sageattn
