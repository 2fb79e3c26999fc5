// What each recipe does with 64 keys' costs in the warp-level loop: make P, and multiply it by V.
//
// One accumulator serves a slab of 16 queries. A warp's slabs share each load of an operand.
#pragma once
#include "common/recipe.h"
#include "common/softmax.h"
#include "common/tiles.h"

namespace sageattn {

constexpr int kStepCosts = kStepKeys / kRowLanes;  // of one of a lane's rows
using StepCosts = int[kLaneRows * kStepCosts];
using StepExponentials = Exponentials<kLaneRows * kStepCosts, kCostBias>;

// Loads 64 bytes of 8 rows of B once, and calls product(slab, step, b) for each 32 of them.
template <class Mma, int kRowBytes, class Product>
DEVICE void with_rows(const uint8_t* operand, int first_row, int byte, Product product) {
  if (first_row % 32 == 0) end_scheduling_window();
  uint32_t b[4];
  Mma::load_b(b, operand + first_row * kRowBytes, kRowBytes, byte);
  UNROLL for (int step = 0; step < 2; ++step) {
    UNROLL for (int slab = 0; slab < kWarpSlabs; ++slab) product(slab, step, b + 2 * step);
  }
}

template <int kDim, class Recipe, class Mma>
class WarpAccumulator;

// float16 P and V, summed in float32.
template <int kDim, class Mma>
class WarpAccumulator<kDim, WarpAccurate, Mma> : public WeightedSums<kDim> {
 public:
  DEVICE void exponentiate(const StepCosts& costs, const float (&step)[kLaneRows], const float*) {
    const StepExponentials weight(costs, step, *this);
    UNROLL for (int i = 0; i < kStepCosts; ++i) {
      p_[i] = pack_float16(weight(i % 2, i / 2 * 2), weight(i % 2, i / 2 * 2 + 1));
    }
    pin(p_);
  }

  static DEVICE void add_values(WarpAccumulator (&slabs)[kWarpSlabs], const uint8_t* values) {
    UNROLL for (int byte = 0; byte < 2 * kStepKeys; byte += 64) {
      const auto add = [&](int channel, int slab, int step, const uint32_t* b) {
        Mma::float16(slabs[slab].sum + channel / 2, slabs[slab].p_ + byte / 8 + 4 * step, b);
      };
      UNROLL for (int channel = 0; channel < kDim; channel += 8) {
        with_rows<Mma, 2 * kStepKeys>(values, channel, byte,
                                      [&](auto... where) { add(channel, where...); });
      }
      const uint32_t ones[2] = {0x3c003c00, 0x3c003c00};
      UNROLL for (int i = 0; i < 2 * kWarpSlabs; ++i)
          add(kDim, i % kWarpSlabs, i / kWarpSlabs, ones);
    }
  }

  DEVICE void finish() {}

 private:
  uint32_t p_[kStepCosts];
};

// Unsigned 8-bit P and int8 V. Each key's V has its own scale, which P takes on before it is
// rounded against its row's largest entry. So the denominator must sum the P from before that.
template <int kDim, class Mma>
class WarpAccumulator<kDim, WarpFast, Mma> : public WeightedSums<kDim> {
 public:
  DEVICE void exponentiate(const StepCosts& costs, const float (&step)[kLaneRows],
                           const float* key_scales) {
    const StepExponentials weight(costs, step, *this);
    const float* scales = key_scales + first_column();
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      float scaled[kStepCosts];
      int largest = as_bits(kTiny);  // as integers, three inputs share an instruction on some GPUs
      UNROLL for (int n = 0; n < kStepCosts; ++n) {
        const float unscaled = weight(row, n);
        this->sum[this->denominator(row)] += unscaled;
        scaled[n] = unscaled * scales[column_after_first(n)];
        largest = maximum(largest, int(as_bits(scaled[n])));
      }
      pin(this->sum[this->denominator(row)]);
      unit_[row] = row_maximum(as_float(largest)) * (1.0f / 255);
      const float multiplier = reciprocal(unit_[row]);
      UNROLL for (int i = 0; i < kStepCosts / 4; ++i) {
        const float* x = scaled + 4 * i;
        p_[2 * i + row] = pack_bytes({x[0], x[2], x[1], x[3]}, multiplier);  // Tile's key order
      }
    }
    pin(p_);
  }

  // A product that starts from the bits of kRoundingBias reads as a float with no conversion.
  static DEVICE void add_values(WarpAccumulator (&slabs)[kWarpSlabs], const uint8_t* values) {
    UNROLL for (int channel = 0; channel < kDim; channel += 8) {
      int products[kWarpSlabs][4];
      UNROLL for (int i = 0; i < 4 * kWarpSlabs; ++i) products[i / 4][i % 4] =
          as_bits(kRoundingBias);
      with_rows<Mma, kStepKeys>(values, channel, 0, [&](int slab, int step, const uint32_t* b) {
        Mma::uint8_by_int8(products[slab], slabs[slab].p_ + 4 * step, b);
      });
      UNROLL for (int slab = 0; slab < kWarpSlabs; ++slab) slabs[slab].add(channel, products[slab]);
    }
  }

  DEVICE void finish() {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      this->sum[this->denominator(row)] = row_sum(this->sum[this->denominator(row)]);
    }
  }

 private:
  DEVICE void add(int channel, const int (&product)[4]) {
    UNROLL for (int i = 0; i < 4; ++i) {
      float& sum = this->sum[channel / 2 + i];
      sum = multiply_add(as_float(product[i]) - kRoundingBias, unit_[row_of_element(i)], sum);
      pin(sum);
    }
  }

  uint32_t p_[kStepCosts / 2];
  float unit_[kLaneRows];
};

}  // namespace sageattn
