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

}  // namespace sageattn
