// The integer opcodes of the scalar unit. Its floats and comparisons are those of the vector unit.
#include "operation.h"

namespace rdna {
namespace {

template <class T>
Flagged<T> tested(T x) {
  return {x, x != 0};
}
Flagged<I32> with_overflow(I64 wide) { return {I32(wide), wide != I32(wide)}; }
U32 field_width(U32 field) { return field >> 16 & 127; }

template <class T>
void add_bitwise(ScalarTable& table, const std::string& type) {
  constexpr U32 kShiftMask = 8 * sizeof(T) - 1;
  table.insert({
      {"mov" + type, {[](T a) { return a; }, kBitwise}},
      {"cmov" + type, {[](T a, bool scc, T old) { return scc ? a : old; }, kBitwise}},
      {"cselect" + type, {[](T a, T b, bool scc) { return scc ? a : b; }, kBitwise}},
      {"not" + type, {[](T a) { return tested(~a); }, kBitwise}},
      {"and" + type, {[](T a, T b) { return tested(a & b); }, kBitwise}},
      {"or" + type, {[](T a, T b) { return tested(a | b); }, kBitwise}},
      {"xor" + type, {[](T a, T b) { return tested(a ^ b); }, kBitwise}},
      {"nand" + type, {[](T a, T b) { return tested(~(a & b)); }, kBitwise}},
      {"nor" + type, {[](T a, T b) { return tested(~(a | b)); }, kBitwise}},
      {"xnor" + type, {[](T a, T b) { return tested(~(a ^ b)); }, kBitwise}},
      {"and_not1" + type, {[](T a, T b) { return tested(a & ~b); }, kBitwise}},
      {"or_not1" + type, {[](T a, T b) { return tested(a | ~b); }, kBitwise}},
      {"lshl" + type, {[](T a, U32 b) { return tested(a << (b & kShiftMask)); }, kBitwise}},
      {"lshr" + type, {[](T a, U32 b) { return tested(a >> (b & kShiftMask)); }, kBitwise}},
      {"bfm" + type, [](U32 a, U32 b) { return T(low_bits(a & kShiftMask) << (b & kShiftMask)); }},
      {"bitcmp0" + type, {[](T a, U32 b) { return (a >> (b & kShiftMask) & 1) == 0; }, kBitwise}},
      {"bitcmp1" + type, {[](T a, U32 b) { return (a >> (b & kShiftMask) & 1) == 1; }, kBitwise}},
      {"bitset0" + type,
       {[](U32 a, T old) { return old & ~(T(1) << (a & kShiftMask)); }, kBitwise}},
      {"bitset1" + type, {[](U32 a, T old) { return old | T(1) << (a & kShiftMask); }, kBitwise}},
      {"bcnt1_i32" + type, [](T a) { return tested(std::popcount(a)); }},
      {"ctz_i32" + type, [](T a) { return a ? std::countr_zero(a) : -1; }},
  });
}

ScalarTable build() {
  ScalarTable table = {
      {"add_u32", {[](U32 a, U32 b) { return with_carry(U64(a) + b); }, kUpward}},
      {"sub_u32", {[](U32 a, U32 b) { return with_carry(U64(a) - b); }, kUpward}},
      {"addc_u32", {[](U32 a, U32 b, bool scc) { return with_carry(U64(a) + b + scc); }, kUpward}},
      {"subb_u32", {[](U32 a, U32 b, bool scc) { return with_carry(U64(a) - b - scc); }, kUpward}},
      {"add_i32", {[](I32 a, I32 b) { return with_overflow(I64(a) + b); }, kUpward}},
      {"sub_i32", {[](I32 a, I32 b) { return with_overflow(I64(a) - b); }, kUpward}},
      {"add_nc_u64", {[](U64 a, U64 b) { return a + b; }, kUpward}},
      {"sub_nc_u64", {[](U64 a, U64 b) { return a - b; }, kUpward}},
      {"lshl1_add_u32", {[](U32 a, U32 b) { return with_carry((U64(a) << 1) + b); }, kUpward}},
      {"lshl2_add_u32", {[](U32 a, U32 b) { return with_carry((U64(a) << 2) + b); }, kUpward}},
      {"lshl3_add_u32", {[](U32 a, U32 b) { return with_carry((U64(a) << 3) + b); }, kUpward}},
      {"lshl4_add_u32", {[](U32 a, U32 b) { return with_carry((U64(a) << 4) + b); }, kUpward}},
      {"mul_i32", {[](U32 a, U32 b) { return a * b; }, kUpward}},
      {"mul_u64", {[](U64 a, U64 b) { return a * b; }, kUpward}},
      {"mul_hi_u32", [](U32 a, U32 b) { return U32(U64(a) * b >> 32); }},
      {"mul_hi_i32", [](I32 a, I32 b) { return I32(I64(a) * b >> 32); }},
      {"abs_i32", [](I32 a) { return tested(a < 0 ? -U32(a) : U32(a)); }},
      {"min_i32", [](I32 a, I32 b) { return Flagged{std::min(a, b), a < b}; }},
      {"min_u32", [](U32 a, U32 b) { return Flagged{std::min(a, b), a < b}; }},
      {"max_i32", [](I32 a, I32 b) { return Flagged{std::max(a, b), a >= b}; }},
      {"max_u32", [](U32 a, U32 b) { return Flagged{std::max(a, b), a >= b}; }},
      {"ashr_i32", {[](I32 a, U32 b) { return tested(a >> (b & 31)); }, kBitwise}},
      {"ashr_i64", {[](I64 a, U32 b) { return tested(a >> (b & 63)); }, kBitwise}},
      {"bfe_u32",
       {[](U32 a, U32 b) { return tested<U32>(a >> (b & 31) & low_bits(field_width(b))); },
        kBitwise}},
      {"bfe_u64",
       {[](U64 a, U32 b) { return tested(a >> (b & 63) & low_bits(field_width(b))); }, kBitwise}},
      {"bfe_i32",
       {[](I32 a, U32 b) { return tested<I32>(sign_extended(a >> (b & 31), field_width(b))); },
        kBitwise}},
      {"bfe_i64",
       {[](I64 a, U32 b) { return tested(sign_extended(a >> (b & 63), field_width(b))); },
        kBitwise}},
      {"sext_i32_i8", {[](U32 a) { return I32(int8_t(a)); }, kBitwise}},
      {"sext_i32_i16", {[](U32 a) { return I32(I16(a)); }, kBitwise}},
      {"brev_b32", {[](U32 a) { return reversed(a); }, kBitwise}},
      {"clz_i32_u32", [](U32 a) { return leading_zeros(a); }},
      {"clz_i32_u64", [](U64 a) { return a ? std::countl_zero(a) : -1; }},
      {"cls_i32", [](I32 a) { return leading_zeros(a ^ a >> 31); }},
      {"pack_ll_b32_b16", {[](U32 a, U32 b) { return (a & 0xffff) | b << 16; }, kBitwise}},
      {"pack_lh_b32_b16", {[](U32 a, U32 b) { return (a & 0xffff) | (b & 0xffff0000); }, kBitwise}},
      {"pack_hl_b32_b16", {[](U32 a, U32 b) { return a >> 16 | b << 16; }, kBitwise}},
      {"pack_hh_b32_b16", {[](U32 a, U32 b) { return a >> 16 | (b & 0xffff0000); }, kBitwise}},
      {"cvt_hi_f32_f16", [](U32 a) { return F32(F16{U16(a >> 16)}); }},
  };
  add_bitwise<U32>(table, "_b32");
  add_bitwise<U64>(table, "_b64");

  const std::map<std::string, std::string> gfx12_names = {
      {"add_co_u32", "add_u32"},     {"sub_co_u32", "sub_u32"}, {"add_co_ci_u32", "addc_u32"},
      {"sub_co_ci_u32", "subb_u32"}, {"add_co_i32", "add_i32"}, {"sub_co_i32", "sub_i32"}};
  for (const auto& [name, older] : gfx12_names) table.emplace(name, table.at(older));
  return table;
}

}  // namespace

const ScalarTable& scalar_operations() {
  static const ScalarTable table = build();
  return table;
}

}  // namespace rdna
