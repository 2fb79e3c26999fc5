// Reading int8 sketches, and finding the direction along which a segment of them spreads most.
#pragma once
#include "common/base/bits.h"
#include "common/base/reduce.h"
#include "common/schedule/live_keys.h"

namespace sageattn {

// One head's sketches. A warp holds 32 rows: a group of kPieces lanes has a 16-byte piece of each
// row of its lanes.
template <int kDim>
struct Sketches {
  static constexpr int kPieces = kDim / 16;
  using Pieces = Chunk[kPieces];

  // The order is the caller's, so it may hold anything.
  DEVICE int row_at(int place) const { return minimum(maximum(order[place], 0), rows - 1); }

  DEVICE void load(Pieces& pieces, int own_row) const {
    const int own = lane_index() % kPieces;
    UNROLL for (int i = 0; i < kPieces; ++i) {
      const uint32_t row = from_lane(own_row, lane_index() - own + i);
      pieces[i] = *reinterpret_cast<const Chunk*>(bytes + (row * kDim + own * 16));
    }
  }

  DEVICE void prefetch(uint32_t row) const {
    UNROLL for (int byte = 0; byte < kDim; byte += 128) prefetch_to_l2(bytes + (row * kDim + byte));
  }

  // The product of the lane's own row. Each exchange halves the rows that a lane adds up.
  static DEVICE int dot(const Pieces& pieces, const Chunk& piece) {
    int sums[kPieces] = {};
    UNROLL for (int i = 0; i < 4 * kPieces; ++i) {
      sums[i / 4] = dot_int8x4(pieces[i / 4].pair[i % 4], piece.pair[i % 4], sums[i / 4]);
    }
    UNROLL for (int half = kPieces / 2; half > 0; half /= 2) {
      const bool is_high = lane_index() & half;
      UNROLL for (int i = 0; i < kPieces / 2; ++i) {
        if (i >= half) continue;
        const int low = sums[i], high = sums[i + half];
        sums[i] = (is_high ? high : low) + shuffle_xor(is_high ? low : high, half);
      }
    }
    return sums[0];
  }

  const uint8_t* bytes;  // 2^32 of them at most
  int32_t* order;
  int rows;
};

// From a sample of one row a thread: a few rounds of cutting it at its mean, and then pointing from
// one side's mean to the other's.
template <int kDim>
class Direction {
  static constexpr int kPieces = Sketches<kDim>::kPieces;
  using Pieces = typename Sketches<kDim>::Pieces;

 public:
  static constexpr int kBins = 256;

  DEVICE Direction(const Sketches<kDim>& sketches, Span places) {
    SHARED Shared shared;
    Pieces sample;
    sketches.load(sample,
                  sketches.row_at(places.first + sampled_rank(thread_index(), places.count)));
    const Columns columns(sample);
    const int warp = from_first_lane(thread_index() / kWarpLanes);

    columns.add_up(true, shared);
    const Sums all(shared);
    sync_block();
    bool is_right = thread_index() == kSampleRows / 2;
    int along;
    NO_UNROLL for (int round = 0; round < kRounds; ++round) {
      columns.add_up(is_right, shared);
      if (warp == 0) point(all, Sums(shared), shared);
      sync_block();
      piece_ = shared.direction[lane_index() % kPieces];
      along = Sketches<kDim>::dot(sample, piece_);
      is_right = kSampleRows * along > shared.all_along;
    }
    lowest_ = warp_minimum(along), highest_ = warp_maximum(along);
    if (lane_index() == 0) shared.lowest[warp] = lowest_, shared.highest[warp] = highest_;
    sync_block();
    lowest_ = warp_minimum(shared.lowest[lane_index() % kQuantizerWarps]);
    highest_ = warp_maximum(shared.highest[lane_index() % kQuantizerWarps]);
    for (shift_ = 0; (highest_ - lowest_) >> shift_ >= kBins;) ++shift_;
  }

