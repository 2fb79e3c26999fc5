// exp and log from correctly rounded sums, products and quotients alone, so that every machine
// gives the same bits. reference/_exp_log.py repeats them operation for operation.
#pragma once
#include "common/base/fragment.h"

namespace sageattn {

// Their sum is ln(2), and the first one's products with an exponent are exact.
constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;

// The coefficients rise from the constant.
template <class... Higher>
DEVICE float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return constant + x * polynomial(x, higher...);
  }
}

// For x <= 0. A result that would be subnormal is 0.
DEVICE float reproducible_exp(float x) {
  const float biased = x * 0x1.715476p0f + kRoundingBias, octaves = biased - kRoundingBias;
  const float r = (x - octaves * kLn2High) - octaves * kLn2Low;
  const float curve = polynomial(r, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  const float power = as_float((as_bits(biased) + 127) << 23);
  return x < -87 ? 0 : (1 + (r + r * r * curve)) * power;
}

// For finite x >= 1.
DEVICE float reproducible_log(float x) {
  const int exponent = (as_bits(x) - as_bits(0x1.6a09e6p-1f)) >> 23;  // leaves sqrt(1/2) to sqrt(2)
  const float mantissa = as_float(as_bits(x) - (exponent << 23)), octaves = exponent;
  const float s = (mantissa - 1) / (mantissa + 1), square = s * s;
  const float odd_terms = s * square * polynomial(square, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
  return octaves * kLn2High + ((s + s) + (odd_terms + octaves * kLn2Low));
}

}  // namespace sageattn
