// A warp's share of Q, K and V, loaded from the caller's tensors straight into the registers of
// matrix operands. The channels of the output are independent, so V too is loaded in whole runs.
#pragma once
#include "common/base/row_products.h"

namespace sageattn {

constexpr int kDecodeKeys = 16;  // of a step. They lie in one page.

// kSlice channels, from `first_channel` on.
template <int kSlice, Number kType, class Mma>
class DecodeOperands {
  static constexpr int kLaneKeys = kDecodeKeys / kRowLanes;
  static constexpr int kOwn = kLaneKeys / 2;  // registers of a lane, in one row of one product
  static constexpr int kChunks = kSlice / (kRowLanes * kChunkChannels);
  static constexpr int kKeyGroups = kDecodeKeys / kProductColumns;
  // Each row of B stands for runs of V's channels, and gives one of them to each product.
  static constexpr int kProducts = kSlice / kProductColumns;
  static constexpr int kRun = kProducts < kChunkChannels ? kProducts : kChunkChannels;
  struct alignas(2 * kRun) Run {
    uint32_t pair[kRun / 2];
  };

 public:
  using NegScores = float[kLaneRows * kLaneKeys];

  // The compiler takes each lane_index() for a new value, and would derive addresses from each.
  DEVICE explicit DecodeOperands(int first_channel)
      : b_row_(Mma::own_b_row()),
        first_column_(first_column()),
        key_channel_(first_channel + lane_channel(0)),
        value_channel_(first_channel + channel_in(0, b_row_)) {}

  // The key of the lane's n-th column of scores, and the slice's channel of its n-th one of sums.
  DEVICE int key_of(int n) const { return first_column_ + column_after_first(n); }
  DEVICE int channel_of(int n) const {
    constexpr int kColumns = kProductColumns / kRowLanes;
    return channel_in(n / kColumns, key_of(n % kColumns));
  }

  // position_of() maps 0 to 15 to the row and head of a query.
  template <class Locate>
  DEVICE void load_queries(const Rows& queries, Locate position_of) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const Position query = position_of(lane_row(row));
      UNROLL for (int i = 0; i < kChunks; ++i) {
        queries_[row][i] = queries.at({query.row, channel_of_chunk(i), query.head});
      }
    }
  }
  DEVICE void flip_queries(uint32_t bits) {
    UNROLL for (int i = 0; i < kLaneRows * kChunks; ++i) {
      UNROLL for (uint32_t& pair : queries_[i / kChunks][i % kChunks].pair) pair ^= bits;
    }
  }

  DEVICE void load_keys(const Rows& keys, int first_key) {
    UNROLL for (int group = 0; group < kKeyGroups; ++group) {
      const int key = first_key + group * kProductColumns + b_row_;
      keys.read_once(keys_[group], RunPattern<1, kRowLanes * kChunkChannels>{{key}, key_channel_});
    }
  }

  // Keys before `first_seen` may hold a NaN, which a weight of zero would not keep out.
  DEVICE void load_values(const Rows& values, int first_key, int first_seen = INT32_MIN) {
    UNROLL for (int n = 0; n < kLaneKeys; ++n) {
      const int key = first_key + key_of(n), row = key < first_seen ? kNoRow : key;
      values.read_once(values_[n], RunPattern<1, kRun * kProductColumns>{{row}, value_channel_});
    }
  }

  // Two lanes take a key, and each one a line of 128 bytes.
  static DEVICE void prefetch(const Rows& rows, int first_key, int first_channel) {
    const int lane = lane_index();
    rows.prefetch<64>({first_key + lane / 2, first_channel + lane % 2 * 64});
  }

  DEVICE void multiply_keys(NegScores& neg_scores) const {
    multiply_rows<kType, Mma>(neg_scores, queries_, keys_);
  }

  // `p` is the lane's own weights, packed in order.
  DEVICE void add_values(float* sums, const uint32_t* p) const {
    uint32_t a[Mma::kARegisters];
    Mma::template from_results<2>(a, p);
    UNROLL for (int product = 0; product < kProducts; ++product) {
      const auto of_key = [&](int n) {
        return values_[n][product / kRun].pair[product % kRun / 2];
      };
      uint32_t own[kOwn], b[Mma::kBRegisters];
      UNROLL for (int i = 0; i < kOwn; ++i) {
        own[i] = pack_halves(product % 2, of_key(2 * i), of_key(2 * i + 1));
      }
      Mma::b_from_own(b, own);
      float* d = sums + product * kProductResults;
      Mma::template multiply<kType>(d, a, b, d);
    }
  }

 private:
  static constexpr int channel_in(int product, int column) {
    return (product / kRun * kProductColumns + column) * kRun + product % kRun;
  }
  DEVICE int channel_of_chunk(int i) const { return key_channel_ + i * kRowLanes * kChunkChannels; }

  int b_row_, first_column_, key_channel_, value_channel_;
  Chunk queries_[kLaneRows][kChunks], keys_[kKeyGroups][kChunks];
  Run values_[kLaneKeys][kProducts / kRun];
};

}  // namespace sageattn
