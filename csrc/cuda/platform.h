// NVIDIA's spelling of the scalar and warp operations that csrc/common is written in.
#pragma once
#include <cstdint>

#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// From sm100 on, ptxas does not fit the quantizers into the 128 registers that two blocks leave.
#define KERNEL_ENTRY(threads, resident_blocks)  \
  extern "C" __global__ void __launch_bounds__( \
      threads, __CUDA_ARCH__ >= 1000 && threads * resident_blocks == 512 ? 1 : resident_blocks)
#define KERNEL_ARGUMENT const __grid_constant__
#if __CUDA_ARCH__ >= 890
#define SAGEATTN_IF_E4M3(...) __VA_ARGS__
#else
#define SAGEATTN_IF_E4M3(...)
#endif
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 1000
#define SAGEATTN_IF_GEFORCE(...)
#else
#define SAGEATTN_IF_GEFORCE(...) __VA_ARGS__
#endif

namespace sageattn {

constexpr int kWarpLanes = 32;
constexpr float kLowestFloat = -0x1.fffffep127f;

DEVICE uint32_t block_index() { return blockIdx.x; }
DEVICE uint32_t block_count() { return gridDim.x; }
DEVICE uint32_t thread_index() { return threadIdx.x; }
// Volatile, or all that is computed from it would be hoisted and held in registers through a loop.
DEVICE uint32_t thread_index_anew() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}
DEVICE uint32_t lane_index() { return thread_index_anew() % kWarpLanes; }
// On Hopper a kernel is launched while the one before it ends. This waits for that one, and then
// lets the next be launched: no more than two of ours ever overlap.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ == 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEVICE uint8_t* dynamic_shared_memory() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return bytes;
}
// The launch must ask for the bytes.
template <int kBytes>
DEVICE uint8_t* shared_memory() {
  return dynamic_shared_memory();
}
DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }
DEVICE uint32_t lanes_where(bool condition) { return __ballot_sync(~0u, condition); }
DEVICE int from_lane(int x, int lane) { return __shfl_sync(~0u, x, lane); }
// For a `lane` that is the same in every lane.
template <class T>
DEVICE T from_common_lane(T x, int lane) {
  return __shfl_sync(~0u, x, lane);
}
DEVICE int warp_sum(int x) { return __reduce_add_sync(~0u, x); }
DEVICE int warp_maximum(int x) { return __reduce_max_sync(~0u, x); }
template <class T>
DEVICE T shuffle_xor(T x, int lanes) {
  return __shfl_xor_sync(~0u, x, lanes);
}
// Also tells the compiler that the value is uniform, and may live in a uniform register.
DEVICE int from_first_lane(int x) { return __shfl_sync(~0u, x, 0); }
DEVICE void atomic_increment(int* count) { atomicAdd(count, 1); }
DEVICE void atomic_add(int* sum, int x) { atomicAdd(sum, x); }
DEVICE void atomic_or(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }
DEVICE void atomic_maximum(uint32_t* largest, uint32_t x) { atomicMax(largest, x); }
// 8 or 16 bytes, which the caches then give up first.
template <class Run>
DEVICE void load_once_if(bool condition, Run& run, const void* address) {
  if constexpr (sizeof(run.pair) == 8) {
    asm("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.cs.v2.u32 {%0,%1}, [%2];}"
        : "+r"(run.pair[0]), "+r"(run.pair[1])
        : "l"(address), "r"(int(condition)));
  } else {
    static_assert(sizeof(run.pair) == 16);
    asm("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];}"
        : "+r"(run.pair[0]), "+r"(run.pair[1]), "+r"(run.pair[2]), "+r"(run.pair[3])
        : "l"(address), "r"(int(condition)));
  }
}
// 16 bytes in one instruction, which the compiler would sometimes split into four.
template <class Run>
DEVICE void store_if(bool condition, void* address, Run run) {
  static_assert(sizeof(run.pair) == 16);
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0,%1,%2,%3};}"
               :
               : "r"(run.pair[0]), "r"(run.pair[1]), "r"(run.pair[2]), "r"(run.pair[3]),
                 "l"(address), "r"(int(condition))
               : "memory");
}
// 16 bytes of shared memory. Left alone, ptxas would hold those of an earlier load in registers.
template <class Run>
DEVICE void load_anew(Run& run, const void* address) {
  static_assert(sizeof(run.pair) == 16);
  asm volatile("ld.volatile.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(run.pair[0]), "=r"(run.pair[1]), "=r"(run.pair[2]), "=r"(run.pair[3])
               : "r"(shared_address(address)));
}
DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stops the compiler from moving the arithmetic on these registers across this point.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(int& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int kCount>
DEVICE void pin(T (&registers)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) pin(registers[i]);
}

