// A true exponential, and one float16 product that runs on across all tiles.
#pragma once
#include "cuda/sm90/pv.cuh"

namespace sageattn {

template <int kDim, class Recipe, int kConsumers>
class Accumulator : public WeightedSums<kDim> {
 public:
  using Format = CostsOf<Recipe, IntegerCosts<0, 0x3e000000>>;  // hidden: a huge float at any depth
  static constexpr bool kIsPipelined = false;  // a tile writes P and may rescale the sums
  static constexpr float kLog2Gain = kFloat16Gain;

  // The first half's product runs while the second half is exponentiated.
  DEVICE void start_tile(const typename Format::Type (&costs)[kLaneRows * kLaneCosts],
                         const ScoreMap& map, Values<kDim, Recipe> values) {
    Weights weight(costs, map, kLog2Gain, *this);
    pin(this->sum);
    start_half<0>(weight, values);
    start_half<1>(weight, values);
  }

  DEVICE void collect() { pin(this->sum); }
  DEVICE void clear_tile() {}
  DEVICE bool needs_room() const { return false; }
  DEVICE void make_room() {}

 private:
  using Weights = Exponentials<Format, kLaneCosts>;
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
    constexpr int kSteps = Values<kDim, Recipe>::kSteps / 2;
    UNROLL for (int n = kHalf * kPairs; n < (kHalf + 1) * kPairs; ++n) {
      const int place = place_of(n), row = place % 2, column = place - row;
      if constexpr (kIsPaced) {
        if (n % 2 == 0 && n >= kLag)
          weight.order_after(row, p_[place_of(n - kLag)], p_[place_of(n - kLag + 1)]);
      }
      p_[place] = pack_float16_in_range(weight(row, column), weight(row, column + 1));
    }
    UNROLL for (int i = 0; i < kPairs; ++i) pin(p_[kHalf * kPairs + i]);
    begin_products();
    UNROLL for (int pass = 0; pass < values.kPasses; ++pass) {
      values.template multiply<kHalf * kSteps, kSteps>(this->sum + pass * values.kPassElements, p_,
                                                       pass, true);
    }
    commit_product();
  }

  uint32_t p_[kLaneRows * kPairs];
};

}  // namespace sageattn
