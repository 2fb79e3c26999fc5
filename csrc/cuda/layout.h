// Where NVIDIA's matrix instructions read their operands, and leave their results.
#pragma once
#include "platform.h"

namespace sageattn {

// A warp holds 16 rows: four adjacent lanes share a row, and a lane has two rows, 8 apart.
constexpr int kRowLanes = 4, kRowLaneStride = 1;
constexpr int kLaneRows = 2;

DEVICE int lane_row(int row) { return lane_index() / kRowLanes + 8 * row; }
DEVICE int lane_in_row() { return lane_index() % kRowLanes; }

// In a product, they take turns with pairs of columns. `n` counts the lane's columns of one row.
constexpr int kProductColumns = 8;
constexpr int element(int row, int n) { return n / 2 * 4 + row * 2 + n % 2; }
constexpr int row_of_element(int index) { return index / 2 % 2; }
constexpr int column_after_first(int n) { return n / 2 * 8 + n % 2; }
DEVICE int first_column() { return 2 * lane_in_row(); }

// This order of V's channels makes a lane's output columns 8 adjacent channels.
constexpr int value_row(int channel) {
  return channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
}
// In the channels' own order, a lane has a pair from each of four runs of 8. This gives each lane
// of the row one whole run instead, and the same trade turns it back.
DEVICE void trade_channel_pairs(uint32_t (&pair)[4]) {
  UNROLL for (int bit = 1; bit < kRowLanes; bit *= 2) {
    const bool is_upper = lane_index() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t got = shuffle_xor(is_upper ? pair[i] : pair[i | bit], bit);
      pair[i] = is_upper ? got : pair[i], pair[i | bit] = is_upper ? pair[i | bit] : got;
    }
  }
}
// 8-bit P holds four keys a register: those of the lane's columns of scores, with no shuffle.
constexpr int key_in_byte_column(int column) {
  return column / 16 * 16 + column % 2 * 8 + column % 16 / 2;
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

}  // namespace sageattn
