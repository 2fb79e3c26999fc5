// RDNA's spelling of the scalar and warp operations that csrc/common is written in. A warp is a
// wave of 32 lanes. These are clang's own builtins, so a build needs no part of ROCm.
#pragma once
#include <cstdint>

#if !defined(__GFX11__) && !defined(__GFX12__)
#error "compile device code only, for gfx11 or gfx12"
#endif

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")

namespace sageattn {

constexpr int kWarpLanes = 32;
constexpr float kLowestFloat = -0x1.fffffep127f;

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

DEVICE uint32_t block_index() { return __builtin_amdgcn_workgroup_id_x(); }
// The first of the hidden arguments, from code object version 5 on.
DEVICE uint32_t block_count() { return *(const uint32_t*)__builtin_amdgcn_implicitarg_ptr(); }
DEVICE uint32_t thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE uint32_t lane_index() { return thread_index() % kWarpLanes; }
DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE uint32_t shared_address(const void* pointer) {
  return uintptr_t((const __attribute__((address_space(3))) void*)pointer);
}
DEVICE uint8_t* dynamic_shared_memory() {
  extern SHARED __attribute__((aligned(16))) uint8_t bytes[];
  return bytes;
}
DEVICE bool any_lane(bool condition) { return __builtin_amdgcn_ballot_w32(condition) != 0; }

template <int kLanes>
DEVICE int shuffle_xor_in_half_wave(int x) {
  constexpr int kRowXmask = 0x160, kAll = 0xf;
  return __builtin_amdgcn_update_dpp(0, x, kRowXmask | kLanes, kAll, kAll, true);
}
// One instruction for each bit of a constant `lanes`, and none of them goes through LDS.
template <class T>
DEVICE T shuffle_xor(T x, int lanes) {
  int bits = __builtin_bit_cast(int, x);
  if (lanes & 1) bits = shuffle_xor_in_half_wave<1>(bits);
  if (lanes & 2) bits = shuffle_xor_in_half_wave<2>(bits);
  if (lanes & 4) bits = shuffle_xor_in_half_wave<4>(bits);
  if (lanes & 8) bits = shuffle_xor_in_half_wave<8>(bits);
  if (lanes & 16) bits = __builtin_amdgcn_permlanex16(0, bits, 0x76543210, 0xfedcba98, false, true);
  return __builtin_bit_cast(T, bits);
}
// Also tells the compiler that the value is uniform, and may live in a scalar register.
DEVICE int from_first_lane(int x) { return __builtin_amdgcn_readfirstlane(x); }
DEVICE void prefetch_to_l2(const void*) {}  // RDNA has no vector prefetch

// Stops the compiler from moving the arithmetic on these registers across this point.
template <class T>
DEVICE void pin(T& x) {
  asm volatile("" : "+v"(x));
}
template <class T, int kCount>
DEVICE void pin(T (&registers)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) pin(registers[i]);
}

// Stops the instruction scheduler too, which otherwise hoists loads until it must spill.
DEVICE void end_scheduling_window() { __builtin_amdgcn_sched_barrier(0); }

DEVICE float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
DEVICE uint32_t as_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
DEVICE float minus_infinity() { return -__builtin_inff(); }
// Each hex digit of `selector` picks a byte of the result: 0-3 from `low`, 4-7 from `high`.
DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t byte_per_digit = 0;
  UNROLL for (int i = 0; i < 4; ++i) byte_per_digit |= (selector >> 4 * i & 7) << 8 * i;
  return __builtin_amdgcn_perm(high, low, byte_per_digit);
}

DEVICE int minimum(int a, int b) { return a < b ? a : b; }
DEVICE int maximum(int a, int b) { return a > b ? a : b; }
DEVICE uint32_t maximum_int16x2(uint32_t a, uint32_t b) {
  using Pair = Vector<int16_t, 2>;
  return __builtin_bit_cast(uint32_t, __builtin_elementwise_max(__builtin_bit_cast(Pair, a),
                                                                __builtin_bit_cast(Pair, b)));
}
DEVICE float minimum(float a, float b) { return __builtin_fminf(a, b); }  // these two skip a NaN
DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float maximum_or_nan(float a, float b) { return __builtin_elementwise_maximum(a, b); }

// The build turns contraction off: a product is fused with a sum only where the source says so.
DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float absolute(float x) { return __builtin_fabsf(x); }
DEVICE float round_down(float x) { return __builtin_floorf(x); }
DEVICE bool is_finite(float x) { return __builtin_isfinite(x); }

// These instructions flush subnormals. The reciprocal of a large bfloat16 is one, and is needed.
DEVICE float reciprocal(float x) {
  return __builtin_ldexpf(__builtin_amdgcn_rcpf(__builtin_amdgcn_frexp_mantf(x)),
                          -__builtin_amdgcn_frexp_expf(x));
}
DEVICE float square_root(float x) { return __builtin_amdgcn_sqrtf(x); }
DEVICE float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float binary_logarithm(float x) { return __builtin_amdgcn_logf(x); }

DEVICE float float16_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

DEVICE float clamp_or_nan(float x, float limit) {
  return __builtin_isnan(x) ? x : __builtin_amdgcn_fmed3f(x, -limit, limit);
}
template <class T>
DEVICE uint32_t pack_pair(float low, float high, float limit) {
  const Vector<T, 2> pair = {T(clamp_or_nan(low, limit)), T(clamp_or_nan(high, limit))};
  return __builtin_bit_cast(uint32_t, pair);
}

// Conversions round to nearest, keep NaN, and stop at the largest finite value.
DEVICE uint32_t pack_float16(float low, float high) {
  return pack_pair<_Float16>(low, high, 65504);
}
DEVICE uint32_t pack_bfloat16(float low, float high) {
  return pack_pair<__bf16>(low, high, 0x1.fep127f);
}
#ifdef __GFX12__
DEVICE uint32_t pack_e4m3(const float* x) {
  const auto clamped = [&](int i) { return clamp_or_nan(x[i], 448); };
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(clamped(0), clamped(1), 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamped(2), clamped(3), low, true);
}
#else
__attribute__((device, error("gfx11 has no E4M3"))) uint32_t pack_e4m3(const float* x);
#endif

}  // namespace sageattn
