// The warp-level loop's PV policy for float16 or bfloat16 P and V, summed in float32.
#pragma once
#include "common/warp/pv.h"

namespace sageattn {

template <int kDim, class Recipe, class Mma, Number kType>
class WarpPv : public WeightedSums<kDim> {
  static_assert(bytes_of(kType) == 2);

 public:
  using Encoding = EncodingOf<Recipe, FloatBitsEncoding>;
  static constexpr float kLog2Gain = kLog2GainOf<kType>;

  template <int kSlabs, class NegScores>
  static DEVICE void exponentiate(WarpPv (&slabs)[kSlabs], NegScores (&neg_scores)[kSlabs],
                                  const ScoreMap (&maps)[kSlabs], const ValueRowScales*) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      Exponentials<Encoding, kStepColumns>(neg_scores[slab], maps[slab], kLog2Gain, slabs[slab])
          .template pack<kType>(slabs[slab].p_);
      pin(slabs[slab].p_);
    }
  }

  template <int kSlabs, class Reader, class Meanwhile>
  static DEVICE void add_values(WarpPv (&slabs)[kSlabs], Reader values, const InitialSums&,
                                Meanwhile meanwhile) {
    uint32_t a[2 * kSlabs][Mma::kARegisters];
    for_each_b<Mma, kDim>(values, meanwhile, [&](int channel, int byte, const uint32_t* b) {
      if (channel == 0) {
        UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
          const uint32_t* p = slabs[i % kSlabs].p_ + byte / 8 + 4 * (i / kSlabs);
          Mma::template from_results<2>(a[i], p);
          Mma::template add_to_row_totals<kType>(slabs[i % kSlabs].sum + kDim / 2, p);
        }
      }
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        float* sum = slabs[i % kSlabs].sum + channel / 2;
        Mma::template multiply<kType>(sum, a[i], b + i / kSlabs * Mma::kBRegisters, sum);
      }
    });
  }

  DEVICE void finish() {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      float& total = this->sum[this->denominator(row)];
      total = Mma::whole_row_total(total);
    }
  }

 private:
  static constexpr int kStepColumns = kStepKeysOf<kDim, Recipe> / kRowLanes;  // of a lane's row
  static constexpr int kPairs = kLaneRows * kStepColumns / 2;
  uint32_t p_[kPairs];
};

}  // namespace sageattn
