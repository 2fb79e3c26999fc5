// The floating-point opcodes, in the mode that kernels are checked to ask for: IEEE, rounding to
// nearest even, and subnormals kept.
#include <cfloat>
#include <limits>

#include "operation.h"

namespace rdna {
namespace {

using std::isnan;

U32 bits_of(F32 x) { return std::bit_cast<U32>(x); }
int exponent_field(F32 x) { return bits_of(x) >> 23 & 0xff; }
bool is_signalling(F32 x) { return isnan(x) & !(bits_of(x) >> 22 & 1); }
bool is_subnormal(double x) { return x != 0 && std::abs(x) < FLT_MIN; }

template <class T>
T narrowed(F32 x) {
  if constexpr (std::is_same_v<T, F16>) {
    return F16::from(x);
  } else {
    return x;
  }
}

// The transcendental unit flushes subnormals, going in and coming out, in every mode.
F32 flushed(F32 x) { return exponent_field(x) == 0 ? std::copysign(0.0f, x) : x; }

// What a minimum or a maximum makes of a NaN: `_num` skips any, gfx11's skips a quiet one.
enum class Nans { kSkipped, kQuietSkipped, kKept };

// -0 is less than +0.
template <Nans kNans>
F32 larger(F32 a, F32 b) {
  const F32 ordered = (a > b) | ((a == b) & std::signbit(b)) ? a : b;
  const F32 number = isnan(b) ? a : ordered;
  if (kNans == Nans::kKept) return std::isunordered(a, b) ? NAN : ordered;
  if (kNans == Nans::kQuietSkipped) return is_signalling(a) | is_signalling(b) ? NAN : number;
  return number;
}
template <Nans kNans>
F32 smaller(F32 a, F32 b) {
  return -larger<kNans>(-a, -b);
}

template <Nans kNans>
F32 median(F32 a, F32 b, F32 c) {
  if (isnan(a) || isnan(b) || isnan(c)) return smaller<kNans>(smaller<kNans>(a, b), c);
  const F32 top = larger<kNans>(larger<kNans>(a, b), c);
  return top == a ? larger<kNans>(b, c) : top == b ? larger<kNans>(a, c) : larger<kNans>(a, b);
}

template <Nans kNans, class T>
void add_orderings(VectorTable& table, const std::string& min, const std::string& max,
                   const std::string& type) {
  constexpr auto kMin = smaller<kNans>, kMax = larger<kNans>;
  table.insert({
      {min + type, [](T a, T b) { return narrowed<T>(kMin(a, b)); }},
      {max + type, [](T a, T b) { return narrowed<T>(kMax(a, b)); }},
      {min + "3" + type, [](T a, T b, T c) { return narrowed<T>(kMin(kMin(a, b), c)); }},
      {max + "3" + type, [](T a, T b, T c) { return narrowed<T>(kMax(kMax(a, b), c)); }},
      {min + max + type, [](T a, T b, T c) { return narrowed<T>(kMax(kMin(a, b), c)); }},
      {max + min + type, [](T a, T b, T c) { return narrowed<T>(kMin(kMax(a, b), c)); }},
  });
}

template <class T>
void add_orderings(VectorTable& table, const std::string& type) {
  add_orderings<Nans::kQuietSkipped, T>(table, "min", "max", type);
  add_orderings<Nans::kSkipped, T>(table, "min", "max", "_num" + type);
  add_orderings<Nans::kKept, T>(table, "minimum", "maximum", type);
}

template <class T>
T to_integer(double x) {
  using Limits = std::numeric_limits<T>;
  return isnan(x) ? 0 : T(std::clamp<double>(x, Limits::min(), Limits::max()));
}

F32 mantissa_of(F32 x) {
  int exponent;
  return std::frexp(x, &exponent);
}
I32 exponent_of(F32 x) { return std::isfinite(x) && x != 0 ? std::ilogb(x) + 1 : 0; }

F32 dot2(U32 a, U32 b, F32 sum) {
  sum += F16{U16(a)} * F16{U16(b)};
  return sum + F16{U16(a >> 16)} * F16{U16(b >> 16)};
}

U32 toward_zero(F32 x) { return F16::from(x, Rounding::kTowardZero).bits; }

// The three helpers of a division. AMD's pseudocode for the first two does not divide: it scales an
// operand by 2^64 and the quotient back by 2^32, and scales a huge denominator up. Here a flagged
// quotient is scaled back by 2^64 or 2^-64, and that denominator goes down.
Flagged<F32> division_scale(F32 x, F32 denominator, F32 numerator) {
  const auto scaled_if = [&](F32 operand, int by) { return x == operand ? std::ldexp(x, by) : x; };
  if (numerator == 0 || denominator == 0) return {NAN, false};
  if (exponent_field(numerator) - exponent_field(denominator) >= 96) {
    return {scaled_if(denominator, 64), true};
  }
  if (is_subnormal(denominator)) return {std::ldexp(x, 64), false};
  const bool is_huge = is_subnormal(1.0 / denominator);
  if (is_subnormal(double(numerator) / denominator)) {
    return {is_huge ? scaled_if(denominator, -64) : scaled_if(numerator, 64), true};
  }
  if (is_huge) return {std::ldexp(x, -64), false};
  return {exponent_field(numerator) <= 23 ? std::ldexp(x, 64) : x, false};
}

F32 division_fma(F32 a, F32 b, F32 quotient, bool is_scaled) {
  if (!is_scaled) return std::fma(a, b, quotient);
  return (double(a) * b + quotient) * (std::abs(quotient) >= 1 ? 0x1p64 : 0x1p-64);
}

F32 division_fixup(F32 quotient, F32 denominator, F32 numerator) {
  const auto is_special = [](F32 x) { return x == 0 || !std::isfinite(x); };
  if (is_special(numerator) || is_special(denominator)) return numerator / denominator;
  const F32 sign = std::signbit(numerator) != std::signbit(denominator) ? -1 : 1;
  if (exponent_field(numerator) - exponent_field(denominator) < -150) return sign * 0;
  return std::copysign(std::isfinite(quotient) ? quotient : INFINITY, sign);
}

VectorTable build() {
  VectorTable table = {
      {"add_f32", [](F32 a, F32 b) { return a + b; }},
      {"sub_f32", [](F32 a, F32 b) { return a - b; }},
      {"subrev_f32", [](F32 a, F32 b) { return b - a; }},
      {"mul_f32", [](F32 a, F32 b) { return a * b; }},
      {"fma_f32", [](F32 a, F32 b, F32 c) { return std::fma(a, b, c); }},
      {"med3_f32", [](F32 a, F32 b, F32 c) { return median<Nans::kQuietSkipped>(a, b, c); }},
      {"med3_num_f32", [](F32 a, F32 b, F32 c) { return median<Nans::kSkipped>(a, b, c); }},
      {"floor_f32", [](F32 a) { return std::floor(a); }},
      {"ceil_f32", [](F32 a) { return std::ceil(a); }},
      {"trunc_f32", [](F32 a) { return std::trunc(a); }},
      {"rndne_f32", [](F32 a) { return std::nearbyint(a); }},
      {"ldexp_f32", [](F32 a, I32 b) { return std::ldexp(a, b); }},
      {"frexp_mant_f32", [](F32 a) { return mantissa_of(a); }},
      {"frexp_exp_i32_f32", [](F32 a) { return exponent_of(a); }},

      {"exp_f32", [](F32 a) { return flushed(std::exp2(a)); }},
      {"log_f32", [](F32 a) { return std::log2(flushed(a)); }},
      {"rcp_f32", [](F32 a) { return flushed(1 / flushed(a)); }},
      {"rsq_f32", [](F32 a) { return 1 / std::sqrt(flushed(a)); }},
      {"sqrt_f32", [](F32 a) { return std::sqrt(flushed(a)); }},
      {"div_scale_f32", [](F32 a, F32 b, F32 c) { return division_scale(a, b, c); }},
      {"div_fmas_f32", [](F32 a, F32 b, F32 c, bool vcc) { return division_fma(a, b, c, vcc); }},
      {"div_fixup_f32", [](F32 a, F32 b, F32 c) { return division_fixup(a, b, c); }},

      {"add_f16", [](F16 a, F16 b) { return F16::from(double(a) + b); }},
      {"sub_f16", [](F16 a, F16 b) { return F16::from(double(a) - b); }},
      {"mul_f16", [](F16 a, F16 b) { return F16::from(double(a) * b); }},
      {"fma_f16", [](F16 a, F16 b, F16 c) { return F16::from(double(a) * b + c); }},
      {"fma_mixlo_f16", [](F32 a, F32 b, F32 c) { return F16::from(std::fma(a, b, c)); }},
      {"dot2_f32_f16", [](U32 a, U32 b, F32 c) { return dot2(a, b, c); }},
      {"pack_b32_f16", {[](F16 a, F16 b) { return a.bits | U32(b.bits) << 16; }, kBitwise}},

      {"cvt_f32_i32", [](I32 a) { return F32(a); }},
      {"cvt_f32_u32", [](U32 a) { return F32(a); }},
      {"cvt_i32_f32", [](F32 a) { return to_integer<I32>(a); }},
      {"cvt_u32_f32", [](F32 a) { return to_integer<U32>(a); }},
      {"cvt_f32_ubyte0", [](U32 a) { return F32(a & 0xff); }},
      {"cvt_f32_ubyte1", [](U32 a) { return F32(a >> 8 & 0xff); }},
      {"cvt_f32_ubyte2", [](U32 a) { return F32(a >> 16 & 0xff); }},
      {"cvt_f32_ubyte3", [](U32 a) { return F32(a >> 24); }},
      {"cvt_f32_f16", [](F16 a) { return F32(a); }},
      {"cvt_f16_f32", [](F32 a) { return F16::from(a); }},
      {"cvt_pk_rtz_f16_f32", [](F32 a, F32 b) { return toward_zero(a) | toward_zero(b) << 16; }},
      {"cvt_pk_fp8_f32",
       [](F32 a, F32 b) { return U16(E4m3::from(a).bits | E4m3::from(b).bits << 8); }},
  };
  add_orderings<F16>(table, "_f16");
  add_orderings<F32>(table, "_f32");

  // These differ only in how their operands are encoded.
  const std::map<std::string, std::string> other_names = {
      {"fmac_f32", "fma_f32"},      {"fmaak_f32", "fma_f32"},
      {"fmamk_f32", "fma_f32"},     {"fma_mix_f32", "fma_f32"},
      {"fmac_f16", "fma_f16"},      {"fma_mixhi_f16", "fma_mixlo_f16"},
      {"rcp_iflag_f32", "rcp_f32"}, {"dot2acc_f32_f16", "dot2_f32_f16"}};
  for (const auto& [name, usual] : other_names) table.emplace(name, table.at(usual));
  return table;
}

}  // namespace

const VectorTable& float_operations() {
  static const VectorTable table = build();
  return table;
}

}  // namespace rdna
