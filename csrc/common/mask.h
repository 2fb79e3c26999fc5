// Masking single keys, in the tiles that KeyBlocks says need it.
#pragma once
#include "common/blocks.h"
#include "common/fragment.h"

namespace sageattn {

// Overwrites with `hidden` the costs of keys that a warp's 16 queries must not see.
template <int kCount>
DEVICE void mask_costs(int (&costs)[kCount], int hidden, const Params& params, int first_query,
                       int first_key) {
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    const int end = visible_keys(params, first_query + lane_row(row)) - first_key - first_column();
    UNROLL for (int n = 0; n < kCount / kLaneRows; ++n) {
      if (column_after_first(n) >= end) costs[element(row, n)] = hidden;
    }
  }
}

}  // namespace sageattn
