// Rows of Q or K to 8 bits: balance the channels, rotate, round. A warp takes 16 rows.
#pragma once
#include "common/base/fragment.h"
#include "common/base/rows.h"

namespace sageattn {

// What decides the scale of one or more rows. A NaN or an infinity in them makes rounded_peak()
// NaN, and through it the scale and every score: the integers themselves cannot show one.
struct Extent {
  float peak, norm;

  DEVICE Extent joined(Extent other) const {
    return {maximum(peak, other.peak), maximum_or_nan(norm, other.norm)};
  }
  // The number that the peak becomes. Needing no rounding, it keeps a one-hot row exact.
  template <class Recipe>
  DEVICE float rounded_peak() const {
    if (Recipe::kKeyType == Number::kE4m3) return nan_unless_finite(128, norm);
    const float most = round_down(Recipe::kNormLimit * (peak * reciprocal(norm)));
    return most > 127 ? 127 : most;
  }
};

template <int kDim>
constexpr int kLaneChunks = kDim / (kRowLanes * kChunkChannels);

using LanePattern = RunPattern<kLaneRows, kRowLanes * kChunkChannels>;

// Where the i-th of a lane's chunks lies, counting through one row after another.
template <int kDim>
DEVICE Position lane_position(int i) {
  return {lane_row(i / kLaneChunks<kDim>), lane_channel(i % kLaneChunks<kDim>)};
}

// The per-channel constants of a lane's channels. Loading them early hides their latency, but the
// registers hold only four chunks of them at a time.
template <int kDim>
class LaneConstants {
 public:
  DEVICE explicit LaneConstants(const float* array) : array_(array) {
    if (kHeld == kLaneChunks<kDim>) load(0);
  }

  // Calls visit(chunk, its constants).
  template <class Visit>
  DEVICE void for_each(Visit visit) {
    UNROLL for (int first = 0; first < kLaneChunks<kDim>; first += kHeld) {
      if (kHeld < kLaneChunks<kDim>) end_scheduling_window(), load(first);
      UNROLL for (int i = 0; i < kHeld; ++i) visit(first + i, held_[i]);
    }
  }

 private:
  static constexpr int kHeld = kLaneChunks<kDim> < 4 ? kLaneChunks<kDim> : 4;

  DEVICE void load(int first) {
    UNROLL for (int i = 0; i < kHeld; ++i) held_[i] = constants_at(array_, lane_channel(first + i));
  }

  const float* array_;
  ChannelConstants held_[kHeld];
};

// A lane's share of each of its rows.
template <int kDim>
class RowSlices {
 public:
  static constexpr int kChunks = kLaneChunks<kDim>;
  using Raw = Chunk[kLaneRows * kChunks];

  // row_of() maps 0 to 15 to the rows to load.
  template <class RowOf>
  static DEVICE void load(Raw& raw, const Rows& rows, RowOf row_of) {
    LanePattern pattern = {{}, lane_channel(0)};
    UNROLL for (int row = 0; row < kLaneRows; ++row) pattern.rows[row] = row_of(lane_row(row));
    rows.load(raw, pattern);
  }

  // Writes the warp's rows as they came, but for the bits in `flip`.
  static DEVICE void store_raw(const Raw& raw, uint32_t flip, uint8_t* operand) {
    UNROLL for (int i = 0; i < kLaneRows * kChunks; ++i) {
      const Position at = lane_position<kDim>(i);
      Chunk chunk = raw[i];
      UNROLL for (uint32_t& pair : chunk.pair) pair ^= flip;
      *reinterpret_cast<Chunk*>(operand + operand_offset(2 * kDim, at.row, 2 * at.channel)) = chunk;
    }
  }

  DEVICE RowSlices(const Raw& raw, const Tensor& tensor) { unpack(tensor, raw, &x_[0][0]); }

