// What the PV policies of the Hopper mainloop share. A policy holds a consumer's sums, makes P of a
// tile's scores, and multiplies P by V. Its kIsPipelined picks the schedule.
//
// The serial schedule calls start_tile(), and add_product() once that product is done. The
// pipelined one calls the parts of start_tile() itself: exponentiate(), pack_p(), start_values().
#pragma once
#include "common/softmax/softmax.h"
#include "cuda/sm90/wgmma.cuh"

namespace sageattn {

constexpr int kLaneScores = kTileKeys / kRowLanes;  // of one row
constexpr int kPairs = kLaneScores / 2;

// The policy for the size of V's numbers.
template <int kDim, class Recipe, int kConsumers, int kBytes = bytes_of(Recipe::kValueType)>
class HopperPv;

// A stage's V, and the eight rows of ones that sum P. Up to head dim 128 they follow a packed V,
// and share its product. At 256 there is no room for that, and V takes two passes of 128 channels.
// The caller's own V has no such rows either, and a product of their own is the fastest sum for it.
template <int kDim, class Recipe>
struct Values {
  static constexpr int kPasses = kDim > 128 ? 2 : 1;
  static constexpr bool kEndInOnes = kPasses == 1 && !kIsExact<Recipe>;
  static constexpr int kPassElements = 64;  // of a lane's sums, before the last pass
  static constexpr int kRowBytes = Tile<kDim, Recipe>::kValueRowBytes;
  static constexpr int kSlices = Operand<kRowBytes>::kSlices;

  // Over kCount of the product's slices, from kFirst on.
  template <int kFirst = 0, int kCount = kSlices>
  DEVICE void multiply(float* sums, const uint32_t* p, int pass, bool accumulate) const {
    constexpr Number kType = Recipe::kValueType;
    const Operand<kRowBytes> operand(rows + pass * 128 * kRowBytes);
    UNROLL for (int slice = kFirst; slice < kFirst + kCount; ++slice) {
      const uint32_t* a = p + 4 * slice;
      const bool adds = accumulate || slice > kFirst;
      if constexpr (kIsExact<Recipe>) {
        wgmma<kType, kDim, true>(sums, a, Strips{Operand<128>(rows)}.of_keys(slice), adds);
      } else {
        wgmma<kType, kEndInOnes ? kDim + 8 : 128>(sums, a, operand.descriptor(slice), adds);
      }
      if (!kEndInOnes && pass == kPasses - 1) {
        wgmma<kType, 8>(sums + kDim / kPasses / 2, a, Operand<128>(ones).descriptor(0), adds);
      }
    }
  }

  const uint8_t *rows, *ones;
};

}  // namespace sageattn
