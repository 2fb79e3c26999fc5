// Hopper's PV policy for E4M3 P and V. The FP8 tensor core truncates its running sum, and E4M3
// spans only 15 powers of two. So P is relative to its own tile's row max, and each tile's product
// starts from zero and is added to the sums in float32.
#pragma once
#include <cuda_fp16.h>

#include "cuda/sm90/pv.cuh"

namespace sageattn {

template <int kDim, class Recipe, int kConsumers>
class HopperPv<kDim, Recipe, kConsumers, 1> : public WeightedSums<kDim> {
  static_assert(Recipe::kKeyType == Number::kInt8 && Recipe::kNormLimit <= Fast::kNormLimit);
  using TileValues = Values<kDim, Recipe>;
  static constexpr int kHidden = 0x780000;  // its depth reads as a float16 of 2^14 or more

 public:
  using Encoding = IntegerEncoding<0, kHidden>;
  // At 256 the sums leave no room for two products at once.
  static constexpr bool kIsPipelined = kConsumers == 2 && kDim <= 128;
  static constexpr bool kQueuesScores = false;
  static constexpr float kLog2Gain = 8.80735492f;  // log2(448)

  // The pipelined schedule calls add_product() once before it has started any product.
  DEVICE HopperPv() { clear_product(); }
  DEVICE void clear_product() {
    if (kIsPipelined) fill(product_, 0), forget_product();
  }
  // Its weight becomes 0.
  DEVICE void forget_product() { fill(product_max_, minus_infinity()); }

  DEVICE void start_tile(const int (&neg_scores)[kLaneRows * kLaneScores], const ScoreMap& map,
                         TileValues values) {
    exponentiate(neg_scores, map);
    pack_p();
    start_values(values);
  }