// For code that ptxas keeps in order without help.
template <class T>
DEVICE void pin_if_eager(T&) {}

// x, which ptxas must then keep in a register: left alone, it works x out again at each use.
DEVICE uint32_t held(uint32_t x) { return from_lane(x, lane_index()); }

// Stops ptxas too, which otherwise hoists loads until it must spill. It only counts an event.
DEVICE void end_scheduling_window() { asm volatile("pmevent 0;" ::: "memory"); }

DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
DEVICE uint32_t as_bits(float x) { return __float_as_uint(x); }
DEVICE float minus_infinity() { return as_float(0xff800000); }
// Each hex digit of `selector` picks a byte of the result: 0-3 from `low`, 4-7 from `high`.
DEVICE uint32_t select_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
// `count` may be anything.
DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

DEVICE int minimum(int a, int b) { return min(a, b); }
DEVICE int maximum(int a, int b) { return max(a, b); }
DEVICE uint32_t maximum_int16x2(uint32_t a, uint32_t b) { return __vmaxs2(a, b); }
DEVICE float minimum(float a, float b) { return fminf(a, b); }  // these two skip a NaN
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE float maximum_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The build turns contraction off: a product is fused with a sum only where the source says so.
DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float absolute(float x) { return fabsf(x); }
DEVICE float round_down(float x) { return floorf(x); }
DEVICE float saturate(float x) { return __saturatef(x); }  // to [0, 1]
DEVICE bool is_finite(float x) { return isfinite(x); }

#define SAGEATTN_APPROXIMATION(name, instruction) \
  DEVICE float name(float x) {                    \
    asm(instruction " %0, %0;" : "+f"(x));        \
    return x;                                     \
  }
SAGEATTN_APPROXIMATION(reciprocal, "rcp.approx.f32")
SAGEATTN_APPROXIMATION(square_root, "sqrt.approx.f32")
SAGEATTN_APPROXIMATION(power_of_two, "ex2.approx.ftz.f32")
SAGEATTN_APPROXIMATION(binary_logarithm, "lg2.approx.ftz.f32")
#undef SAGEATTN_APPROXIMATION

DEVICE float float16_to_float(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE uint32_t multiply_add_float16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Byte `index` of each word, less 128 and times kByteUnit, as a pair of bfloat16. By itself a byte
// reads as so many times the smallest bfloat16, which is 2^-133.
constexpr float kByteUnit = 0x1p-6f;
DEVICE uint32_t bytes_as_bfloat16(uint32_t low, uint32_t high, int index) {
  constexpr uint32_t kTwoTo127 = 0x7f007f00, kMinusTwo = 0xc000c000;
  const uint32_t halves = select_bytes(low, high, index < 2 ? 0x5410 : 0x7632);
  uint32_t pair = select_bytes(halves, 0, index % 2 ? 0x4341 : 0x4240);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kTwoTo127), "r"(kMinusTwo));
  return pair;
}

// Conversions round to nearest and keep NaN. They stop at the largest finite value, but for the
// `in_range` ones: before sm90 that takes more instructions.
#define SAGEATTN_PACK_PAIR(name, instruction)                           \
  DEVICE uint32_t name(float low, float high) {                         \
    uint32_t pair;                                                      \
    asm(instruction " %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high)); \
    return pair;                                                        \
  }
SAGEATTN_PACK_PAIR(pack_float16, "cvt.rn.satfinite.f16x2.f32")
SAGEATTN_PACK_PAIR(pack_bfloat16, "cvt.rn.satfinite.bf16x2.f32")
SAGEATTN_PACK_PAIR(pack_float16_in_range, "cvt.rn.f16x2.f32")
SAGEATTN_PACK_PAIR(pack_bfloat16_in_range, "cvt.rn.bf16x2.f32")
SAGEATTN_PACK_PAIR(pack_float16_toward_zero, "cvt.rz.f16x2.f32")
#undef SAGEATTN_PACK_PAIR

DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t four;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

}  // namespace sageattn
