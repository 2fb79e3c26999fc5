// What the PV policies of the warp-level loop share. A policy holds the sums of one slab of 16
// queries, and its static functions take several slabs, which share each load.
//
// For each step the mainloop calls exponentiate(), which makes P of some slabs' scores, and then
// add_values(), which adds P times V to the sums of all. It calls finish() after the last step.
#pragma once
#include "common/base/rows.h"
#include "common/softmax/softmax.h"

namespace sageattn {

// An integer n that is added to the bits of 1.5f reads as the float 1.5 + n * 2^-23.
using FloatBitsEncoding = IntegerEncoding<0x3fc00000, 0x7f800000>;

// The C of a first product.
struct alignas(16) InitialSums {
  int of[kProductResults];
};
// Read from shared memory, these stay in their registers. As constants, ptxas would copy them again
// for each instruction.
struct LoopConstants {
  InitialSums initial;
  alignas(16) uint32_t dither_factor;  // see pv_int8.h
};
constexpr uint32_t kDitherFactor = 0x3d543dd0;

// The policy for V's format.
template <int kDim, class Recipe, class Mma, Number kType = Recipe::kValueType>
class WarpPv;

// Calls visit(first row, byte, b) for each B of an operand, and meanwhile() once, early. It goes
// through all bytes of kBandRows rows before it starts on others.
template <class Mma, int kRows, int kBandRows, class Reader, class Meanwhile, class Visit>
DEVICE void for_each_b(Reader operand, Meanwhile meanwhile, Visit visit) {
  constexpr int kRowBytes = Reader::kBytesOfRow, kLoadRows = 2 * kProductColumns;
  constexpr int kLoads = Mma::kLoads;
  constexpr int kGroups = kBandRows / kLoadRows, kBandLoads = kGroups * kRowBytes / 32;
  constexpr int kAllLoads = kRows / kBandRows * kBandLoads;
  const auto row = [](int i) { return i / kBandLoads * kBandRows + i % kGroups * kLoadRows; };
  const auto byte = [](int i) { return i % kBandLoads / kGroups * 32; };
  uint32_t b[kLoads][2 * Mma::kBRegisters];
  UNROLL for (int i = 0; i < kLoads; ++i) operand.load(b[i], row(i) * kRowBytes, byte(i));
  UNROLL for (int i = 0; i < kAllLoads; ++i) {
    uint32_t* pair = b[i % kLoads];
    visit(row(i), byte(i), pair), visit(row(i) + kProductColumns, byte(i), pair + Mma::kBRegisters);
    if (const int next = i + kLoads; next < kAllLoads) {
      operand.template load<true>(pair, row(next) * kRowBytes, byte(next));
    }
    if (i == 1) meanwhile();
  }
}

// For a policy whose products start from zero in each step, and are then added to its sums. A few
// channels' products run together, while collect(channel) takes those of the channels before them.
template <class Mma, int kDim, class Reader, class Meanwhile, class Multiply, class Collect>
DEVICE void multiply_in_bands(Reader values, Meanwhile meanwhile, Multiply multiply,
                              Collect collect) {
  constexpr int kBand = 2 * kProductColumns;
  for_each_b<Mma, kDim, kBand>(values, meanwhile, [&](int channel, int byte, const uint32_t* b) {
    multiply(channel, byte, b);
    if (byte == 32 && channel >= kBand) collect(channel - kBand);
  });
  UNROLL for (int channel = kDim - kBand; channel < kDim; channel += kProductColumns) {
    collect(channel);
  }
}
constexpr float kStepHeadroom = 16;  // log2: how far such a step may exceed the lazy row max

}  // namespace sageattn
