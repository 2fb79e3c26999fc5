#include "host/launch/sparse.h"

#include <algorithm>

namespace sageattn {
namespace {

constexpr int64_t kMostRegroupedRows = 1 << 24;  // a label holds a row and a byte
constexpr int64_t kMostTiles = 1 << 23;          // of all heads, which a KeyBlock can count
constexpr int64_t kRowsOfWarp = 512;             // a longer segment is split by several
constexpr int64_t kSelectionBytes = 128 << 20;   // of a round of heads, unless one takes more

// What the pool kernel has written, in the type of `like`.
Tensor means(uint16_t* data, int64_t heads, int rows, int dim, const Tensor& like) {
  const int64_t head_stride = int64_t(rows) * dim;
  return {data, heads * head_stride, head_stride, dim, 1, rows, dim, like.is_bfloat16, true};
}

// The same call, with each block's mean query in place of its queries.
Params with_mean_queries(Params params, const Format& format) {
  const Selection& selection = params.selection;
  params.q = means(selection.query_means, params.query_heads, selection.query_blocks, format.dim,
                   params.q);
  params.query_order = nullptr;
  return params;
}

// The same call with the pools for keys, all of them live, and the tails for tiles.
Params with_pools(Params params, const Format& format) {
  const int pools = params.key_tiles * kTilePools, first_tile = first_tail_tile(params, 0);
  params.k = means(params.selection.key_pools, params.kv_heads, pools, format.dim, params.k);
  params.v = means(params.selection.value_pools, params.kv_heads, pools, format.dim, params.v);
  params.tiles += first_tile * format.tile_bytes, params.k_scales += first_tile;
  params.key_tiles = count_tail_tiles(params);
  params.mask = {}, params.guard = {}, params.key_order = nullptr;
  params.is_causal = false, params.window_left = params.window_right = kMaxCount;
  params.packs_pools = true;
  return params;
}

int count_scan_parts(const Params& params, int queries) {
  return params.selection.round_heads * ceil_div(queries, kScannedQueries) *
         ceil_div(params.key_tiles, kScannedTiles);
}

void select_round(const Gpu& gpu, const Kernels& kernels, const Format& format,
                  const Params& params) {
  const Selection& selection = params.selection;
  const int heads = selection.round_heads, blocks = selection.query_blocks;
  if (!selection.reuses_plan) {
    const Params of_means = with_mean_queries(params, format);
    gpu.launch(kernels.score, count_scan_parts(params, blocks), &of_means);
  }
  if (selection.probes == kProbes) {
    gpu.launch(kernels.scout, heads * ceil_div(params.q.rows, kScannedQueries), &params);
  }
  if (!selection.reuses_plan) {
    gpu.launch(kernels.rank, ceil_div(heads * blocks, kQuantizerWarps), &params);
  }
  if (selection.probes) {
    gpu.launch(kernels.probe, count_scan_parts(params, selection.probes), &params);
    gpu.launch(kernels.judge, heads * selection.probes, &params);
  }
  gpu.launch(kernels.choose, heads * ceil_div(blocks, kQuantizerWarps), &params);
}

}  // namespace

RegroupLayout::RegroupLayout(int padded_dim, const Sizes& sizes) {
  require(std::min(sizes.queries, sizes.keys) > 0, "no rows to regroup");
  require(std::max(sizes.queries, sizes.keys) <= kMostRegroupedRows, "too many rows to regroup");
  const int64_t rows[] = {sizes.heads * sizes.queries, sizes.kv_heads * sizes.keys};
  for (const int side : {0, 1}) {
    projections[side] =
        take(sizes.batch * sizes.kv_heads * padded_dim * kSketchDim * sizeof(uint16_t));
    sketches[side] = take(sizes.batch * rows[side] * sizeof(PackedSketch));
    labels[side] = take(sizes.batch * rows[side] * sizeof(uint32_t));
  }
}

void launch_regrouping(int gpu_index, Variant variant, const Sizes& sizes, Params params,
                       uint8_t* scratch) {
  const Format format = format_of(variant, sizes.head_dim);
  const RegroupLayout layout(format.dim, sizes);
  params.batch = sizes.batch, params.query_heads = sizes.heads, params.kv_heads = sizes.kv_heads;
  for (const int side : {0, 1}) {
    point(params.groupings[side].projections, scratch, layout.projections[side]);
    point(params.groupings[side].sketches, scratch, layout.sketches[side]);
    point(params.groupings[side].labels, scratch, layout.labels[side]);
    params.groupings[side].block_rows = side == 0 ? format.block_queries : kTileKeys;
  }
  const int64_t heads = sizes.batch * (sizes.heads + sizes.kv_heads);
  const int64_t most_blocks =
      std::max(ceil_div(sizes.queries, format.block_queries), ceil_div(sizes.keys, kTileKeys));
  require(2 * heads * most_blocks <= kMaxCount, "too many heads or rows");

  Gpu& gpu = Gpu::at(variant.vendor(), gpu_index);
  const Kernels& kernels = kernels_for(gpu, variant, format);
  gpu.launch(kernels.project, 2 * sizes.batch * sizes.kv_heads, &params);
  const int64_t of_queries = sizes.heads * ceil_div(sizes.queries, kTileKeys);
  gpu.launch(kernels.sketch, sizes.batch * (of_queries + sizes.kv_heads * sizes.key_tiles()),
             &params);

  const auto split = [&](int64_t rows) {
    params.segment_warps = 1;
    while (params.segment_warps < kQuantizerWarps && params.segment_warps * kRowsOfWarp < rows) {
      params.segment_warps *= 2;
    }
    const int teams = kQuantizerWarps / params.segment_warps;
    gpu.launch(kernels.split, ceil_div(count_all_segments(params), teams), &params);
  };
  for (params.level = 0; 1 << params.level < most_blocks; ++params.level) {
    split(std::max(sizes.queries, sizes.keys) >> params.level);
  }
  for (params.cut_keys = kTileKeys / 2; params.cut_keys >= kPoolKeys; params.cut_keys /= 2) {
    split(2 * params.cut_keys);
  }
}

SelectionLayout::SelectionLayout(const Format& format, const Sizes& sizes, int64_t probes)
    : query_blocks(ceil_div(sizes.queries, format.block_queries)) {
  const int64_t heads = sizes.batch * sizes.heads, tiles = sizes.key_tiles();
  const int64_t tail_tiles = ceil_div(tiles, kTailTiles), kv_heads = sizes.batch * sizes.kv_heads;
  require(probes == 0 || probes == kFewProbes || probes == kProbes, "bad number of probes");
  require(query_blocks > 0 && query_blocks * tiles <= kMaxCount &&
              kv_heads * (tiles + tail_tiles) < kMostTiles,
          "no blocks, or too many, to choose from");
  const int64_t demand_bytes = query_blocks * tiles * sizeof(Demand);
  const int64_t probe_bytes = probes * tiles * sizeof(ProbedTile),
                verdict_bytes = probes * sizeof(Verdict);
  const int64_t key_bytes = probes == kProbes ? sizes.keys * sizeof(uint32_t) : 0;
  const int64_t head_bytes = demand_bytes + key_bytes + probe_bytes + verdict_bytes;
  round_heads = std::clamp<int64_t>(kSelectionBytes / head_bytes, 1, heads);
  const int64_t row_bytes = format.dim * sizeof(uint16_t);
  estimated = take(heads * query_blocks * tail_tiles * sizeof(uint32_t));
  suspects = take(heads * kSuspects * sizeof(uint32_t));
  query_means = take(heads * query_blocks * row_bytes);
  key_pools = take(kv_heads * tiles * kTilePools * row_bytes);
  value_pools = take(kv_heads * tiles * kTilePools * row_bytes);
  demands = take(round_heads * demand_bytes);
  tiles_of_keys = take(round_heads * key_bytes);
  probed_tiles = take(round_heads * probe_bytes);
  verdicts = take(round_heads * verdict_bytes);
}

void place_selection(const Format& format, const SelectionLayout& layout, uint8_t* scratch,
                     Selection& selection) {
  point(selection.estimated, scratch, layout.estimated);
  point(selection.suspects, scratch, layout.suspects);
  point(selection.query_means, scratch, layout.query_means);
  point(selection.key_pools, scratch, layout.key_pools);
  point(selection.value_pools, scratch, layout.value_pools);
  point(selection.demands, scratch, layout.demands);
  point(selection.tiles_of_keys, scratch, layout.tiles_of_keys);
  point(selection.probed_tiles, scratch, layout.probed_tiles);
  point(selection.verdicts, scratch, layout.verdicts);
  selection.tile_bytes = format.tile_bytes;
  selection.block_queries = format.block_queries;
  selection.query_blocks = layout.query_blocks;
  selection.round_heads = layout.round_heads;
}

void launch_selection(const Gpu& gpu, const Kernels& kernels, const Format& format, Params params) {
  const Params pools = with_pools(params, format);
  gpu.launch(kernels.pack, params.batch * params.kv_heads * pools.key_tiles, &pools);
  if (!params.selection.reuses_plan) {
    gpu.launch(kernels.pool, ceil_div(count_mean_queries(params), kQuantizerWarps), &params);
  }
  params.lse = nullptr;  // or quantizing a query would also find its shift
  Selection& selection = params.selection;
  const int heads = params.batch * params.query_heads;
  for (; selection.first_head < heads; selection.first_head += selection.round_heads) {
    selection.round_heads = std::min(selection.round_heads, heads - selection.first_head);
    select_round(gpu, kernels, format, params);
  }
}

}  // namespace sageattn
