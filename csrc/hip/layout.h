// Where RDNA's matrix instructions read their operands, and leave their results.
#pragma once
#include "wmma.h"

namespace sageattn {

// Products are transposed, so a lane has one of a warp's 16 rows, and shares it with lane ^ 16.
constexpr int kRowLanes = 2, kRowLaneStride = 16;
constexpr int kLaneRows = 1;

DEVICE int lane_row(int) { return Wmma::b_row(); }
DEVICE int lane_in_row() { return lane_index() / kRowLaneStride; }

// In a product, they take turns with runs of 8 columns. `n` counts the lane's columns.
constexpr int kProductColumns = 16;
constexpr int element(int, int n) { return n; }
constexpr int row_of_element(int) { return 0; }
constexpr int column_after_first(int n) { return n / 8 * 16 + n % 8; }
DEVICE int first_column() { return Wmma::first_result(); }

// A lane's output columns are 8 adjacent channels as they are.
constexpr int value_row(int channel) { return channel; }
DEVICE void trade_channel_pairs(uint32_t (&)[4]) {}
// A register of 8-bit P holds its four keys in the order 0, 2, 1, 3. On gfx12 a lane also reads
// 16 adjacent bytes of V for two products, so the middle runs of each 32 keys trade places.
constexpr int key_in_byte_column(int column) {
  const int run = Wmma::kSplitsRows ? column / 8 % 2 * 2 + column / 16 % 2 : column / 8 % 4;
  return column / 32 * 32 + run * 8 + (column & 4) + column % 2 * 2 + column / 2 % 2;
}

// A matrix operand is stored in groups of 16 rows, and each group in columns of 16-byte pieces.
// A wave then reads adjacent bytes, at constant offsets from one address. Rows 8 to 11 trade places
// with 12 to 15, so that 8 adjacent lanes meet no bank twice in the order of either A or B.
constexpr uint32_t operand_offset(int row_bytes, uint32_t row, uint32_t byte) {
  const uint32_t place = (row ^ (row & 8) / 2) % 16;
  return row / 16 * 16 * row_bytes + byte / 16 * 256 + place * 16 + byte % 16;
}

}  // namespace sageattn
