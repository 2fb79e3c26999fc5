// The integer and bitwise opcodes of the vector unit.
#include <limits>

#include "operation.h"

namespace rdna {
namespace {

using std::max;
using std::min;

U32 u24(U32 x) { return x & 0xffffff; }
I64 i24(U32 x) { return I32(x << 8) >> 8; }
U64 pair(U32 high, U32 low) { return U64(high) << 32 | low; }

template <class T>
T saturated(I64 x) {
  return std::clamp<I64>(x, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
}

// The flag is bit 64 of the exact result.
template <class Wide, class T>
Flagged<T> multiply_add(T a, T b, T c) {
  const Wide exact = Wide(a * b) + c;
  return {T(exact), bool(exact >> 64 & 1)};
}

U32 permuted_bytes(U64 bytes, U32 selectors) {
  U32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const U32 pick = selectors >> shift & 0xff;
    const U32 byte = pick < 8    ? bytes >> 8 * pick & 0xff
                     : pick < 12 ? (bytes >> (16 * (pick - 8) + 15) & 1) * 0xff
                                 : (pick > 12) * 0xff;
    result |= byte << shift;
  }
  return result;
}

U32 dot_of_signed_bytes(U32 a, U32 b, U32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}

template <class T>
void add_orderings(VectorTable& table, const std::string& type) {
  table.insert({
      {"min" + type, [](T a, T b) { return min(a, b); }},
      {"max" + type, [](T a, T b) { return max(a, b); }},
      {"min3" + type, [](T a, T b, T c) { return min(min(a, b), c); }},
      {"max3" + type, [](T a, T b, T c) { return max(max(a, b), c); }},
      {"med3" + type, [](T a, T b, T c) { return max(min(a, b), min(max(a, b), c)); }},
      {"minmax" + type, [](T a, T b, T c) { return max(min(a, b), c); }},
      {"maxmin" + type, [](T a, T b, T c) { return min(max(a, b), c); }},
      {"add_nc" + type, {[](T a, T b) { return T(U32(a) + U32(b)); }, kUpward}},
      {"sub_nc" + type, {[](T a, T b) { return T(U32(a) - U32(b)); }, kUpward}},
      {"add_nc" + type + " clamp", [](T a, T b) { return saturated<T>(I64(a) + b); }},
      {"sub_nc" + type + " clamp", [](T a, T b) { return saturated<T>(I64(a) - b); }},
  });
}

template <class T>
void add_bitwise(VectorTable& table, const std::string& type) {
  constexpr U32 kShiftMask = 8 * sizeof(T) - 1;
  table.insert({
      {"mov" + type, {[](T a) { return a; }, kBitwise}},
      {"cndmask" + type, {[](T a, T b, bool pick) { return pick ? b : a; }, kBitwise}},
      {"not" + type, {[](T a) { return T(~a); }, kBitwise}},
      {"and" + type, {[](T a, T b) { return T(a & b); }, kBitwise}},
      {"or" + type, {[](T a, T b) { return T(a | b); }, kBitwise}},
      {"xor" + type, {[](T a, T b) { return T(a ^ b); }, kBitwise}},
      {"lshlrev" + type, {[](T a, T b) { return T(b << (a & kShiftMask)); }, kBitwise}},
      {"lshrrev" + type, {[](T a, T b) { return T(b >> (a & kShiftMask)); }, kBitwise}},
  });
}

VectorTable build() {
  VectorTable table = {
      {"xnor_b32", {[](U32 a, U32 b) { return ~(a ^ b); }, kBitwise}},
      {"or3_b32", {[](U32 a, U32 b, U32 c) { return a | b | c; }, kBitwise}},
      {"xor3_b32", {[](U32 a, U32 b, U32 c) { return a ^ b ^ c; }, kBitwise}},
      {"and_or_b32", {[](U32 a, U32 b, U32 c) { return (a & b) | c; }, kBitwise}},
      {"lshl_or_b32", {[](U32 a, U32 b, U32 c) { return a << (b & 31) | c; }, kBitwise}},
      {"bfi_b32", {[](U32 a, U32 b, U32 c) { return (a & b) | (~a & c); }, kBitwise}},
      {"bfm_b32", [](U32 a, U32 b) { return ((1u << (a & 31)) - 1) << (b & 31); }},
      {"bfe_u32",
       {[](U32 a, U32 b, U32 c) { return a >> (b & 31) & ((1u << (c & 31)) - 1); }, kBitwise}},
      {"bfe_i32",
       {[](I32 a, U32 b, U32 c) { return I32(sign_extended(a >> (b & 31), c & 31)); }, kBitwise}},
      {"bfrev_b32", {[](U32 a) { return reversed(a); }, kBitwise}},
      {"alignbit_b32", {[](U32 a, U32 b, U32 c) { return U32(pair(a, b) >> (c & 31)); }, kBitwise}},
      {"alignbyte_b32",
       {[](U32 a, U32 b, U32 c) { return U32(pair(a, b) >> 8 * (c & 3)); }, kBitwise}},
      {"perm_b32", {[](U32 a, U32 b, U32 c) { return permuted_bytes(pair(a, b), c); }, kBitwise}},
      {"ashrrev_i16", {[](U16 a, I16 b) { return I16(b >> (a & 15)); }, kBitwise}},
      {"ashrrev_i32", {[](U32 a, I32 b) { return b >> (a & 31); }, kBitwise}},
      {"ashrrev_i64", {[](U32 a, I64 b) { return b >> (a & 63); }, kBitwise}},
      {"lshlrev_b64", {[](U32 a, U64 b) { return b << (a & 63); }, kBitwise}},
      {"lshrrev_b64", {[](U32 a, U64 b) { return b >> (a & 63); }, kBitwise}},
      {"cvt_u32_u16", {[](U16 a) { return U32(a); }, kBitwise}},
      {"cvt_i32_i16", {[](I16 a) { return I32(a); }, kBitwise}},
      {"bcnt_u32_b32", [](U32 a, U32 b) { return std::popcount(a) + b; }},
      {"clz_i32_u32", [](U32 a) { return leading_zeros(a); }},
      {"ctz_i32_b32", [](U32 a) { return trailing_zeros(a); }},
      {"cls_i32", [](I32 a) { return leading_zeros(a ^ a >> 31); }},

      {"subrev_nc_u32", {[](U32 a, U32 b) { return b - a; }, kUpward}},
      {"add3_u32", {[](U32 a, U32 b, U32 c) { return a + b + c; }, kUpward}},
      {"xad_u32", {[](U32 a, U32 b, U32 c) { return (a ^ b) + c; }, kUpward}},
      {"lshl_add_u32", {[](U32 a, U32 b, U32 c) { return (a << (b & 31)) + c; }, kUpward}},
      {"add_lshl_u32", {[](U32 a, U32 b, U32 c) { return (a + b) << (c & 31); }, kUpward}},
      {"add_co_u32", {[](U32 a, U32 b) { return with_carry(U64(a) + b); }, kUpward}},
      {"sub_co_u32", {[](U32 a, U32 b) { return with_carry(U64(a) - b); }, kUpward}},
      {"subrev_co_u32", {[](U32 a, U32 b) { return with_carry(U64(b) - a); }, kUpward}},
      {"add_co_ci_u32", {[](U32 a, U32 b, bool c) { return with_carry(U64(a) + b + c); }, kUpward}},
      {"sub_co_ci_u32", {[](U32 a, U32 b, bool c) { return with_carry(U64(a) - b - c); }, kUpward}},
      {"subrev_co_ci_u32",
       {[](U32 a, U32 b, bool c) { return with_carry(U64(b) - a - c); }, kUpward}},

      {"mul_lo_u16", {[](U16 a, U16 b) { return U16(U32(a) * b); }, kUpward}},
      {"mul_lo_u32", {[](U32 a, U32 b) { return a * b; }, kUpward}},
      {"mul_hi_u32", [](U32 a, U32 b) { return U32(U64(a) * b >> 32); }},
      {"mul_hi_i32", [](I32 a, I32 b) { return I32(I64(a) * b >> 32); }},
      {"mul_u32_u24", {[](U32 a, U32 b) { return u24(a) * u24(b); }, kUpward}},
      {"mul_i32_i24", {[](U32 a, U32 b) { return I32(i24(a) * i24(b)); }, kUpward}},
      {"mul_hi_u32_u24", [](U32 a, U32 b) { return U32(U64(u24(a)) * u24(b) >> 32); }},
      {"mul_hi_i32_i24", [](U32 a, U32 b) { return I32(i24(a) * i24(b) >> 32); }},
      {"mad_u16", {[](U16 a, U16 b, U16 c) { return U16(U32(a) * b + c); }, kUpward}},
      {"mad_i16", {[](I16 a, I16 b, I16 c) { return I16(a * b + c); }, kUpward}},
      {"mad_u32_u16", {[](U16 a, U16 b, U32 c) { return U32(a) * b + c; }, kUpward}},
      {"mad_i32_i16", {[](I16 a, I16 b, U32 c) { return a * b + c; }, kUpward}},
      {"mad_u32_u24", {[](U32 a, U32 b, U32 c) { return u24(a) * u24(b) + c; }, kUpward}},
      {"mad_i32_i24", {[](U32 a, U32 b, U32 c) { return I32(i24(a) * i24(b) + c); }, kUpward}},
      {"dot4_i32_iu8 signed", [](U32 a, U32 b, U32 c) { return dot_of_signed_bytes(a, b, c); }},
      {"mad_u64_u32",
       {[](U32 a, U32 b, U64 c) { return multiply_add<__uint128_t, U64>(a, b, c); }, kUpward}},
      {"mad_i64_i32",
       {[](I32 a, I32 b, I64 c) { return multiply_add<__int128_t, I64>(a, b, c); }, kUpward}},
  };
  add_bitwise<U16>(table, "_b16");
  add_bitwise<U32>(table, "_b32");
  add_orderings<U16>(table, "_u16");
  add_orderings<I16>(table, "_i16");
  add_orderings<U32>(table, "_u32");
  add_orderings<I32>(table, "_i32");

  // As gfx12 and the packed instructions name them.
  const std::map<std::string, std::string> other_names = {
      {"mad_co_u64_u32", "mad_u64_u32"}, {"mad_co_i64_i32", "mad_i64_i32"},
      {"add_u16", "add_nc_u16"},         {"add_i16", "add_nc_i16"},
      {"sub_u16", "sub_nc_u16"},         {"sub_i16", "sub_nc_i16"}};
  for (const auto& [name, usual] : other_names) table.emplace(name, table.at(usual));
  return table;
}

}  // namespace

const VectorTable& integer_operations() {
  static const VectorTable table = build();
  return table;
}

}  // namespace rdna
