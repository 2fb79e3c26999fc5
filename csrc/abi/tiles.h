// The layout of scratch memory, for the kernels that write it, those that read it and the host.
#pragma once
#include <cstdint>

#include "abi/params.h"
#include "abi/recipe.h"

namespace sageattn {

constexpr int kWarpRows = 16;
constexpr int kQuantizerWarps = 8, kQuantizerThreads = 32 * kQuantizerWarps;
constexpr int kSampleRows = 256;
constexpr int kMaxScanParts = 16;
// The queries that share one byte of a mask's flags for each tile.
constexpr int kMaskRowShift = 6, kMaskRows = 1 << kMaskRowShift;
constexpr int kBlockMaskRows = 16;  // of a mask of blocks, that one warp scans

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

// Counts that a launch and its kernel must agree on.
constexpr int tensor_batch(const Params& params) { return params.query_offsets ? 1 : params.batch; }
constexpr int count_blocks(const Params& params, int rows, int block_rows) {
  return params.query_offsets ? rows / block_rows + params.batch : ceil_div(rows, block_rows);
}
constexpr int count_work(const Params& params, int queries) {
  return tensor_batch(params) * params.query_heads * count_blocks(params, params.q.rows, queries);
}
constexpr int count_guard_blocks(const Params& params) {
  return count_work(params, params.guard.block_queries);
}
// Thread blocks per KV head: those that sample K, Q and V, and the parts of K's and V's scans.
constexpr int kSampleJobs = 4;
constexpr int statistics_jobs(const Params& params) { return kSampleJobs + 2 * params.scan_parts; }
constexpr int live_heads(int mask_heads, int kv_heads) { return mask_heads == 1 ? 1 : kv_heads; }
constexpr int count_live_tiles(const Params& params) {
  return params.mask.batch * live_heads(params.mask.heads, params.kv_heads) * params.key_tiles;
}
constexpr int count_mask_rows(const Mask& mask) { return mask.batch * mask.heads * mask.rows; }
constexpr int count_stripes(int mask_rows, int row_shift) {  // of kMaskRows queries
  return ceil_div(mask_rows, kMaskRows >> row_shift);
}
constexpr int count_mask_blocks(const Params& params) {
  const Mask& mask = params.mask;
  return mask.batch * mask.heads * count_stripes(mask.rows, mask.row_shift) * params.key_tiles;
}
constexpr int count_block_mask_scans(const Params& params) {
  const Mask& mask = params.mask;
  return mask.batch * mask.heads * ceil_div(mask.rows, kBlockMaskRows) *
         ceil_div(params.key_tiles, 32);
}

// Of one level of regrouping, in one head. `side` is 0 for Q and 1 for K.
constexpr int count_segments(const Params& params, int side) {
  return params.cut_keys ? side * ceil_div(params.k.rows, 2 * params.cut_keys) : 1 << params.level;
}
constexpr int count_all_segments(const Params& params) {
  return params.batch * (params.query_heads * count_segments(params, 0) +
                         params.kv_heads * count_segments(params, 1));
}
constexpr int count_mean_queries(const Params& params) {
  return params.batch * params.query_heads * params.selection.query_blocks;
}
constexpr bool is_diffuse(const Params& params, int kv_head) {
  return params.diffuse_heads && params.diffuse_heads[kv_head];
}

// All heads' tail tiles follow all heads' own tiles. The first is counted from the head's own.
constexpr int count_tail_tiles(const Params& params) {
  return ceil_div(params.key_tiles, kTailTiles);
}
constexpr int first_tail_tile(const Params& params, int kv_head) {
  return (params.batch * params.kv_heads - kv_head) * params.key_tiles +
         kv_head * count_tail_tiles(params);
}

// A channel's mean magnitude is share * size. All zeros count as all ones.
template <int kDim>
struct alignas(16) Profile {
  float share[kDim];
  float size;
  int live_channels;  // whose magnitude is not 0
};

// What the guard knows of a KV head. The statistics kernel starts these, and each tile raises them.
struct alignas(16) KeyLimits {
  // The largest of any tile. A norm that is not finite fails every query, as it must where K or V
  // is not finite, or V varies in too few channels.
  float scale, norm;
  float variance_factor;  // above 1 if few of K's channels vary, or K was stored in 8 bits
};
// An output row that is smaller than these, as a sum of magnitudes, may be mostly rounding error.
struct alignas(16) OutputLimits {
  float of_range;  // 0 unless a row of V is too small for its scales, or few channels dominate
  float of_cancellation;  // for one key. It falls with the square root of their number,
  int keys;               // which is at most this.
};

// What turns a row's weighted mean of packed V into its output.
template <int kDim>
struct ValueScales {
  float channel_scale[kDim];  // packed V times this is V
  OutputLimits least;
};

template <int kDim>
struct HeadStatistics {
  // From the first kernel, for the second.
  float centre[kDim];  // subtracted from K
  Profile<kDim> queries, keys;
  float value_mean[kDim], value_size[kDim];  // the sizes are for int8 V only
  float key_peak[kMaxScanParts][kDim], value_peak[kMaxScanParts][kDim];

