// What each recipe does with a tile of costs on Hopper: turn it into P, and multiply P by V.
//
// For each tile the mainloop calls start_tile(), and collect() once its product is done. A
// pipelined one takes the first apart: exponentiate(); encode(), once the product that reads the
// last P is done; and start_values().
#pragma once
#include "abi/recipe.h"
#include "common/softmax/softmax.h"
#include "cuda/sm90/wgmma.cuh"

namespace sageattn {

constexpr int kLaneCosts = kTileKeys / kRowLanes;  // of one row
constexpr int kPairs = kLaneCosts / 2;

// A stage's V, and the eight rows of ones that sum P. Up to head dim 128 they follow V and share
// its product. At 256 there is no room for that, and V takes two passes of 128 channels.
template <int kDim, class Recipe>
struct Values {
  static constexpr int kPasses = kDim > 128 ? 2 : 1;
  static constexpr int kPassElements = 64;  // of a lane's sums, before the last pass
  static constexpr int kRowBytes = Tile<kDim, Recipe>::kValueRowBytes;
  static constexpr int kSteps = Operand<kRowBytes>::kSteps;

  // Over kCount of the product's steps, from kFirst on.
  template <int kFirst = 0, int kCount = kSteps>
  DEVICE void multiply(float* sums, const uint32_t* p, int pass, bool accumulate) const {
    constexpr Number kType = Recipe::kValueType;
    const Operand<kRowBytes> operand(rows + pass * 128 * kRowBytes);
    UNROLL for (int step = kFirst; step < kFirst + kCount; ++step) {
      const uint32_t* a = p + 4 * step;
      const bool adds = accumulate || step > 0;
      wgmma<kType, kPasses == 1 ? kDim + 8 : 128>(sums, a, operand.descriptor(step), adds);
      if (pass == 1) wgmma<kType, 8>(sums + 64, a, Operand<128>(ones).descriptor(0), adds);
    }
  }

  const uint8_t *rows, *ones;
};

}  // namespace sageattn
