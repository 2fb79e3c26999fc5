// Hopper's PV policy for 16-bit P and V. The tensor cores add each tile straight into the sums.
#pragma once
#include "cuda/sm90/pv.cuh"

namespace sageattn {

template <int kDim, class Recipe, int kConsumers>
class HopperPv<kDim, Recipe, kConsumers, 2> : public WeightedSums<kDim> {
 public:
  // A hidden score reads as a huge float at any depth.
  using Encoding = EncodingOf<Recipe, IntegerEncoding<0, 0x3e000000>>;
  static constexpr bool kIsPipelined = false;  // a tile writes P and may rescale the sums
  // Whether the registers hold the next scores beside P, so that their product need not wait.
  static constexpr bool kQueuesScores = kConsumers == 2 && kDim <= 128;
  static constexpr float kLog2Gain = kLog2GainOf<Recipe::kValueType>;

  // The first half's product runs while the second half is exponentiated.
  DEVICE void start_tile(typename Encoding::Type (&neg_scores)[kLaneRows * kLaneScores],
                         const ScoreMap& map, Values<kDim, Recipe> values) {
    Weights weight(neg_scores, map, kLog2Gain, *this);
    pin(this->sum);
    start_half<0>(weight, values);
    start_half<1>(weight, values);
  }

  DEVICE void add_product() { pin(this->sum); }

 private:
  using Weights = Exponentials<Encoding, kLaneScores>;
  // Left alone, ptxas runs the arithmetic first and the slow exponentials back to back. Making each
  // pair wait for an earlier one mixes them, which gains 2% at head dim 128 and loses at 64.
  static constexpr bool kIsPaced = kDim == 128 && Weights::kIsNegative;
  static constexpr int kLag = 8;                          // pairs
  static constexpr int kRun = kIsPaced ? 2 : kPairs / 2;  // pairs of one row at a time

  // Where in P the n-th pair to be computed belongs.
  static constexpr int place_of(int n) {
    return n / (2 * kRun) * 2 * kRun + n % kRun * 2 + n / kRun % 2;
  }

  template <int kHalf>
  DEVICE void start_half(Weights& weight, Values<kDim, Recipe> values) {
    constexpr int kSlices = Values<kDim, Recipe>::kSlices / 2;
    UNROLL for (int n = kHalf * kPairs; n < (kHalf + 1) * kPairs; ++n) {
      const int place = place_of(n), row = place % 2, column = place - row;
      if constexpr (kIsPaced) {
        if (n % 2 == 0 && n >= kLag)
          weight.order_after(row, p_[place_of(n - kLag)], p_[place_of(n - kLag + 1)]);
      }
      p_[place] = pack_pair<Recipe::kValueType>(weight(row, column), weight(row, column + 1));
    }
    UNROLL for (int i = 0; i < kPairs; ++i) pin(p_[kHalf * kPairs + i]);
    begin_products();
    UNROLL for (int pass = 0; pass < values.kPasses; ++pass) {
      values.template multiply<kHalf * kSlices, kSlices>(this->sum + pass * values.kPassElements,
                                                         p_, pass, true);
    }
    commit_product();
  }

  uint32_t p_[kLaneRows * kPairs];
};

}  // namespace sageattn
