// SpargeAttn's PV skip. Keys are faint if each query's top score among them lies some depth below
// its top score so far. A mainloop then leaves them out of both of its sums.
#pragma once
#include "common/schedule/blocks.h"
#include "common/softmax/scores.h"

namespace sageattn {

// The top scores so far of a warp's 16 queries, which a softmax's reference only trails. It lives
// in shared memory, as a Masker does.
class RunningTops {
 public:
  DEVICE void reset() {
    if (lane_index() < kWarpRows) tops_[lane_index()] = rounded_down(minus_infinity());
  }

  // Takes in these scores, and tells whether they are faint for all 16. A NaN never is.
  template <class Format, int kCount>
  DEVICE bool find_faint(const typename Format::Type (&costs)[kCount], const ScoreMap& map,
                         float depth) {
    bool is_faint = true;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float before = as_float(uint32_t(tops_[lane_row(row)]) << 16);
      const float top = row_maximum(map.score<Format>(lowest_cost(costs, row), row));
      // A NaN shows here even if `top` hides it.
      const float scale = map.step[row] + map.base[row];
      is_faint &= before - top >= depth && scale == scale;
      sync_warp();
      if (lane_in_row() == 0) tops_[lane_row(row)] = rounded_down(maximum(before, top));
    }
    sync_warp();
    return !any_lane(!is_faint);
  }

 private:
  // Down, so that rounding never makes keys faint.
  static DEVICE uint16_t rounded_down(float x) { return (as_bits(x) + (x < 0 ? 0xffff : 0)) >> 16; }

  uint16_t tops_[kWarpRows];  // bfloat16: Hopper's shared memory has no room for more
};

}  // namespace sageattn
