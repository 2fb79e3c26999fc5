// The layout of scratch memory, for the kernels that write it, those that read it and the host.
#pragma once
#include <cstdint>

#include "common/params.h"
#include "common/recipe.h"

namespace sageattn {

constexpr int kWarpLoopQueries = 128;  // of a thread block
constexpr int kWarpSlabs = 2;          // of 16 queries, in each of its warps
constexpr int kQuantizerThreads = 256;
constexpr int kSampleRows = 256;
constexpr int kMaxScanParts = 16;

// Thread blocks per KV head: one each to sample K, Q and V, and the parts of K's and V's scans.
constexpr int statistics_jobs(const Params& params) { return 3 + 2 * params.scan_parts; }

// A channel's mean magnitude is share * size. All zeros count as all ones.
template <int kDim>
struct alignas(16) Profile {
  float share[kDim];
  float size;
};

template <int kDim>
struct HeadStatistics {
  // From the first kernel, for the second.
  float centre[kDim];  // subtracted from K
  Profile<kDim> queries, keys;
  float value_size[kDim];  // for int8 V only
  float key_peak[kMaxScanParts][kDim], value_peak[kMaxScanParts][kDim];

  // From the second, for the mainloop.
  float query_gain[kDim];
  float gained_centre[kDim];  // centre / query_gain
  float value_step[kDim];     // what one unit of packed V is worth
};

template <int kDim>
constexpr HeadStatistics<kDim>& statistics_of(const Params& params, int kv_head) {
  return static_cast<HeadStatistics<kDim>*>(params.statistics)[kv_head];
}

// A matrix operand is stored in the tensor cores' swizzled order. Each group of 8 rows is cut into
// strips up to 128 bytes wide, and a strip's 16-byte pieces trade places according to their line,
// so that a column of 8 pieces meets no bank twice.
constexpr int strip_bytes(int row_bytes) { return row_bytes < 128 ? row_bytes : 128; }
constexpr uint32_t operand_offset(int row_bytes, uint32_t row, uint32_t byte) {
  const uint32_t width = strip_bytes(row_bytes);
  const uint32_t in_strip = row % 8 * width + byte % width;
  return row / 8 * 8 * row_bytes + byte / width * 8 * width + (in_strip ^ in_strip / 128 * 16);
}

// 128 keys of one head, padded with zeros, exactly as the mainloop wants them in shared memory:
// an int8 operand with one row per key, then V in one or two parts. A part is an operand with one
// row per channel, followed for int8 by its keys' scales.
template <int kDim, class Recipe>
struct Tile {
  static constexpr int kKeyBytes = kTileKeys * kDim;
  static constexpr int kElementBytes = Recipe::kValueType == ValueType::kFloat16 ? 2 : 1;
  static constexpr int kValueRowBytes = Recipe::kValueKeys * kElementBytes;
  static constexpr int kScaleBytes = Recipe::kValueType == ValueType::kInt8 ? 4 : 0;
  static constexpr int kValuePartBytes = kDim * kValueRowBytes + Recipe::kValueKeys * kScaleBytes;
  static constexpr int kValueBytes = kTileKeys / Recipe::kValueKeys * kValuePartBytes;
  static constexpr int kBytes = kKeyBytes + kValueBytes;

  // A lane's output columns come in pairs, 8 apart. This order makes them 8 adjacent channels.
  static constexpr int value_row(int channel) {
    return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
  }
  // 8-bit P holds four keys a register: those of the lane's columns of costs, with no shuffle.
  static constexpr int key_in_value_column(int column) {
    if (kElementBytes == 2) return column;
    return column / 16 * 16 + column % 2 * 8 + column % 16 / 2;
  }
};

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

}  // namespace sageattn