  // Calls visit(row, value, constant) on every value, with its channel's entry of `constants`.
  template <class Visit>
  DEVICE void for_each(LaneConstants<kDim> constants, Visit visit) {
    constants.for_each([&](int chunk, const ChannelConstants& constant) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        UNROLL for (int c = 0; c < kChunkChannels; ++c) {
          visit(row, x_[row][chunk * kChunkChannels + c], constant.of[c]);
        }
      }
    });
  }

  DEVICE void multiply(const LaneConstants<kDim>& gains) {
    for_each(gains, [](int, float& x, float gain) { x *= gain; });
    pin(x_);  // frees the gains' registers
  }

  // Multiplies by the unnormalised Hadamard matrix, which spreads an outlier over all channels.
  // Butterflies go from the lowest bit of the channel number to the highest. For a lane's bit, two
  // lanes trade half of their values, so the results have an order and signs that Q and K share.
  DEVICE void rotate() {
    constexpr int kTraded = kChunkChannels / 2;  // the bit of the values that go
    const uint32_t lane = held(lane_index());
    UNROLL for (auto& x : x_) {
      UNROLL for (int bit = 1; bit < kTraded; bit *= 2) butterflies(x, bit);
      UNROLL for (int bit = kRowLaneStride; bit < kRowLanes * kRowLaneStride; bit *= 2) {
        butterflies(x, kTraded, lane & bit ? -1.0f : 1.0f);  // one keeps sums, one differences
        UNROLL for (int i = 0; i < kValues; ++i) {
          if (i & kTraded) x[i] = shuffle_xor(x[i], bit);
        }
      }
      UNROLL for (int bit = kTraded; bit < kValues; bit *= 2) butterflies(x, bit);
    }
  }

  DEVICE void measure(Extent (&extents)[kLaneRows]) const {
    // A factor that keeps the squares in range.
    const auto unit_for = [](float peak) {
      return peak < 0x1p-40f ? 0x1p80f : peak > 0x1p40f ? 0x1p-80f : 1;
    };
    bool needs_units = false;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {  // with no branch between them
      float peak = kTiny;
      UNROLL for (float x : x_[row]) peak = maximum(peak, absolute(x));
      peak = row_maximum(peak);
      extents[row] = {peak, norm(row, 1)};
      needs_units |= unit_for(peak) != 1;
    }
    if (any_lane(needs_units)) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        const float unit = unit_for(extents[row].peak);
        extents[row].norm = norm(row, unit) * reciprocal(unit);
      }
    }
  }

  // Writes x * multiplier to the warp's 8-bit rows. Q and K share the order of the channels.
  template <Number kType>
  DEVICE void store(int row, float multiplier, uint8_t* operand) const {
    UNROLL for (int piece = 0; piece < kValues / 16; ++piece) {
      Chunk bytes;
      UNROLL for (int i = 0; i < 4; ++i) {
        bytes.pair[i] = pack_bytes<kType>(x_[row] + 16 * piece + 4 * i, multiplier);
      }
      const int byte = (piece * kRowLanes + lane_in_row()) * 16;
      *reinterpret_cast<Chunk*>(operand + operand_offset(kDim, lane_row(row), byte)) = bytes;
    }
  }

 private:
  static constexpr int kValues = kChunks * kChunkChannels;

  DEVICE float norm(int row, float unit) const {
    float squares = 0;
    UNROLL for (float x : x_[row]) squares = multiply_add(x * unit, x * unit, squares);
    return square_root(row_sum(squares));
  }

  static DEVICE void butterflies(float (&x)[kValues], int bit, float sign = 1) {
    UNROLL for (int i = 0; i < kValues; ++i) {
      if (i & bit) continue;
      const float low = x[i], high = x[i | bit];
      x[i] = multiply_add(high, sign, low);
      x[i | bit] = multiply_add(high, -sign, low);
    }
  }

  float x_[kLaneRows][kValues];
};

}  // namespace sageattn
