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
  static DEVICE void exponentiate(WarpPv* slabs, NegScores (&neg_scores)[kSlabs],
                                  const ScoreMap (&maps)[kSlabs], const RowScaleRun*,
                                  const LoopConstants&) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      Exponentials<Encoding, kStepColumns>(neg_scores[slab], maps[slab], kLog2Gain, slabs[slab])
          .template pack<kType>(slabs[slab].p_);
      pin(slabs[slab].p_);
    }
  }

  template <int kSlabs, class Reader, class Meanwhile>
  static DEVICE void add_values(WarpPv (&slabs)[kSlabs], Reader values, const LoopConstants&,
                                Meanwhile meanwhile) {
    uint32_t a[kSlabs][Mma::kARegisters];
    for_each_b<Mma, kDim, kDim>(values, meanwhile, [&](int channel, int byte, const uint32_t* b) {
      UNROLL for (int i = 0; i < kSlabs; ++i) {
        if (channel == 0) {
          const uint32_t* p = slabs[i].p_ + byte / 8;
          Mma::template from_results<2>(a[i], p);
          Mma::template add_to_row_totals<kType>(slabs[i].sum + kDim / 2, p);
        }
        float* sum = slabs[i].sum + channel / 2;
        Mma::template multiply<kType>(sum, a[i], b, sum);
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
