// The running state of a softmax over tiles of keys, for a lane's rows.
#pragma once
#include "common/softmax/scores.h"

namespace sageattn {

// Sums of 2^(score - reference) * V. Eight columns of ones follow V's channels, so the same
// product also gives every lane the denominator, summed from the very P that was rounded.
template <int kDim>
struct WeightedSums {
  static constexpr int kColumns = kDim + 8;
  static constexpr int kElements = kColumns * kLaneRows / kRowLanes;

  float sum[kElements];
  float reference[kLaneRows];  // in log2 units

  DEVICE WeightedSums() {
    fill(sum, 0);
    fill(reference, kLowestFloat);
  }

  static constexpr int denominator(int row) { return element(row, kDim / kRowLanes); }

  // The reference may trail the top score by `headroom`, which makes rescaling rare.
  DEVICE bool is_in_range(const float (&top)[kLaneRows], float headroom) const {
    bool is_out = false;
    UNROLL for (int row = 0; row < kLaneRows; ++row) is_out |= top[row] - reference[row] > headroom;
    return !is_out;
  }
  DEVICE void keep_in_range(const float (&top)[kLaneRows], float headroom) {
    if (any_lane(!is_in_range(top, headroom))) raise_reference(top);
  }
  DEVICE void raise_reference(const float (&top)[kLaneRows]) {
    float factor[kLaneRows];
    bool has_sums = false;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      has_sums |= reference[row] > kLowestFloat;
      const float raised = maximum(reference[row], row_maximum(top[row]));
      factor[row] = power_of_two(reference[row] - raised);
      reference[row] = raised;
    }
    if (!any_lane(has_sums)) return;
    UNROLL for (int i = 0; i < kElements; ++i) sum[i] *= factor[row_of_element(i)];
  }
};

constexpr float kHeadroom = 6, kFloat16Gain = 9;  // in octaves; together they keep P in float16
// bfloat16 P needs no help with its range, and stays under 1 to leave V all of its own.
template <Number kType>
constexpr float kLog2GainOf = kType == Number::kFloat16 ? kFloat16Gain : -kHeadroom;

// 2^(score - reference + log2_gain) for each of a lane's costs.
//
// Each lane measures from its own lowest cost: a float score minus a float reference would keep a
// rounding error that overflows P when scores are huge. An integer becomes a float with no
// conversion: by the Format's kZero if it has one, or else by one addition.
template <class Format, int kColumns>
class Exponentials {
  using Cost = typename Format::Type;
  static constexpr bool kIsFloat = std::is_same_v<Cost, float>;

 public:
  // Whether a depth reads as a negative float, which order_after() needs.
  static constexpr bool kIsNegative = !kIsFloat && Format::kZero == 0;

  template <int kDim>
  DEVICE Exponentials(const Cost (&costs)[kLaneRows * kColumns], const ScoreMap& map,
                      float log2_gain, WeightedSums<kDim>& sums)
      : costs_(costs) {
    float top[kLaneRows], at_top[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const Cost lowest = lowest_cost(costs, row);
      const bool is_hidden = lowest == Format::hidden();
      top[row] = map.score<Format>(lowest, row);
      if constexpr (kIsFloat) {
        origin_[row] = is_hidden ? 0 : -lowest, at_top[row] = 0;
      } else if constexpr (Format::kZero != 0) {
        origin_[row] = 0, at_top[row] = is_hidden ? 1 : as_float(lowest);
      } else {
        origin_[row] = as_bits(-1.0f) - lowest, at_top[row] = 1;
      }
    }
    sums.keep_in_range(top, kHeadroom);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      // The floors keep hidden keys out. The cap bounds the rounding error of the offset, and acts
      // only where int8 has already blurred the scores by tens of octaves.
      slope_[row] = kIsFloat ? maximum(map.step[row], 0x1p-126f)
                             : minimum(maximum(map.step[row], 0x1p-60f), 0.25f) * 0x1p23f;
      offset_[row] = top[row] - sums.reference[row] + log2_gain;
      if (!kIsFloat) offset_[row] = multiply_add(at_top[row], slope_[row], offset_[row]);
    }
  }

  DEVICE float operator()(int row, int n) const {
    const float depth = same_bits<float>(origin_[row] + costs_[element(row, n)]);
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
  const Cost (&costs_)[kLaneRows * kColumns];
  Cost origin_[kLaneRows];
  float slope_[kLaneRows], offset_[kLaneRows];
};

}  // namespace sageattn
