// The warp-level loop's PV policy for float16 P and V that are also summed in float16, which a
// GeForce does at twice the rate. P is relative to its own step's row max, and each step's product
// starts from zero and is added to the sums in float32.
#pragma once
#include "common/warp/pv.h"

namespace sageattn {

template <int kDim, class Mma>
class WarpPv<kDim, Float16Sums, Mma, Number::kFloat16> : public WeightedSums<kDim> {
  static constexpr int kKeys = kStepKeysOf<kDim, Float16Sums>;

 public:
  using Encoding = FloatBitsEncoding;
  static constexpr float kLog2Gain = 5;
  static_assert(kKeys * (1 << int(kLog2Gain)) * 2 * Float16Sums::kValueLimit <= 0x1p15f,
                "no sum of a step can overflow");

  template <int kSlabs, class NegScores>
  static DEVICE void exponentiate(WarpPv* slabs, NegScores (&neg_scores)[kSlabs],
                                  const ScoreMap (&maps)[kSlabs], const RowScaleRun*,
                                  const LoopConstants&) {
    UNROLL for (int i = 0; i < kSlabs; ++i) {
      StepMax step;
      Exponentials<Encoding, kColumns>(neg_scores[i], maps[i], kLog2Gain, step)
          .template pack<Number::kFloat16>(slabs[i].p_);
      pin(slabs[i].p_);
      slabs[i].keep_in_range(step.lazy_row_max, kStepHeadroom);
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        slabs[i].weights_[row] = power_of_two(step.lazy_row_max[row] - slabs[i].lazy_row_max[row]);
      }
    }
  }

  template <int kSlabs, class Reader, class Meanwhile>
  static DEVICE void add_values(WarpPv (&slabs)[kSlabs], Reader values, const LoopConstants&,
                                Meanwhile meanwhile) {
    uint32_t products[kDim / kProductColumns + 1][kSlabs][kLaneRows] = {};
    const auto multiply = [&](int channel, int byte, const uint32_t* b) {
      UNROLL for (int i = 0; i < kSlabs; ++i) {
        Mma::add_in_float16(products[channel / kProductColumns][i], slabs[i].p_ + byte / 8, b);
      }
    };
    const auto collect = [&](int channel) {
      UNROLL for (int i = 0; i < kSlabs; ++i) {
        slabs[i].add(channel, products[channel / kProductColumns][i]);
      }
    };
    const uint32_t ones[] = {ones_of(Number::kFloat16), ones_of(Number::kFloat16)};
    UNROLL for (int byte = 0; byte < 2 * kKeys; byte += 32) multiply(kDim, byte, ones);
    multiply_in_bands<Mma, kDim>(values, meanwhile, multiply, collect);
    collect(kDim);
  }

  DEVICE void finish() {}

 private:
  static constexpr int kColumns = kKeys / kRowLanes;  // of a lane's row

  // To Exponentials, it looks like sums that have seen only this step.
  struct StepMax {
    float lazy_row_max[kLaneRows];

    DEVICE void keep_in_range(const float (&lane_max)[kLaneRows], float) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        lazy_row_max[row] = maximum(row_maximum(lane_max[row]), kLowestFloat);
      }
    }
  };

  DEVICE void add(int channel, const uint32_t (&pairs)[kLaneRows]) {
    UNROLL for (int i = 0; i < kProductResults; ++i) {
      if (channel == kDim && i % 2) continue;  // a copy of the denominator
      float& sum = this->sum[channel / 2 + i];
      const int row = row_of_element(i);
      sum = multiply_add(float16_to_float(pairs[row] >> i % 2 * 16), weights_[row], sum);
      pin(sum);
    }
  }

  uint32_t p_[kLaneRows * kColumns / 2];
  float weights_[kLaneRows];  // of this step's product
};

}  // namespace sageattn