  // From the second, for the mainloop.
  float query_gain[kDim];
  float gained_centre[kDim];  // centre / query_gain
  float value_centre[kDim];   // subtracted from int8 V
  KeyLimits key_limits;
  ValueScales<kDim> values;
};

// Scratch memory starts with these. Each of a call's two attention kernels has its own counter.
struct Counters {
  int32_t items_claimed[2], any_block_tripped;
};

template <int kDim>
constexpr HeadStatistics<kDim>& statistics_of(const Params& params, int kv_head) {
  return static_cast<HeadStatistics<kDim>*>(params.statistics)[kv_head];
}

// The scales of some keys' rows of int8 V. Key i has place value_row(i), so that a lane reads runs.
struct alignas(16) RowScaleRun {
  static constexpr float kOffset = -128;  // makes every logarithm negative
  // The inverses are float16, and so are their products with P and a few sums of those.
  static constexpr float kInverseGain = 0x1p-9f, kLeastInverse = 0x1p-17f, kMostInverse = 16;
  static constexpr int kKeys = 8;

  float log2_scale[kKeys];  // log2(scale) + kOffset
  uint16_t inverse[kKeys];  // kInverseGain / scale
};

// 128 keys of one head, padded with zeros, in the byte order that the mainloop reads from shared
// memory: an operand with one row per key, then V in one or two parts. A part is an operand with
// one row per channel, and for int8 its RowScaleRuns. The platform's layout.h orders bytes.
template <int kDim, class Recipe>
struct Tile {
  static constexpr int kKeyRowBytes = kDim * bytes_of(Recipe::kKeyType);
  static constexpr int kKeyBytes = kTileKeys * kKeyRowBytes;
  static constexpr int kElementBytes = bytes_of(Recipe::kValueType);
  static constexpr int kValueKeys = Recipe::kIsInSteps ? kStepKeysOf<kDim, Recipe> : kTileKeys;
  static constexpr int kValueRowBytes = kValueKeys * kElementBytes;
  static constexpr int kScaleBytes = Recipe::kValueType == Number::kInt8
                                         ? kValueKeys / RowScaleRun::kKeys * sizeof(RowScaleRun)
                                         : 0;
  static constexpr int kValuePartBytes = kDim * kValueRowBytes + kScaleBytes;
  static constexpr int kValueBytes = kTileKeys / kValueKeys * kValuePartBytes;
  static constexpr int kBytes = kKeyBytes + kValueBytes;
};

struct alignas(16) QueryScales {
  float q_scale[kWarpRows];    // times k_scale, turns a product of Q and K into log2 units
  float lse_shift[kWarpRows];  // what centring K takes from a row's scores
};

// 16 queries, ready to multiply.
template <int kDim, class Recipe>
struct alignas(128) QuerySlab {
  uint8_t operand[kWarpRows * Tile<kDim, Recipe>::kKeyRowBytes];
  QueryScales scales;
};

// The same queries' sums over one part of their keys.
template <int kDim>
struct PartialSlab {
  float sums[kWarpRows * (kDim + 8)];
  QueryScales scales;
};

}  // namespace sageattn
