// The running state of a softmax over tiles of keys, for a lane's two rows.
#pragma once
#include "common/fragment.h"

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
  static constexpr bool is_used(int index) { return index < denominator(0) || index % 2 == 0; }

  // The reference may trail the top score by `headroom`, which makes rescaling rare.
  DEVICE void keep_in_range(const float (&top)[kLaneRows], float headroom) {
    if (!any_lane(top[0] - reference[0] > headroom || top[1] - reference[1] > headroom)) return;
    float factor[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float raised = maximum(reference[row], row_maximum(top[row]));
      factor[row] = power_of_two(reference[row] - raised);
      reference[row] = raised;
    }
    UNROLL for (int i = 0; i < kElements; ++i) {
      if (is_used(i)) sum[i] *= factor[row_of_element(i)];
    }
  }
};

// A cost that starts from kCostBias, the bits of 1.5, reads as the float 1.5 + cost * 2^-23.
constexpr int kCostBias = 0x3fc00000;
constexpr int kHiddenCost = 0x3e000000;  // with the bias, or with any depth, a huge float
constexpr float kExponentialGain = 9;    // with a headroom of 6, P stays within float16

// 2^(score - reference + kExponentialGain) for each of a lane's costs.
//
// Each lane measures from its own lowest cost: a float score minus a float reference would keep a
// rounding error that overflows P when scores are huge. Costs become floats with no conversion,
// by kBias if their product started from it, or else by one addition.
template <int kCount, int kBias>
class Exponentials {
 public:
  template <int kDim>
  DEVICE Exponentials(const int (&costs)[kCount], const float (&step)[kLaneRows],
                      WeightedSums<kDim>& sums)
      : costs_(costs) {
    float top[kLaneRows], at_top[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      int lowest = costs[element(row, 0)];
      UNROLL for (int n = 1; n < kCount / kLaneRows; ++n) {
        lowest = minimum(lowest, costs[element(row, n)]);
      }
      const bool is_hidden = lowest == kBias + kHiddenCost;
      top[row] = is_hidden ? minus_infinity() : (lowest - kBias) * -step[row];
      origin_[row] = kBias ? 0 : as_bits(1.0f) - lowest;
      at_top[row] = kBias && !is_hidden ? as_float(lowest) : 1;
    }
    sums.keep_in_range(top, 6);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      // The floor keeps hidden keys out. The cap bounds the rounding error of the offset, and acts
      // only where int8 has already blurred the scores by tens of octaves.
      slope_[row] = minimum(maximum(step[row], 0x1p-60f), 0.25f) * 0x1p23f;
      offset_[row] =
          multiply_add(at_top[row], slope_[row], top[row] - sums.reference[row] + kExponentialGain);
    }
  }

  DEVICE float operator()(int row, int n) const {
    const float depth = as_float(origin_[row] + costs_[element(row, n)]);
    return power_of_two(multiply_add(depth, -slope_[row], offset_[row]));
  }

  // Makes the row's later results wait for an earlier one, whose sign bit is 0.
  DEVICE void order_after(int row, uint32_t result) { origin_[row] += result >> 31; }

 private:
  const int (&costs_)[kCount];
  uint32_t origin_[kLaneRows];
  float slope_[kLaneRows], offset_[kLaneRows];
};

}  // namespace sageattn
