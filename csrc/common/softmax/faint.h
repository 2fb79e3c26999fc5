// SpargeAttn's PV skip. Keys are faint if each query's largest score among them lies some depth
// below its row max so far. A mainloop then leaves them out of both of its sums.
#pragma once
#include "common/schedule/blocks.h"
#include "common/softmax/scores.h"

namespace sageattn {

// The true row max so far of a warp's 16 queries; lazy_row_max may be lower. It lives in shared
// memory, as a Masker does.
class RunningRowMax {
 public:
  DEVICE void reset() {
    if (lane_index() < kWarpRows) row_max_[lane_index()] = rounded_down(minus_infinity());
  }

  // Takes in these scores, and tells whether they are faint for all 16. A NaN never is.
  template <class Encoding, int kCount>
  DEVICE bool find_faint(const typename Encoding::Type (&neg_scores)[kCount], const ScoreMap& map,
                         float depth) {
    bool is_faint = true;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float before = bfloat16_to_float(row_max_[lane_row(row)]);
      const float row_max = row_maximum(map.score<Encoding>(lane_minimum(neg_scores, row), row));
      // A NaN shows here even if `row_max` hides it.
      const float scale = map.scale[row] + map.base[row];
      is_faint &= before - row_max >= depth && scale == scale;
      sync_warp();
      if (lane_in_row() == 0) row_max_[lane_row(row)] = rounded_down(maximum(before, row_max));
    }
    sync_warp();
    return !any_lane(!is_faint);
  }

 private:
  // Down, so that rounding never makes keys faint.
  static DEVICE uint16_t rounded_down(float x) { return (as_bits(x) + (x < 0 ? 0xffff : 0)) >> 16; }

  uint16_t row_max_[kWarpRows];  // bfloat16: Hopper's shared memory has no room for more
};

}  // namespace sageattn