  // These three take the tile's keys from kFirst to kEnd.
  //
  // Two scores share each instruction, and none needs an exp:
  // - Scores lie within +-2^18, so without their low byte they pair up as 11-bit integers.
  // - A depth below the row max is then under 2048. Read as a float16 it is that many times 2^-24,
  //   where arithmetic rounds to whole multiples, and saturation stops it at 0.
  // - An E4M3 byte is nearly 8 * log2(value) + constant. Depth 0 gets byte 126, which is 448, and
  //   whose distance from that line equals the mean distance of all bytes.
  template <int kFirst = 0, int kEnd = kTileKeys>
  DEVICE void exponentiate(const int (&neg_scores)[kLaneRows * kLaneScores], const ScoreMap& map) {
    const auto& scale = map.scale;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      UNROLL for (int i = pair_of(kFirst); i < pair_of(kEnd); ++i) {
        const int first = element(row, 2 * i);
        pairs_[row][i] = pack_without_low_bytes(neg_scores[first], neg_scores[first + 1]);
      }
    }
    const uint32_t lowest = lowest_of_rows<pair_of(kFirst), pair_of(kEnd)>();
    // A slope of zero would let hidden keys through: 0x8001 is the negative float16 nearest to it.
    const __half2 slopes = __hmin2(as_half2(pack_float16(-8 * 256 * scale[0], -8 * 256 * scale[1])),
                                   as_half2(0x80018001));

    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const uint32_t minus_lowest = repeat_half(row, __vneg2(lowest));
      const __half2 slope = row == 0 ? __low2half2(slopes) : __high2half2(slopes);
      UNROLL for (int i = pair_of(kFirst); i < pair_of(kEnd); ++i) {
        // The maximum changes nothing, but moves the addition off the pipe that multiplies. Above
        // head dim 64, add_pass() keeps that pipe busy, so the two pipes share the additions.
        const uint32_t depths = kDim == 64 || i % 2
                                    ? __vadd2(pairs_[row][i], minus_lowest)
                                    : __viaddmax_s16x2(pairs_[row][i], minus_lowest, 0);
        pairs_[row][i] = bytes_at(depths, slope);
      }
      UNROLL for (int i = pair_of(kFirst); i < pair_of(kEnd); ++i) pin(pairs_[row][i]);
      const int score = (int(minus_lowest) >> 16) * 256 - 128;  // the middle of the lost byte
      row_max_[row] = score == -kHidden - 128 ? minus_infinity()
                                              : multiply_add(score, scale[row], map.base[row]);
    }
    pin(row_max_);
  }

  // In place of that, for a row of biased float scores. A depth becomes a float16 that counts steps
  // of 1/128 in natural units. The factor is a power of two, so a huge row max cancels exactly.
  DEVICE void exponentiate_floats(const int (&scores)[kLaneRows * kLaneScores], int row,
                                  float row_max, float base) {
    constexpr float kSteps = 128, kFactor = kSteps * 0x1p-24f;
    const __half2 slope = __float2half2_rn(-8 * kLog2E / kSteps);
    const auto depth = [&](int n) {
      return multiply_add(as_float(scores[element(row, n)]), -kFactor, row_max * kFactor);
    };
    UNROLL for (int i = 0; i < kPairs; ++i) {
      pairs_[row][i] = bytes_at(pack_float16_in_range(depth(2 * i), depth(2 * i + 1)), slope);
    }
    row_max_[row] = base;
  }

  template <int kFirst = 0, int kEnd = kTileKeys>
  DEVICE void pack_p() {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      UNROLL for (int i = pair_of(kFirst) / 2; i < pair_of(kEnd) / 2; ++i) {
        p_[2 * i + row] = interleave_low_bytes(pairs_[row][2 * i], pairs_[row][2 * i + 1]);
      }
    }
  }

  template <int kFirst = 0, int kEnd = kTileKeys>
  DEVICE void start_values(TileValues values) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) product_max_[row] = row_max_[row];
    UNROLL for (int i = pair_of(kFirst); i < pair_of(kEnd); ++i) pin(p_[i]);
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      begin_products();
      values.template multiply<kFirst / kSliceBytes, (kEnd - kFirst) / kSliceBytes>(product_, p_,
                                                                                    pass, false);
      commit_product();
      if (kAddsAtOnce) await_products<0>(), add_pass(pass), end_scheduling_window();
    }
  }

  DEVICE void add_product() {
    if (!kAddsAtOnce) add_pass(0);
  }

  // The pipelined schedule calls these itself, between start_values() and add_product().
  DEVICE bool needs_rescale() const { return !this->is_in_range(product_max_, kTileHeadroom); }
  DEVICE void rescale_if_needed() { this->keep_in_range(product_max_, kTileHeadroom); }

 private:
  static constexpr float kTileHeadroom = 40;  // log2: how far a tile may exceed lazy_row_max
  static constexpr int kPasses = TileValues::kPasses, kPassElements = TileValues::kPassElements;
  // Where the registers cannot hold a product beside the next scores.
  static constexpr bool kAddsAtOnce = kDim > 64 && !kIsPipelined;
  static constexpr int kProductElements =
      WeightedSums<kDim>::kElements - (kPasses - 1) * kPassElements;

  // Among those of a lane's row.
  static constexpr int pair_of(int key) { return key / kRowLanes / 2; }

  DEVICE void add_pass(int pass) {
    const int first = pass * kPassElements;
    const int count = pass + 1 < kPasses ? kPassElements : kProductElements;
    UNROLL for (int i = 0; i < count; ++i) pin(product_[i]);
    if (pass == 0 && !kIsPipelined) rescale_if_needed();
    const float weight[kLaneRows] = {power_of_two(product_max_[0] - this->lazy_row_max[0]),
                                     power_of_two(product_max_[1] - this->lazy_row_max[1])};
    UNROLL for (int i = 0; i < count; ++i) {
      if (first + i > this->denominator(0) && i % 2) continue;  // copies of the denominators
      float& sum = this->sum[first + i];
      sum = multiply_add(product_[i], weight[row_of_element(i)], sum);
      pin(sum);  // now, while the tensor cores work on the next scores
    }
  }

  static DEVICE __half2 as_half2(uint32_t bits) { return reinterpret_cast<__half2&>(bits); }
  static DEVICE uint32_t bits_of(__half2 pair) { return reinterpret_cast<uint32_t&>(pair); }
  static DEVICE uint32_t bytes_at(uint32_t depths, __half2 slope) {
    return bits_of(__hfma2_sat(as_half2(depths), slope, as_half2(126 * 0x10001)));
  }

  // Row 0's in the low half and row 1's in the high half, so that both share the shuffles.
  template <int kFirst, int kEnd>
  DEVICE uint32_t lowest_of_rows() const {
    const auto lower = [](uint32_t a, uint32_t b) { return __vmins2(a, b); };
    uint32_t first = pairs_[0][kFirst], second = pairs_[1][kFirst];
    UNROLL for (int i = kFirst + 1; i < kEnd; ++i) {
      first = lower(first, pairs_[0][i]);
      second = lower(second, pairs_[1][i]);
    }
    return across_row(lower(pack_halves(0, first, second), pack_halves(1, first, second)), lower);
  }

  uint32_t pairs_[kLaneRows][kPairs];
  uint32_t p_[kLaneRows * kPairs / 2];
  float product_[kProductElements];
  float row_max_[kLaneRows], product_max_[kLaneRows];  // the row max of pairs_ and of product_
};

}  // namespace sageattn
