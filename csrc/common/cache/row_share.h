// A lane's share of one row, and the rotation between the caller's channels and the stored ones.
//
//   caller's = signs * Hadamard(gains * stored)
//
// The signs spread a regular pattern of channels. The gains, from 1 to 9/8, keep the equal numbers
// that a sparse row rotates to from all rounding the same way.
#pragma once
#include "abi/byte_cache.h"
#include "common/base/fragment.h"
#include "common/base/reduce.h"
#include "common/base/rows.h"

namespace sageattn {

constexpr float kStepError = 0.288675f;  // of rounding to an integer, as a root mean square

// Likewise that of one of the caller's channels, in a row whose scale is 1.
DEVICE float rounding_error(const ByteCache& cache) {
  constexpr float kMeanGain = 17.0f / 16;
  return kMeanGain * kStepError * square_root(cache.rotated_channels());
}

// About that of a row of V.
DEVICE float value_norm(const ByteCache& cache, float scale) {
  return scale * (rounding_error(cache) * square_root(cache.width) * (kValueSteps / kStepError));
}

// The row of a [batch, head, row] tensor that a thread works on, in the first of its block's turns.
// It may lie past the last.
struct OwnRow {
  DEVICE OwnRow(const ByteCache& cache, uint32_t heads, int rows, int turns = 1) {
    const int block_rows = turns * cache.block_rows();
    const uint32_t blocks = ceil_div(rows, block_rows), index = block_index() / blocks;
    batch = index / heads, head = index % heads;
    row = block_index() % blocks * block_rows + thread_index() / cache.row_lanes;
  }
  int batch, head, row;
};

// It has a run of 8 channels from each half of the caller's row, so that a warp's accesses have no
// gaps, and 16 adjacent bytes of the stored one. All lanes of a warp must take part in each step.
class RowShare {
 public:
  DEVICE explicit RowShare(const ByteCache& cache)
      : cache_(cache), lane_(thread_index() & (cache.row_lanes - 1)) {
    UNROLL for (int i = 0; i < kShareChannels; ++i) hashes_[i] = channel_hash(first_byte() + i);
  }
  // For a loop over rows, whose every turn would work them out again.
  DEVICE void hold_hashes() { UNROLL for (uint32_t& each : hashes_) each = held(each); }

  DEVICE int first_byte() const { return lane_ * kShareChannels; }
  DEVICE bool holds_channels() const { return first_byte() < cache_.width; }

  DEVICE void load(const Rows& rows, int row, int head = 0) {
    Chunk chunks[2];
    rows.load(chunks, [&](int half) {
      return Position{holds_channels() ? row : kNoRow, channel_of(half), head};
    });
    rows.unpack(chunks, x);
  }
  DEVICE void store(const Tensor& tensor, const Rows& rows, int row) const {
    Chunk chunks[2];
    pack(tensor, x, chunks);
    UNROLL for (int half = 0; half < 2; ++half) {
      rows.store<1>(RunPattern<1, 0>{{holds_channels() ? row : kNoRow}, channel_of(half)},
                    [&](int) { return chunks[half]; });
    }
  }

  // To the stored channels, before their gains. Dividing first keeps every sum in range.
  DEVICE void rotate() {
    const float unit = 1.0f / cache_.rotated_channels();
    UNROLL for (int i = 0; i < kShareChannels; ++i) x[i] *= with_sign(i, unit);
    multiply_by_hadamard();
  }
  // From the stored channels, times `scale`.
  DEVICE void rotate_back(float scale) {
    UNROLL for (int i = 0; i < kShareChannels; ++i) x[i] *= gain(i);
    multiply_by_hadamard();
    UNROLL for (int i = 0; i < kShareChannels; ++i) x[i] *= with_sign(i, scale);
  }
  DEVICE float gain(int i) const { return as_float(as_bits(1.0f) | hashes_[i] >> 12); }

  DEVICE float peak() const {  // NaN if the row has one
    return over_row([](float each) { return absolute(each); }, MaximumOrNan());
  }
  DEVICE float size() const {
    return over_row([](float each) { return absolute(each); }, Add());
  }
  DEVICE float squares(float factor) const {
    return over_row([&](float each) { return (each * factor) * (each * factor); }, Add());
  }

  float x[kShareChannels];

 private:
  DEVICE int channel_of(int half) const { return lane_ * kChunkChannels + half * cache_.width / 2; }

  DEVICE float with_sign(int i, float y) const {
    return as_float(as_bits(y) ^ hashes_[i] & 1u << 31);
  }

  // Butterflies go from the lowest bit of a stored channel's number to the highest.
  DEVICE void multiply_by_hadamard() {
    UNROLL for (int bit = 1; bit < kShareChannels; bit *= 2) {
      UNROLL for (int i = 0; i < kShareChannels; ++i) {
        if (i & bit) continue;
        const float low = x[i], high = x[i | bit];
        x[i] = low + high, x[i | bit] = low - high;
      }
    }
    for_each_lane_bit(cache_.rotated_channels() / kShareChannels, [&](int bit) {
      const float sign = lane_ & bit ? -1.0f : 1.0f;
      UNROLL for (float& each : x) each = multiply_add(each, sign, shuffle_xor(each, bit));
    });
  }

  template <class Term, class Combine>
  DEVICE float over_row(Term term, Combine combine) const {
    float all = 0;
    UNROLL for (float each : x) all = combine(all, term(each));
    for_each_lane_bit(cache_.row_lanes,
                      [&](int bit) { all = combine(all, shuffle_xor(all, bit)); });
    return all;
  }

  template <class Visit>
  static DEVICE void for_each_lane_bit(int lanes, Visit visit) {
    UNROLL for (int bit = 1; bit < kMostLanes; bit *= 2) {
      if (bit < lanes) visit(bit);
    }
  }
  static constexpr int kMostLanes = kMaxStoredDim / kShareChannels;

  const ByteCache& cache_;
  int lane_;
  uint32_t hashes_[kShareChannels];
};

}  // namespace sageattn
