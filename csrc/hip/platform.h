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
#define KERNEL_ENTRY(threads, resident_blocks) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#define KERNEL_ARGUMENT const
#ifdef __GFX12__
#define SAGEATTN_IF_E4M3(...) __VA_ARGS__
#else
#define SAGEATTN_IF_E4M3(...)
#endif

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
DEVICE void await_earlier_kernels() {}  // they have ended
DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// A wave's lanes are always in step, so this only orders their memory accesses for the compiler.
DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE uint32_t shared_address(const void* pointer) { return uintptr_t(pointer); }
// Static, so that the compiler knows how many waves fit, and spends registers accordingly.
template <int kBytes>
DEVICE uint8_t* shared_memory() {
  SHARED __attribute__((aligned(128))) uint8_t bytes[kBytes];
  return bytes;
}
DEVICE uint32_t lanes_where(bool condition) { return __builtin_amdgcn_ballot_w32(condition); }
DEVICE bool any_lane(bool condition) { return lanes_where(condition) != 0; }
DEVICE int from_lane(int x, int lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, x); }
// For a `lane` that is the same in every lane.
template <class T>
DEVICE T from_common_lane(T x, int lane) {
  return __builtin_bit_cast(T, __builtin_amdgcn_readlane(__builtin_bit_cast(int, x), lane));
}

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
DEVICE void atomic_increment(int* count) {
  __scoped_atomic_fetch_add(count, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}
DEVICE void atomic_add(int* sum, int x) {
  __scoped_atomic_fetch_add(sum, x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
DEVICE void atomic_or(uint32_t* word, uint32_t bits) {
  __scoped_atomic_fetch_or(word, bits, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
DEVICE void atomic_maximum(uint32_t* largest, uint32_t x) {
  __scoped_atomic_fetch_max(largest, x, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE);
}
template <class Run>
DEVICE void load_once_if(bool condition, Run& run, const void* address) {
  if (condition) run = *static_cast<const Run*>(address);
}
template <class Run>
DEVICE void store_if(bool condition, void* address, Run run) {
  if (condition) *static_cast<Run*>(address) = run;
}
template <class Run>
DEVICE void load_anew(Run& run, const void* address) {
  run = *static_cast<const Run*>(address);
}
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

// For code that clang would start all at once, and spill.
template <class T>
DEVICE void pin_if_eager(T& x) {
  pin(x);
}

// x, which the compiler must then keep in a register: it cannot work x out again.
DEVICE uint32_t held(uint32_t x) {
  asm("" : "+v"(x));
  return x;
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

DEVICE int warp_sum(int x) {
  UNROLL for (int bit = 1; bit < kWarpLanes; bit *= 2) x += shuffle_xor(x, bit);
  return x;
}
DEVICE int warp_maximum(int x) {
  UNROLL for (int bit = 1; bit < kWarpLanes; bit *= 2) {
    x = __builtin_elementwise_max(x, shuffle_xor(x, bit));
  }
  return x;
}
DEVICE int count_bits(uint32_t bits) { return __builtin_popcount(bits); }
DEVICE int lowest_bit(uint32_t bits) { return __builtin_ctzg(bits, -1); }
// `count` may be anything.
DEVICE uint32_t low_bits(int count) {
  return count <= 0 ? 0 : count >= 32 ? ~0u : (1u << count) - 1;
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
DEVICE float saturate(float x) { return minimum(maximum(x, 0.0f), 1.0f); }  // to [0, 1]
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

DEVICE uint32_t multiply_add_float16x2(uint32_t a, uint32_t b, uint32_t c) {
  const auto pair = [](uint32_t x) { return __builtin_bit_cast(Vector<_Float16, 2>, x); };
  return __builtin_bit_cast(uint32_t, __builtin_elementwise_fma(pair(a), pair(b), pair(c)));
}

// Byte `index` of each word, less 128 and times kByteUnit, as a pair of bfloat16.
constexpr float kByteUnit = 1;
DEVICE uint32_t bytes_as_bfloat16(uint32_t low, uint32_t high, int index) {
  const auto of = [&](uint32_t word) { return as_bits(float(word >> 8 * index & 0xff) - 128); };
  return select_bytes(of(low), of(high), 0x7632);
}

DEVICE float clamp_or_nan(float x, float limit) {
  return __builtin_isnan(x) ? x : __builtin_amdgcn_fmed3f(x, -limit, limit);
}

// Conversions round to nearest and keep NaN. They stop at the largest finite value, but for the
// `in_range` ones: that takes three more instructions for each number.
DEVICE uint32_t pack_float16_in_range(float low, float high) {
  return __builtin_bit_cast(uint32_t, (Vector<_Float16, 2>{_Float16(low), _Float16(high)}));
}
DEVICE uint32_t pack_bfloat16_in_range(float low, float high) {
  return __builtin_bit_cast(uint32_t, (Vector<__bf16, 2>{__bf16(low), __bf16(high)}));
}
// In one instruction, where rounding to nearest takes three.
DEVICE uint32_t pack_float16_toward_zero(float low, float high) {
  return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_pkrtz(low, high));
}
DEVICE uint32_t pack_float16(float low, float high) {
  return pack_float16_in_range(clamp_or_nan(low, 65504), clamp_or_nan(high, 65504));
}
DEVICE uint32_t pack_bfloat16(float low, float high) {
  return pack_bfloat16_in_range(clamp_or_nan(low, 0x1.fep127f), clamp_or_nan(high, 0x1.fep127f));
}

#ifdef __GFX12__
DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  const auto clamped = [](float x) { return clamp_or_nan(x, 448); };
  const int low = __builtin_amdgcn_cvt_pk_fp8_f32(clamped(a), clamped(b), 0, false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamped(c), clamped(d), low, true);
}
#else
__attribute__((device, error("gfx11 has no E4M3"))) uint32_t pack_e4m3(float, float, float, float);
#endif

}  // namespace sageattn
