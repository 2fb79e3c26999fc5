// What each recipe does with 64 keys' costs in the warp-level loop: make P, and multiply it by V.
//
// One accumulator serves a slab of 16 queries. A warp's slabs share each load of an operand.
#pragma once
#include "common/base/rows.h"
#include "common/softmax/softmax.h"

namespace sageattn {

constexpr int kStepColumns = kStepKeys / kRowLanes;  // of one of a lane's rows

// A cost that starts from the bits of 1.5 reads as the float 1.5 + cost * 2^-23.
using FloatingIntegers = IntegerCosts<0x3fc00000, 0x7f800000>;

// The C of a first product. Read from memory it stays in its registers; as a constant, ptxas would
// copy it into every D.
struct alignas(16) Zeros {
  int of[kProductResults];
};

// Calls visit(first row, byte, b) for each product's rows by 64 bytes of an operand, rows first,
// and meanwhile() once, early, while loads are in flight.
template <class Mma, int kRows, template <int, bool> class Reader, int kRowBytes, class Meanwhile,
          class Visit>
DEVICE void for_each_b(Reader<kRowBytes, false> operand, Meanwhile meanwhile, Visit visit) {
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
