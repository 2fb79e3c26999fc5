// The small floating-point formats.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace rdna {

enum class Rounding { kNearestEven, kTowardZero };

// The magnitudes of a format, which order as their codes do. It knows no infinity and no NaN.
template <int kMantissaBits, int kLeastExponent>
struct Magnitudes {
  static double two_to(int exponent) { return std::bit_cast<double>((exponent + 1023ull) << 52); }

  static float decode(uint32_t code) {
    const float unbiased = std::bit_cast<float>(code << (23 - kMantissaBits));
    return unbiased * two_to(126 + kLeastExponent);
  }
  static uint32_t encode(double x, Rounding rounding) {
    x = std::min(std::abs(x), 0x1p20);
    const int exponent = std::max(int(std::bit_cast<uint64_t>(x) >> 52) - 1023, kLeastExponent);
    const double units = x * two_to(kMantissaBits - exponent);
    return ((exponent - kLeastExponent) << kMantissaBits) +
           uint32_t(rounding == Rounding::kTowardZero ? units : std::nearbyint(units));
  }
};

struct Half {
  using Finite = Magnitudes<10, -14>;
  static constexpr uint32_t kInfinity = 0x7c00, kNan = 0x7e00, kSign = 0x8000;
  uint16_t bits;

  static Half from(double x, Rounding rounding = Rounding::kNearestEven) {
    const uint32_t most = kInfinity - (rounding == Rounding::kTowardZero && !std::isinf(x));
    const uint32_t code = std::isnan(x) ? kNan : std::min(Finite::encode(x, rounding), most);
    return {uint16_t(code | std::signbit(x) * kSign)};
  }
  operator float() const {
    const uint32_t code = bits & ~kSign;
    const float x = code < kInfinity ? Finite::decode(code) : code == kInfinity ? INFINITY : NAN;
    return bits & kSign ? -x : x;
  }
};

// OCP's E4M3. It has no infinity, so what overflows becomes NaN.
struct E4m3 {
  using Finite = Magnitudes<3, -6>;
  static constexpr uint32_t kNan = 0x7f, kSign = 0x80;
  uint8_t bits;

  static E4m3 from(double x) {
    const uint32_t code = std::isnan(x) ? kNan : Finite::encode(x, Rounding::kNearestEven);
    return {uint8_t(std::min(code, kNan) | std::signbit(x) * kSign)};
  }
  operator float() const {
    const uint32_t code = bits & ~kSign;
    const float x = code == kNan ? NAN : Finite::decode(code);
    return bits & kSign ? -x : x;
  }
};

struct Bfloat16 {
  uint16_t bits;
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

}  // namespace rdna
