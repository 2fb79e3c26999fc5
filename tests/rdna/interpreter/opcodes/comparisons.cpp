// The comparisons of both units.
#include "operation.h"

namespace rdna {
namespace {

template <class T>
void add_ordered(VectorTable& table, const std::string& type) {
  table.insert({
      {"cmp_lt" + type, [](T a, T b) { return a < b; }},
      {"cmp_le" + type, [](T a, T b) { return a <= b; }},
      {"cmp_eq" + type, [](T a, T b) { return a == b; }},
      {"cmp_ge" + type, [](T a, T b) { return a >= b; }},
      {"cmp_gt" + type, [](T a, T b) { return a > b; }},
      {"cmp_lg" + type, [](T a, T b) { return a < b || a > b; }},
  });
  if (std::is_integral_v<T>) table.emplace("cmp_ne" + type, table.at("cmp_lg" + type));
}

// The bit of a class mask that stands for a float with these fields.
int class_of(U32 bits, int exponent_bits, int mantissa_bits) {
  const U32 mantissa = bits & low_bits(mantissa_bits);
  const U32 exponent = bits >> mantissa_bits & low_bits(exponent_bits);
  const bool is_top = exponent == low_bits(exponent_bits);
  if (is_top && mantissa) return mantissa >> (mantissa_bits - 1);  // signalling, then quiet
  const int size = is_top ? 3 : exponent ? 2 : mantissa ? 1 : 0;
  return bits >> (exponent_bits + mantissa_bits) ? 5 - size : 6 + size;
}
int class_of(F32 x) { return class_of(std::bit_cast<U32>(x), 8, 23); }
int class_of(F16 x) { return class_of(x.bits, 5, 10); }

template <class T, class Mask>
void add_floats(VectorTable& table, const std::string& type) {
  add_ordered<T>(table, type);
  table.insert({
      {"cmp_nlt" + type, [](T a, T b) { return !(a < b); }},
      {"cmp_nle" + type, [](T a, T b) { return !(a <= b); }},
      {"cmp_neq" + type, [](T a, T b) { return !(a == b); }},
      {"cmp_nge" + type, [](T a, T b) { return !(a >= b); }},
      {"cmp_ngt" + type, [](T a, T b) { return !(a > b); }},
      {"cmp_nlg" + type, [](T a, T b) { return !(a < b || a > b); }},
      {"cmp_o" + type, [](T a, T b) { return !std::isunordered(F32(a), F32(b)); }},
      {"cmp_u" + type, [](T a, T b) { return std::isunordered(F32(a), F32(b)); }},
      {"cmp_class" + type, [](T a, Mask b) { return (b >> class_of(a) & 1) != 0; }},
  });
}

VectorTable build() {
  VectorTable table;
  add_ordered<U16>(table, "_u16");
  add_ordered<I16>(table, "_i16");
  add_ordered<U32>(table, "_u32");
  add_ordered<I32>(table, "_i32");
  add_ordered<U64>(table, "_u64");
  add_ordered<I64>(table, "_i64");
  add_floats<F16, U16>(table, "_f16");
  add_floats<F32, U32>(table, "_f32");
  return table;
}

}  // namespace

const VectorTable& comparisons() {
  static const VectorTable table = build();
  return table;
}

}  // namespace rdna
