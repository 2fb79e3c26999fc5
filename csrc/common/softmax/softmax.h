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
// Each lane measures depths from its own largest score: a float score minus a float row max would
// keep a rounding error that overflows P when scores are huge. An integer becomes a float with no
// conversion: by the Encoding's kZero if it has one, or else by one addition.
template <class Encoding, int kColumns>
class Exponentials {
  using NegScore = typename Encoding::Type;
  static constexpr bool kIsFloat = std::is_same_v<NegScore, float>;

 public:
  // Whether a depth reads as a negative float, which order_after() needs.
  static constexpr bool kIsNegative = !kIsFloat && Encoding::kZero == 0;

  template <int kDim>
  DEVICE Exponentials(const NegScore (&neg_scores)[kLaneRows * kColumns], const ScoreMap& map,
                      float log2_gain, WeightedSums<kDim>& sums)
      : neg_scores_(neg_scores) {
    float lane_max[kLaneRows], at_max[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const NegScore lowest = lane_minimum(neg_scores, row);
      const bool is_hidden = lowest == Encoding::hidden();
      lane_max[row] = map.score<Encoding>(lowest, row);
      if constexpr (kIsFloat) {
        origin_[row] = is_hidden ? 0 : -lowest, at_max[row] = 0;
      } else if constexpr (Encoding::kZero != 0) {
        origin_[row] = 0, at_max[row] = is_hidden ? 1 : as_float(lowest);
      } else {
        origin_[row] = as_bits(-1.0f) - lowest, at_max[row] = 1;
      }
    }
    sums.keep_in_range(lane_max, kHeadroom);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      // The floors keep hidden keys out. The cap bounds the rounding error of the offset, and acts
      // only where int8 has already an error of tens of log2 units in the scores.
      slope_[row] = kIsFloat ? maximum(map.scale[row], 0x1p-126f)
                             : minimum(maximum(map.scale[row], 0x1p-60f), 0.25f) * 0x1p23f;
      offset_[row] = lane_max[row] - sums.lazy_row_max[row] + log2_gain;
      if (!kIsFloat) offset_[row] = multiply_add(at_max[row], slope_[row], offset_[row]);
    }
  }

  DEVICE float operator()(int row, int n) const {
    const float depth = same_bits<float>(origin_[row] + neg_scores_[element(row, n)]);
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
  const NegScore (&neg_scores_)[kLaneRows * kColumns];
  NegScore origin_[kLaneRows];
  float slope_[kLaneRows], offset_[kLaneRows];
};

}  // namespace sageattn
