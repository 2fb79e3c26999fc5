// How a mainloop holds its scores. The products of Q and K are "costs": negated scores, whatever
// the scale's sign, so that a softmax finds its depths by addition.
#pragma once
#include <type_traits>

#include "abi/recipe.h"
#include "common/base/fragment.h"

namespace sageattn {

constexpr float kLn2 = 0.693147181f, kLog2E = 1.44269504f;

// A row's scores are base - cost * step, in log2 units.
struct ScoreMap {
  float step[kLaneRows];
  float base[kLaneRows] = {};

  template <class Format>
  DEVICE float score(typename Format::Type cost, int row) const {
    return cost == Format::hidden() ? minus_infinity()
                                    : multiply_add(Format::value(cost), -step[row], base[row]);
  }
};

// Among the lane's own.
template <class Cost, int kCount>
DEVICE Cost lowest_cost(const Cost (&costs)[kCount], int row) {
  Cost lowest = costs[element(row, 0)];
  UNROLL for (int n = 1; n < kCount / kLaneRows; ++n) {
    lowest = minimum(lowest, costs[element(row, n)]);
  }
  return lowest;
}

// Products start from kZeroBits. A depth of kDeepestOctaves has no weight left.
template <int kZeroBits, int kHiddenBits, int kDeepestOctaves = 255>
struct IntegerCosts {
  using Type = int;
  static constexpr int kZero = kZeroBits;
  static constexpr float kDepthStep = 0x1p-14f;

  static DEVICE int hidden() { return kHiddenBits; }
  static DEVICE float value(int cost) { return cost - kZero; }
  // A depth is in natural units, and a step of its cost is worth kDepthStep. The sum is rounded to
  // the last bit of kZero, read as a float, so its bits are the cost.
  static DEVICE int at_depth(float depth) {
    constexpr float kLastBit = kZero ? 0x1p-23f : 0x1p-149f;
    const float share = saturate(depth * (kLog2E / kDeepestOctaves));
    return as_bits(multiply_add(share, kDeepestOctaves / kDepthStep * kLastBit, as_float(kZero)));
  }
};

struct FloatCosts {
  using Type = float;
  static constexpr float kZero = 0, kDepthStep = kLog2E;

  static DEVICE float hidden() { return -minus_infinity(); }
  static DEVICE float value(float cost) { return cost; }
  static DEVICE float at_depth(float depth) { return depth; }
};

template <class Recipe, class Integers>
using CostsOf = std::conditional_t<Recipe::kKeyType == Number::kInt8, Integers, FloatCosts>;

}  // namespace sageattn
