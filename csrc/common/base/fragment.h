// Working on 16 rows of a matrix, which a warp holds as the platform's layout.h says: kRowLanes
// lanes share a row, and a lane has kLaneRows rows.
#pragma once
#include "abi/tiles.h"
#include "common/base/bits.h"
#include "common/base/reduce.h"
#include "layout.h"

namespace sageattn {

constexpr float kLn2 = 0.693147181f, kLog2E = 1.44269504f;

constexpr int kProductResults = kProductColumns * kLaneRows / kRowLanes;  // of a lane

// In the caller's tensors, the lanes of a row take turns with runs of 8 channels.
DEVICE int lane_channel(int chunk) { return (chunk * kRowLanes + lane_in_row()) * 8; }

// A braced initialiser of this size may become a copy loop, which moves the array to memory.
template <class T, int kCount, class Value>
DEVICE void fill(T (&registers)[kCount], Value value) {
  UNROLL for (int i = 0; i < kCount; ++i) registers[i] = value;
}

// Adding this rounds a float below 2^22 to an integer, and leaves that in its lowest bits.
constexpr float kRoundingBias = 0x1.8p23f;

// x * multiplier, rounded to four 8-bit numbers.
template <Number kType>
DEVICE uint32_t pack_bytes(const float* x, float multiplier) {
  if constexpr (kType == Number::kE4m3) {
    return pack_e4m3(x[0] * multiplier, x[1] * multiplier, x[2] * multiplier, x[3] * multiplier);
  } else {
    const auto rounded = [&](int i) {
      return as_bits(multiply_add(x[i], multiplier, kRoundingBias));
    };
    return pack_byte_of_each(0, rounded);
  }
}

// For numbers that cannot overflow.
template <Number kType>
DEVICE uint32_t pack_pair(float low, float high) {
  return kType == Number::kFloat16 ? pack_float16_in_range(low, high)
                                   : pack_bfloat16_in_range(low, high);
}

constexpr uint32_t ones_of(Number type) {
  return type == Number::kE4m3 ? 0x38383838 : type == Number::kFloat16 ? 0x3c003c00 : 0x3f803f80;
}

template <class To, class From>
DEVICE To same_bits(From x) {
  return __builtin_bit_cast(To, x);
}

template <class T, class Combine>
DEVICE T across_row(T x, Combine combine) {
  UNROLL for (int bit = 1; bit < kRowLanes; bit *= 2) {
    x = combine(x, shuffle_xor(x, bit * kRowLaneStride));
  }
  return x;
}
DEVICE float row_sum(float x) { return across_row(x, Add()); }
DEVICE float row_maximum(float x) { return across_row(x, Maximum()); }

}  // namespace sageattn