  // Of the lane's own row.
  DEVICE int bin_of(const Pieces& pieces) const {
    const int along = Sketches<kDim>::dot(pieces, piece_);
    return (minimum(maximum(along, lowest_), highest_) - lowest_) >> shift_;
  }

 private:
  static constexpr int kRounds = 5;
  static constexpr int kLaneChannels = kDim / kWarpLanes;

  struct Shared {
    // By warp. A sum of 256 sketches fits 16 bits, so a word holds low + 65536 * high.
    int pairs[kQuantizerWarps][kDim / 2], rows[kQuantizerWarps];
    int lowest[kQuantizerWarps], highest[kQuantizerWarps];
    Chunk direction[kPieces];
    int all_along;  // the sample's sum
  };

  // A lane's pieces transposed, with four rows of one channel in each word.
  class Columns {
   public:
    DEVICE explicit Columns(const Pieces& pieces) {
      UNROLL for (int i = 0; i < 4 * kPieces; ++i) {
        const int channel = i % 16;
        const auto word = [&](int row) { return pieces[i / 16 * 4 + row].pair[channel / 4]; };
        words_[i / 16][channel] = pack_byte_of_each(channel % 4, word);
      }
    }

    // Over the threads whose own row is chosen.
    DEVICE void add_up(bool is_chosen, Shared& shared) const {
      const uint32_t lanes = lanes_where(is_chosen), warp = thread_index() / kWarpLanes;
      const uint32_t of_group = lanes >> lane_index() / kPieces * kPieces;
      const auto add = [&](int channel, int sum) {
        UNROLL for (int i = 0; i < kPieces / 4; ++i) {
          const uint32_t byte_for_each_bit = (of_group >> 4 * i & 15) * 0x00204081 & 0x01010101;
          sum = dot_int8x4(words_[i][channel], byte_for_each_bit, sum);
        }
        return sum;
      };
      UNROLL for (int i = 0; i < 8; ++i) {
        const int pair = across_warp<kPieces>(add(2 * i, add(2 * i + 1, 0) * 65536), Add());
        if (lane_index() < kPieces) shared.pairs[warp][lane_index() * 8 + i] = pair;
      }
      if (lane_index() == 0) shared.rows[warp] = count_bits(lanes);
      sync_block();
    }

   private:
    uint32_t words_[kPieces / 4][16];
  };

  // Of a lane's run of channels.
  struct Sums {
    DEVICE explicit Sums(const Shared& shared) {
      UNROLL for (int i = 0; i < kLaneChannels / 2; ++i) {
        int pair = 0;
        UNROLL for (const auto& pairs : shared.pairs) pair +=
            pairs[lane_index() * kLaneChannels / 2 + i];
        of[2 * i] = int16_t(pair), of[2 * i + 1] = (pair - of[2 * i]) >> 16;
      }
      UNROLL for (int of_warp : shared.rows) rows += of_warp;
    }
    int of[kLaneChannels], rows = 0;
  };

  static DEVICE void point(const Sums& all, const Sums& right, Shared& shared) {
    int apart[kLaneChannels], largest = 1, all_along = 0;
    UNROLL for (int c = 0; c < kLaneChannels; ++c) {
      apart[c] = kSampleRows * right.of[c] - right.rows * all.of[c];
      largest = maximum(largest, __builtin_abs(apart[c]));
    }
    largest = warp_maximum(largest);
    UNROLL for (int c = 0; c < kLaneChannels; ++c) {
      const int entry = apart[c] * 127 / largest;
      reinterpret_cast<int8_t*>(shared.direction)[lane_index() * kLaneChannels + c] = entry;
      all_along += entry * all.of[c];
    }
    all_along = warp_sum(all_along);
    if (lane_index() == 0) shared.all_along = all_along;
  }

  Chunk piece_;
  int lowest_, highest_, shift_;  // the sample's range, which the bins cover
};

}  // namespace sageattn
