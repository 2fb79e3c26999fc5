// Combining one value from each lane of a warp, in a fixed order.
#pragma once
#include "platform.h"

namespace sageattn {

struct Add {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
struct Maximum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return maximum(a, b);
  }
};
struct MaximumOrNan {
  DEVICE float operator()(float a, float b) const { return maximum_or_nan(a, b); }
};

// Over the lanes whose indices differ only in the bits from kFirstBit up to kEndBit.
template <int kFirstBit = 1, int kEndBit = kWarpLanes, class T, class Combine>
DEVICE T across_warp(T x, Combine combine) {
  UNROLL for (int bit = kFirstBit; bit < kEndBit; bit *= 2) x = combine(x, shuffle_xor(x, bit));
  return x;
}

// How many lanes before this one meet the condition. Adds those of all lanes to `count`.
DEVICE int rank_among_lanes(bool condition, int& count) {
  const uint32_t lanes = lanes_where(condition);
  const int before = count + count_bits(lanes & low_bits(lane_index()));
  count += count_bits(lanes);
  return before;
}

}  // namespace sageattn
