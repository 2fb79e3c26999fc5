// What the PV policies of the warp-level loop share. A policy holds the sums of one slab of 16
// queries, and its static functions take all of a warp's slabs, which share each load of V.
//
// For each step the mainloop calls exponentiate(), which makes P of the scores, and add_values(),
// which adds P times V to the sums. It calls finish() after the last step.
#pragma once
#include "common/base/rows.h"
#include "common/softmax/softmax.h"

namespace sageattn {

// An integer n that is added to the bits of 1.5f reads as the float 1.5 + n * 2^-23.
using FloatBitsEncoding = IntegerEncoding<0x3fc00000, 0x7f800000>;

// The C of a first product. Read from memory it stays in its registers; as a constant, ptxas would
// copy it into every D.
struct alignas(16) InitialSums {
  int of[kProductResults];
};

// The policy for V's format.
template <int kDim, class Recipe, class Mma, Number kType = Recipe::kValueType>
class WarpPv;

// Calls visit(first row, byte, b) for each product's rows by 64 bytes of an operand, rows first,
// and meanwhile() once, early, while loads are in flight.
template <class Mma, int kRows, class Reader, class Meanwhile, class Visit>
DEVICE void for_each_b(Reader operand, Meanwhile meanwhile, Visit visit) {
  constexpr int kRowBytes = Reader::kBytesOfRow;
  constexpr int kGroups = kRows / kProductColumns, kWindow = Mma::kWindow;
  UNROLL for (int first = 0; first < kGroups * kRowBytes / 64; first += kWindow) {
    const int row = first % kGroups * kProductColumns, byte = first / kGroups * 64;
    if (first > 0) end_scheduling_window();
    uint32_t b[kWindow][2 * Mma::kBRegisters];
    UNROLL for (int i = 0; i < kWindow; ++i) {
      operand.load(b[i], (row + kProductColumns * i) * kRowBytes, byte);
    }
    if (first == kWindow) meanwhile();
    UNROLL for (int i = 0; i < kWindow; ++i) visit(row + kProductColumns * i, byte, b[i]);
  }
}

}  // namespace sageattn
