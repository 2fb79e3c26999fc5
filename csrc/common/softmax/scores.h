// How a mainloop holds its scores. Q is negated unless the caller's scale is negative, so a product
// of Q and K is always a negated score. A score's "depth" is its distance below a row max, and one
// addition then finds it. An encoding says how a register holds a negated score, and a hidden one.
#pragma once
#include <type_traits>

#include "common/base/fragment.h"

namespace sageattn {

// A row's scores are base - neg_score * scale, in log2 units.
struct ScoreMap {
  float scale[kLaneRows];
  float base[kLaneRows] = {};

  template <class Encoding>
  DEVICE float score(typename Encoding::Type neg_score, int row) const {
    return neg_score == Encoding::hidden()
               ? minus_infinity()
               : multiply_add(Encoding::value(neg_score), -scale[row], base[row]);
  }
};

// Of the lane's own columns of a row. It marks their largest score.
template <class NegScore, int kCount>
DEVICE NegScore lane_minimum(const NegScore (&neg_scores)[kCount], int row) {
  NegScore lowest = neg_scores[element(row, 0)];
  UNROLL for (int n = 1; n < kCount / kLaneRows; ++n) {
    lowest = minimum(lowest, neg_scores[element(row, n)]);
  }
  return lowest;
}

// Products start from kZeroBits.
template <int kZeroBits, int kHiddenBits>
struct IntegerEncoding {
  using Type = int;
  static constexpr int kZero = kZeroBits;
  static constexpr float kDepthScale = 0x1p-14f;
  static constexpr int kMaxDepth = 255;  // in log2 units. P rounds to 0 there.

  static DEVICE int hidden() { return kHiddenBits; }
  static DEVICE float value(int neg_score) { return neg_score - kZero; }
  // Encodes a depth in natural units as a negated score with the scale kDepthScale. The sum is
  // rounded to the last bit of kZero, read as a float, so its bits are the integer result.
  static DEVICE int at_depth(float depth) {
    constexpr float kLastBit = kZero ? 0x1p-23f : 0x1p-149f;
    const float share = saturate(depth * (kLog2E / kMaxDepth));
    return as_bits(multiply_add(share, kMaxDepth / kDepthScale * kLastBit, as_float(kZero)));
  }
};

struct FloatEncoding {
  using Type = float;
  static constexpr float kZero = 0, kDepthScale = kLog2E;

  static DEVICE float hidden() { return -minus_infinity(); }
  static DEVICE float value(float neg_score) { return neg_score; }
  static DEVICE float at_depth(float depth) { return depth; }
};

template <class Recipe, class Integers>
using EncodingOf = std::conditional_t<Recipe::kKeyType == Number::kInt8, Integers, FloatEncoding>;

}  // namespace sageattn
