// Dot products of 16-bit rows that lanes have loaded straight into their registers. Their sums do
// not depend on the order of the channels, so each lane may hold whole runs of them.
#pragma once
#include "common/base/fragment.h"
#include "common/base/rows.h"

namespace sageattn {

// `left` has the lane's own rows, and `right` its row of each B. Both have the same channels.
template <Number kType, class Mma, int kGroups, int kChunks>
DEVICE void multiply_rows(float (&results)[kGroups * kProductResults],
                          const Chunk (&left)[kLaneRows][kChunks],
                          const Chunk (&right)[kGroups][kChunks]) {
  constexpr int kOwn = 8 / kRowLanes;  // registers of a lane, in one row of one product
  fill(results, 0);
  UNROLL for (int first = 0; first < 4 * kChunks; first += kOwn) {
    uint32_t packed[kLaneRows * kOwn], a[Mma::kARegisters], b[Mma::kBRegisters];
    UNROLL for (int i = 0; i < kLaneRows * kOwn; ++i) {
      packed[i] = left[i % kLaneRows][first / 4].pair[first % 4 + i / kLaneRows];
    }
    Mma::template from_results<2>(a, packed);
    UNROLL for (int group = 0; group < kGroups; ++group) {
      Mma::b_from_own(b, right[group][first / 4].pair + first % 4);
      float* d = results + group * kProductResults;
      Mma::template multiply<kType>(d, a, b, d);
    }
  }
}

}  // namespace sageattn
