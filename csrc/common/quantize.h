// Rows of Q or K to int8: balance the channels, rotate, round. A warp takes 16 rows.
#pragma once
#include "common/blocks.h"
#include "common/fragment.h"
#include "common/recipe.h"
#include "common/rows.h"
#include "common/tiles.h"

namespace sageattn {

// What decides the int8 step of one or more rows. A NaN or an infinity in them makes `norm` NaN,
// and through it the step and every score: the integers themselves cannot show one.
struct Extent {
  float peak, norm;

  DEVICE Extent joined(Extent other) const {
    return {maximum(peak, other.peak), maximum_or_nan(norm, other.norm)};
  }
  // The integer that the peak becomes. Being whole, it keeps a one-hot row exact.
  template <class Recipe>
  DEVICE float level() const {
    const float most = round_down(Recipe::kNormLimit * (peak * reciprocal(norm)));
    return most > 127 ? 127 : most;
  }
};

template <int kDim>
constexpr int kLaneChunks = kDim / (kRowLanes * kChunkChannels);

// Where the i-th of a lane's chunks lies, counting through its first row and then its second.
template <int kDim>
DEVICE Position lane_position(int first_row, int i) {
  return {first_row + lane_row(i / kLaneChunks<kDim>), lane_channel(i % kLaneChunks<kDim>)};
}

// The per-channel constants of a lane's channels. Loading them early hides their latency.
template <int kDim>
struct LaneConstants {
  DEVICE explicit LaneConstants(const float* array) {
    UNROLL for (int i = 0; i < kLaneChunks<kDim>; ++i) {
      chunk[i] = constants_at(array, lane_channel(i));
    }
  }
  ChannelConstants chunk[kLaneChunks<kDim>];
};

// A lane's quarter of each of its two rows.
template <int kDim>
class RowSlices {
 public:
  static constexpr int kChunks = kLaneChunks<kDim>;
  using Raw = Chunk[kLaneRows * kChunks];

  static DEVICE void load(Raw& raw, const Rows& rows, int first_row) {
    rows.load(raw, [&](int i) { return lane_position<kDim>(first_row, i); });
  }

  DEVICE RowSlices(const Raw& raw, const Rows& rows) { rows.unpack(raw, &x_[0][0]); }

  // Calls visit(row, value, constant) on every value, with its channel's entry of `constants`.
  template <class Visit>
  DEVICE void for_each(const LaneConstants<kDim>& constants, Visit visit) {
    UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        UNROLL for (int c = 0; c < kChunkChannels; ++c) {
          visit(row, x_[row][chunk * kChunkChannels + c], constants.chunk[chunk].of[c]);
        }
      }
    }
  }

  DEVICE void multiply(const LaneConstants<kDim>& gains) {
    for_each(gains, [](int, float& x, float gain) { x *= gain; });
    pin(x_);  // frees the gains' registers
  }

  // Multiplies by the unnormalised Hadamard matrix, which spreads an outlier over all channels.
  // Butterflies go from the lowest bit of the channel number to the highest.
  DEVICE void rotate() {
    UNROLL for (auto& x : x_) {
      UNROLL for (int bit = 1; bit < kChunkChannels; bit *= 2) butterflies(x, bit);
      UNROLL for (int bit = 1; bit < kRowLanes; bit *= 2) {
        const float sign = lane_index() & bit ? -1 : 1;
        UNROLL for (float& own : x) own = multiply_add(own, sign, shuffle_xor(own, bit));
      }
      UNROLL for (int bit = kChunkChannels; bit < kValues; bit *= 2) butterflies(x, bit);
    }
  }

  DEVICE Extent extent(int row) const {
    float peak = kTiny, squares = 0;
    UNROLL for (float x : x_[row]) peak = maximum(peak, absolute(x));
    peak = row_maximum(peak);
    const float unit = reciprocal(peak);  // keeps the squares in range
    UNROLL for (float x : x_[row]) squares = multiply_add(x * unit, x * unit, squares);
    return {peak, square_root(row_sum(squares)) * peak};
  }

  // Writes round(x * multiplier) to the warp's int8 rows. Q and K share the order of the channels.
  DEVICE void store(int row, float multiplier, uint8_t* operand) const {
    UNROLL for (int piece = 0; piece < kValues / 16; ++piece) {
      Chunk bytes;
      UNROLL for (int i = 0; i < 4; ++i) {
        const float* x = x_[row] + 16 * piece + 4 * i;
        bytes.pair[i] = pack_bytes({x[0], x[1], x[2], x[3]}, multiplier);
      }
      const int byte = (piece * kRowLanes + lane_in_row()) * 16;
      *reinterpret_cast<Chunk*>(operand + operand_offset(kDim, lane_row(row), byte)) = bytes;
    }
  }

 private:
  static constexpr int kValues = kChunks * kChunkChannels;

  static DEVICE void butterflies(float (&x)[kValues], int bit) {
    UNROLL for (int i = 0; i < kValues; ++i) {
      if (i & bit) continue;
      const float low = x[i], high = x[i | bit];
      x[i] = low + high;
      x[i | bit] = low - high;
    }
  }

  float x_[kLaneRows][kValues];
};

// Quantizes a warp's 16 queries into an int8 operand whose products with K are "costs": negated
// scores, whatever the scale's sign, so that a softmax finds its depths by addition. `step` gets
// the log2 units of one integer of cost at a key step of 1, and `lse_shift` what centring K takes
// from a row's scores.
template <int kDim, class Recipe>
DEVICE void quantize_queries(const Params& params, const Work& work, uint8_t* operand,
                             float (&step)[kLaneRows], float (&lse_shift)[kWarpRows]) {
  const Rows queries(params.q, work.batch, work.head);
  const auto& statistics = statistics_of<kDim>(params, work.kv_head);
  const LaneConstants<kDim> gains(statistics.query_gain);
  typename RowSlices<kDim>::Raw raw;
  RowSlices<kDim>::load(raw, queries, work.first_query);
  RowSlices<kDim> slices(raw, queries);
  slices.multiply(gains);
  if (params.lse) {
    float dot[kLaneRows] = {};
    slices.for_each(
        LaneConstants<kDim>(statistics.gained_centre),
        [&](int row, float x, float centre) { dot[row] = multiply_add(x, centre, dot[row]); });
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float shift = row_sum(dot[row]) * params.scale;
      if (lane_in_row() == 0) lse_shift[lane_row(row)] = shift;
    }
  }
  slices.rotate();
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    const Extent extent = slices.extent(row);
    const float level = extent.level<Recipe>();
    const float multiplier = (params.scale < 0 ? level : -level) * reciprocal(extent.peak);
    slices.store(row, multiplier, operand);
    step[row] = extent.peak * reciprocal(level) * params.score_scale;
    if (step[row] > kHuge) step[row] = kHuge;
  }
}

}  // namespace sageattn
