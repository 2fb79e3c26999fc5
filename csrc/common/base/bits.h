// Named operations on the bytes of a register, and on the bits of a float.
#pragma once
#include "platform.h"

namespace sageattn {

// A register is bytes 0 to 3, or 16-bit halves 0 and 1. Results are listed from their low end.

// Half `index` of a, and of b.
DEVICE uint32_t pack_halves(int index, uint32_t a, uint32_t b) {
  return select_bytes(a, b, index ? 0x7632 : 0x5410);
}
// Half `index` of x, twice.
DEVICE uint32_t repeat_half(int index, uint32_t x) {
  return select_bytes(x, 0, index == 0 ? 0x1010 : 0x3232);
}
// Byte `index` of each of word(0) to word(3).
template <class Word>
DEVICE uint32_t pack_byte_of_each(int index, Word word) {
  const uint32_t selector = 0x40 + 0x11 * index;
  return pack_halves(0, select_bytes(word(0), word(1), selector),
                     select_bytes(word(2), word(3), selector));
}
// a0, b0, a2, b2: the low byte of each of the four halves.
DEVICE uint32_t interleave_low_bytes(uint32_t a, uint32_t b) { return select_bytes(a, b, 0x6240); }
// a1, a2, b1, b2: two 24-bit integers, divided by 256 and rounded down.
DEVICE uint32_t pack_without_low_bytes(uint32_t a, uint32_t b) {
  return select_bytes(a, b, 0x6521);
}

// Fixed pseudo-random bits for each channel. `channel_hashes` in the reference gives the same.
DEVICE uint32_t channel_hash(int channel) {
  const uint32_t mixed = (channel + 1) * 0x9E3779B1u;
  return (mixed ^ mixed >> 15) * 0x2C1B3C6Du;
}

DEVICE float bfloat16_to_float(uint16_t bits) { return as_float(uint32_t(bits) << 16); }
DEVICE float floor_power_of_two(float x) { return as_float(as_bits(x) & 0x7f800000); }

// Of floats whose sign bits are 0. They order as their bits do, and NaN is the largest.
DEVICE void atomic_maximum(float* largest, float x) {
  atomic_maximum(reinterpret_cast<uint32_t*>(largest), as_bits(x));
}

// Zero times an infinity or a NaN is NaN, so these need no comparison.
DEVICE float nan_unless_finite(float x, float tested) { return x + 0 * tested; }
DEVICE float nan_if_infinite(float x) { return multiply_add(x, 0, x); }

}  // namespace sageattn
