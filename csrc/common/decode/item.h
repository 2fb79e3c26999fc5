// The work of one thread block of the split-KV kernel.
#pragma once
#include "abi/decode_params.h"
#include "common/schedule/sequences.h"

namespace sageattn {

constexpr int kDecodeKeys = 16;  // of a step

// Its rows and keys. Blocks that read the same or neighbouring bytes run together.
struct DecodeItem {
  // length_of() gives a sample's number of keys.
  template <class LengthOf>
  DEVICE DecodeItem(const DecodeParams& params, LengthOf length_of) {
    uint32_t index = block_index();
    const auto next_digit = [&](uint32_t base) {
      const int digit = index % base;
      return index /= base, digit;
    };
    first_row = next_digit(params.row_blocks) * kDecodeRows;
    kv_head = next_digit(params.kv_heads), split = next_digit(params.splits), batch = index;
    group = uint32_t(params.query_heads) / params.kv_heads;
    rows = minimum(params.q.rows * int(group) - first_row, kDecodeRows);

    band = Band(params.q.rows, length_of(batch), params.window_left, params.window_right, false);
    const int first = first_seen() / kDecodeKeys * kDecodeKeys;
    const int end = band.end(query(rows - 1).row);
    const int share = ceil_div(maximum(end - first, 0), params.splits * kDecodeKeys) * kDecodeKeys;
    first_key = first + split * share, end_key = minimum(first_key + share, end);
  }

  // Its head counts from the group's first.
  DEVICE Position query(int row) const {
    return {int((first_row + row) / group), 0, int((first_row + row) % group)};
  }
  DEVICE Rows queries(const DecodeParams& params) const {
    return {params.q, batch, int(kv_head * group), {0, params.q.rows}};
  }
  DEVICE int first_seen() const { return band.first(query(0).row); }

  int batch, kv_head, split, first_row, rows, first_key, end_key;
  uint32_t group;
  Band band;
};

// A lane's place in the products of a step. The compiler takes each lane_index() for a new value,
// and would derive addresses from each.
template <class Mma>
struct DecodeLane {
  static constexpr int kKeys = kDecodeKeys / kRowLanes;  // its columns of a row of scores
  static constexpr int kKeyGroups = kDecodeKeys / kProductColumns;

  // The key of its n-th column of scores.
  DEVICE int key_of(int n) const { return first + column_after_first(n); }

  // Each row of B stands for runs of kRun of V's channels, and gives one of them to each product.
  template <int kRun>
  static constexpr int channel_in(int product, int column) {
    return (product / kRun * kProductColumns + column) * kRun + product % kRun;
  }
  // The slice's channel of its n-th column of sums.
  template <int kRun>
  DEVICE int channel_of(int n) const {
    constexpr int kColumns = kProductColumns / kRowLanes;
    return channel_in<kRun>(n / kColumns, key_of(n % kColumns));
  }

  // `p` is the lane's own weights, packed in order. pair_of(product, n) gives that product's
  // channel of the values of its keys n and n + 1.
  template <Number kType, int kProducts, class PairOf>
  static DEVICE void add_values(float* sums, const uint32_t* p, PairOf pair_of) {
    uint32_t a[Mma::kARegisters];
    Mma::template from_results<2>(a, p);
    UNROLL for (int product = 0; product < kProducts; ++product) {
      uint32_t own[kKeys / 2], b[Mma::kBRegisters];
      UNROLL for (int i = 0; i < kKeys / 2; ++i) own[i] = pair_of(product, 2 * i);
      Mma::b_from_own(b, own);
      float* d = sums + product * kProductResults;
      Mma::template multiply<kType>(d, a, b, d);
    }
  }

  int b_row = Mma::own_b_row(), first = first_column();
};

}  // namespace sageattn
