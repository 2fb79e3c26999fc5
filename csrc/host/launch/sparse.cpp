#include "host/launch/sparse.h"

#include <algorithm>

namespace sageattn {
namespace {

constexpr int64_t kMostRegroupedRows = 1 << 24;  // a label holds a row and a byte
constexpr int64_t kWeightBytes = 128 << 20;      // of a round of heads, unless one takes more

// The same call, with each block's mean query in place of its queries.
Params with_mean_queries(Params params, const Format& format) {
  const int64_t rows = params.selection.query_blocks, head_stride = rows * format.dim;
  params.q = {params.selection.query_means,
              params.query_heads * head_stride,
              head_stride,
              format.dim,
              1,
              int32_t(rows),
              format.dim,
              params.q.is_bfloat16,
              true};
  params.query_order = nullptr;
  params.guard = {};
  params.slabs = params.selection.mean_slabs;
  return params;
}

}  // namespace

RegroupLayout::RegroupLayout(int padded_dim, const Sizes& sizes) {
  require(std::max(sizes.queries, sizes.keys) <= kMostRegroupedRows, "too many rows to regroup");
  const int64_t rows[] = {sizes.heads * sizes.queries, sizes.kv_heads * sizes.keys};
  for (const int side : {0, 1}) {
    sketches[side] = take(sizes.batch * rows[side] * padded_dim);
    labels[side] = take(sizes.batch * rows[side] * sizeof(uint32_t));
  }
}

void launch_regrouping(int gpu_index, Variant variant, const Sizes& sizes, Params params,
                       uint8_t* scratch) {
  const Format format = format_of(variant, sizes.head_dim);
  const RegroupLayout layout(format.dim, sizes);
  params.batch = sizes.batch, params.query_heads = sizes.heads, params.kv_heads = sizes.kv_heads;
  for (const int side : {0, 1}) {
    point(params.groupings[side].sketches, scratch, layout.sketches[side]);
    point(params.groupings[side].labels, scratch, layout.labels[side]);
    params.groupings[side].block_rows = side == 0 ? format.block_queries : kTileKeys;
  }
  const int64_t heads = sizes.batch * (sizes.heads + sizes.kv_heads);
  const int64_t most_blocks =
      std::max(ceil_div(sizes.queries, format.block_queries), ceil_div(sizes.keys, kTileKeys));
  require(heads * most_blocks <= kMaxCount, "too many heads or rows");

  Gpu& gpu = Gpu::at(variant.vendor(), gpu_index);
  const Kernels& kernels = kernels_for(gpu, variant, format);
  const int sketch_blocks = sizes.heads * ceil_div(sizes.queries, kSketchRows) +
                            sizes.kv_heads * ceil_div(sizes.keys, kSketchRows);
  gpu.launch(kernels.sketch, sizes.batch * sketch_blocks, &params);
  for (params.level = 0; 1 << params.level < most_blocks; ++params.level) {
    gpu.launch(kernels.split, heads << params.level, &params);
  }
}

SelectionLayout::SelectionLayout(const Format& format, const Sizes& sizes)
    : query_blocks(ceil_div(sizes.queries, format.block_queries)) {
  const int64_t heads = sizes.batch * sizes.heads, tiles = sizes.key_tiles();
  const int64_t head_bytes = query_blocks * tiles * sizeof(float);
  require(query_blocks > 0 && query_blocks * tiles <= kMaxCount,
          "no blocks, or too many, to choose from");
  round_heads = std::clamp<int64_t>(kWeightBytes / head_bytes, 1, heads);
  estimates = take(heads * query_blocks * format.estimate_bytes);
  query_means = take(heads * query_blocks * format.dim * sizeof(uint16_t));
  slabs = take(heads * ceil_div(query_blocks, kWarpRows) * format.slab_bytes);
  value_means = take(sizes.batch * sizes.kv_heads * tiles * format.dim * sizeof(float));
  weights = take(round_heads * head_bytes);
}

void place_selection(const Format& format, const Sizes& sizes, uint8_t* scratch,
                     Selection& selection) {
  const SelectionLayout layout(format, sizes);
  point(selection.estimates, scratch, layout.estimates);
  point(selection.query_means, scratch, layout.query_means);
  point(selection.mean_slabs, scratch, layout.slabs);
  point(selection.value_means, scratch, layout.value_means);
  point(selection.weights, scratch, layout.weights);
  selection.block_queries = format.block_queries;
  selection.query_blocks = layout.query_blocks;
  selection.round_heads = layout.round_heads;
}

void launch_selection(const Gpu& gpu, const Kernels& kernels, const Format& format, Params params) {
  Selection& selection = params.selection;
  const int heads = params.batch * params.query_heads, blocks = selection.query_blocks;
  gpu.launch(kernels.pool, heads * blocks + params.batch * params.kv_heads * params.key_tiles,
             &params);
  Params means = with_mean_queries(params, format);
  gpu.launch(kernels.queries, count_work(means, kQuantizerWarps * kWarpRows), &means);

  const int scorers = ceil_div(blocks, kScoredQueries) * ceil_div(params.key_tiles, kScoredTiles);
  for (; selection.first_head < heads; selection.first_head += selection.round_heads) {
    selection.round_heads = std::min(selection.round_heads, heads - selection.first_head);
    means.selection = selection;
    gpu.launch(kernels.score, selection.round_heads * scorers, &means);
    gpu.launch(kernels.select, ceil_div(selection.round_heads * blocks, kQuantizerWarps), &params);
  }
}

}  // namespace sageattn
