// The running state of a softmax over tiles of keys, for a lane's rows.
#pragma once
#include "common/softmax/scores.h"

namespace sageattn {

// Sums of 2^(score - lazy_row_max) * V. Eight columns of ones follow V's channels, so the same
// product also gives every lane the denominator, summed from P after it is rounded.
template <int kDim>
struct WeightedSums {
  static constexpr int kColumns = kDim + 8;
  static constexpr int kElements = kColumns * kLaneRows / kRowLanes;

  float sum[kElements];
  float lazy_row_max[kLaneRows];  // in log2 units

  DEVICE WeightedSums() {
    fill(sum, 0);
    fill(lazy_row_max, kLowestFloat);
  }

  static constexpr int denominator(int row) { return element(row, kDim / kRowLanes); }
  DEVICE float total(int row) const { return sum[denominator(row)]; }

  // lazy_row_max may lie up to `headroom` below the true row max, which makes rescaling rare.
  DEVICE bool is_in_range(const float (&lane_max)[kLaneRows], float headroom) const {
    bool is_out = false;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      is_out |= lane_max[row] - lazy_row_max[row] > headroom;
    }
    return !is_out;
  }
  DEVICE void keep_in_range(const float (&lane_max)[kLaneRows], float headroom) {
    if (any_lane(!is_in_range(lane_max, headroom))) raise_row_max(lane_max);
  }
  DEVICE void raise_row_max(const float (&lane_max)[kLaneRows]) {
    float factor[kLaneRows];
    bool has_sums = false;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      has_sums |= lazy_row_max[row] > kLowestFloat;
      const float raised = maximum(lazy_row_max[row], row_maximum(lane_max[row]));
      factor[row] = power_of_two(lazy_row_max[row] - raised);
      lazy_row_max[row] = raised;
    }
    if (!any_lane(has_sums)) return;
    UNROLL for (int i = 0; i < kElements; ++i) sum[i] *= factor[row_of_element(i)];
  }
};

constexpr float kHeadroom = 6, kFloat16Gain = 9;  // log2; together they keep P in float16
// bfloat16 P has float32's range. It stays under 1, so that P times a large V cannot overflow.
template <Number kType>
constexpr float kLog2GainOf = kType == Number::kFloat16 ? kFloat16Gain : -kHeadroom;

// 2^(score - lazy_row_max + log2_gain) for each of a lane's scores.
//
// A score minus a float row max keeps the rounding error of that maximum, which overflows P when
// scores are huge. So each lane measures depths from its own largest score. Floats do that only if
// they are huge, and in place. Integers always do, since it also turns them into floats with no
// conversion: by the Encoding's kZero if it has one, or else by one addition.
template <class Encoding, int kColumns>
class Exponentials {
  using NegScore = typename Encoding::Type;
  static constexpr bool kIsFloat = std::is_same_v<NegScore, float>;

 public:
  // Whether a depth reads as a negative float, which order_after() needs.
  static constexpr bool kIsNegative = !kIsFloat && Encoding::kZero == 0;

  template <class Sums>
  DEVICE Exponentials(NegScore (&neg_scores)[kLaneRows * kColumns], const ScoreMap& map,
                      float log2_gain, Sums& sums)
      : neg_scores_(neg_scores) {
    NegScore lowest[kLaneRows];
    float lane_max[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      lowest[row] = lane_minimum(neg_scores, row);
      lane_max[row] = map.score<Encoding>(lowest[row], row);
    }
    sums.keep_in_range(lane_max, kHeadroom);
    if constexpr (kIsFloat) {
      map_floats(neg_scores, map, lowest, lane_max, log2_gain, sums.lazy_row_max);
    } else {
      map_integers(map, lowest, lane_max, log2_gain, sums.lazy_row_max);
    }
  }

  DEVICE float operator()(int row, int n) const {
    const NegScore x = neg_scores_[element(row, n)];
    const float depth = same_bits<float>(kIsNegative ? origin_[row] + x : x);
    return power_of_two(
        multiply_add(depth, kIsNegative ? slope_[row] : -slope_[row], offset_[row]));
  }

  // All of them, packed in the order of a product's results.
  template <Number kType>
  DEVICE void pack(uint32_t (&pairs)[kLaneRows * kColumns / 2]) const {
    UNROLL for (int i = 0; i < kLaneRows * kColumns / 2; ++i) {
      const int row = i % kLaneRows, n = i / kLaneRows * 2;
      pairs[i] = pack_pair<kType>((*this)(row, n), (*this)(row, n + 1));
    }
  }

  // Makes the row's later results wait for two earlier pairs. Their sign bits are 0, so as unsigned
  // numbers they are below the origin, and change nothing.
  DEVICE void order_after(int row, uint32_t first, uint32_t second) {
    static_assert(kIsNegative);
    const auto larger = [](uint32_t a, uint32_t b) { return a > b ? a : b; };
    origin_[row] = larger(larger(origin_[row], first), second);
  }

 private:
  static constexpr float kLargestPlainScore = 0x1p20f;
  using OfRows = float[kLaneRows];

  // The floors on the slopes keep hidden keys out.
  DEVICE void map_floats(float (&neg_scores)[kLaneRows * kColumns], const ScoreMap& map,
                         const OfRows& lowest, const OfRows& lane_max, float log2_gain,
                         const OfRows& lazy_row_max) {
    bool is_huge = false;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      slope_[row] = maximum(map.scale[row], 0x1p-126f);
      offset_[row] = map.base[row] - lazy_row_max[row] + log2_gain;
      is_huge |= absolute(lane_max[row]) > kLargestPlainScore && lowest[row] != Encoding::hidden();
    }
    if (!any_lane(is_huge)) return;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float origin = lowest[row] == Encoding::hidden() ? 0 : lowest[row];
      UNROLL for (int n = 0; n < kColumns; ++n) neg_scores[element(row, n)] -= origin;
      offset_[row] = lane_max[row] - lazy_row_max[row] + log2_gain;
    }
  }

  DEVICE void map_integers(const ScoreMap& map, const int (&lowest)[kLaneRows],
                           const OfRows& lane_max, float log2_gain, const OfRows& lazy_row_max) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const bool reads_as_float = !kIsNegative && lowest[row] != Encoding::hidden();
      const float at_max = reads_as_float ? as_float(lowest[row]) : 1;
      origin_[row] = as_bits(-1.0f) - lowest[row];
      // The cap bounds the rounding error of the offset, and acts only where int8 has already an
      // error of tens of log2 units in the scores.
      slope_[row] = minimum(maximum(map.scale[row], 0x1p-60f), 0.25f) * 0x1p23f;
      offset_[row] =
          multiply_add(at_max, slope_[row], lane_max[row] - lazy_row_max[row] + log2_gain);
    }
  }

  const NegScore (&neg_scores_)[kLaneRows * kColumns];
  NegScore origin_[kLaneRows];
  float slope_[kLaneRows], offset_[kLaneRows];
};

}  // namespace sageattn
