// The warp-level loop's PV policy for unsigned 8-bit P and int8 V. Each row of V has its own scale,
// whose logarithm is added to the score before P is rounded against its row's largest entry. The
// denominator takes the scale out again.
#pragma once
#include "common/warp/pv.h"

namespace sageattn {

template <int kDim, class Recipe, class Mma>
class WarpPv<kDim, Recipe, Mma, Number::kInt8> : public WeightedSums<kDim> {
  static_assert(Recipe::kKeyType == Number::kInt8);

 public:
  using Encoding = FloatBitsEncoding;
  // The largest P is 254, which leaves room for the dither and for the error of its exponent.
  static constexpr float kLog2Top = 7.98868469f;
  static constexpr float kLog2Gain = ValueRowScales::kOffset + kLog2Top - 23;

  // All rows first, with no branch among them, so that they hide each other's waits.
  template <int kSlabs, class NegScores>
  static DEVICE void exponentiate(WarpPv (&slabs)[kSlabs], const NegScores (&neg_scores)[kSlabs],
                                  const ScoreMap (&maps)[kSlabs], const ValueRowScales* scales) {
    float row_max[kSlabs][kLaneRows], total[kSlabs][kLaneRows];
    bool is_in_range = true;
    Pacer pacer;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        slabs[slab].encode(neg_scores[slab], maps[slab], *scales, row, row_max[slab][row],
                           total[slab][row], pacer);
      }
      pin(slabs[slab].p_), pin(total[slab]);
      is_in_range &= slabs[slab].is_in_range(row_max[slab], 16);
    }
    if (any_lane(!is_in_range)) {
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) slabs[slab].raise_row_max(row_max[slab]);
    }
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) slabs[slab].set_weights(row_max[slab],
                                                                             total[slab]);
  }

  // Each int32 product starts at the bits of 1.5f, so it reads as a float with no conversion. That
  // adds 1.5 * weight to each sum. The total is subtracted every kBiasPeriod steps, before it grows
  // enough to cost precision.
  template <int kSlabs, class Reader, class Meanwhile>
  static DEVICE void add_values(WarpPv (&slabs)[kSlabs], Reader values, InitialSums initial,
                                Meanwhile meanwhile) {
    constexpr int kLag = kProductColumns * Mma::kWindow;  // channels, from a product to its sum
    uint32_t a[2 * kSlabs][Mma::kARegisters];
    UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
      Mma::template from_results<1>(a[i], slabs[i % kSlabs].p_ + 4 * (i / kSlabs));
    }
    int products[kDim / kProductColumns][kSlabs][kProductResults];
    const auto collect = [&](int channel) {
      UNROLL for (int i = 0; i < kSlabs; ++i) {
        slabs[i].add(channel, products[channel / kProductColumns][i]);
      }
    };
    for_each_b<Mma, kDim>(values, meanwhile, [&](int channel, int, const uint32_t* b) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        const int slice = i / kSlabs;
        int* d = products[channel / kProductColumns][i % kSlabs];
        Mma::uint8_by_int8(d, a[i], b + slice * Mma::kBRegisters, slice ? d : initial.of);
      }
      if (channel >= kLag) collect(channel - kLag);
    });
    UNROLL for (int channel = kDim - kLag; channel < kDim; channel += kProductColumns) {
      collect(channel);
    }
    if (++slabs[0].steps_ % kBiasPeriod == 0) {
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) slabs[slab].remove_bias();
    }
  }

  DEVICE void finish() {
    remove_bias();
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      denominator_of(row) = 0x1p-23f * row_sum(denominator_of(row));
    }
  }

 private:
  static constexpr int kStepColumns = kStepKeys / kRowLanes;  // of a lane's row
  static constexpr int kBiasPeriod = 8;

  // Makes each group of four exponentials depend on the group two before it, so that ptxas puts the
  // other arithmetic between them. The dependency adds a result's sign bit, which is always 0.
  struct Pacer {
    uint32_t older = 0, newer = 0;
    DEVICE float delay(float x) const { return as_float(as_bits(x) + (older >> 31)); }
    DEVICE void record(uint32_t result) { older = newer, newer = result; }
  };

  DEVICE float& denominator_of(int row) { return this->sum[this->denominator(row)]; }
  DEVICE float& pending_bias(int row) { return this->sum[this->denominator(row) + 1]; }

  // Makes a row of P, relative to `row_max`. `total` is the lane's part of its denominator.
  DEVICE void encode(const int (&neg_scores)[kLaneRows * kStepColumns], const ScoreMap& map,
                     const ValueRowScales& scales, int row, float& row_max, float& total,
                     Pacer& pacer) {
    const float scale = map.scale[row] > kHuge ? kHuge : map.scale[row];
    const float slope = maximum(scale, 0x1p-60f) * 0x1p23f;  // the floor keeps hidden keys out
    float scores[kStepColumns];
    int lowest_bits = 0;  // scores are negative; as integers, three may share an instruction
    UNROLL for (int n = 0; n < kStepColumns; ++n) {
      scores[n] = multiply_add(as_float(neg_scores[element(row, n)]), -slope,
                               of_lane(scales.log2_scale, n));
      lowest_bits = minimum(lowest_bits, int(as_bits(scores[n])));
    }
    const float highest =
        as_float(across_row(lowest_bits, [](int a, int b) { return minimum(a, b); }));
    row_max = highest == minus_infinity() ? highest
                                          : multiply_add(scale, 0x1.8p23f, highest) + map.base[row];

    float origin = maximum(highest, kLowestFloat) - kLog2Top;
    total = 0;
    UNROLL for (int i = 0; i < kStepColumns / 4; ++i) {
      if (Mma::kPacesExponentials) origin = pacer.delay(origin);
      float p[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        p[j] = power_of_two(scores[4 * i + j] - origin);
        total = multiply_add(p[j], of_lane(scales.inverse, 4 * i + j), total);
      }
      const uint32_t low = pack_float16_in_range(p[0], p[1]),
                     high = pack_float16_in_range(p[2], p[3]);
      const int run = column_after_first(4 * i) / 16;
      // In the order that key_in_byte_column() gives.
      p_[kLaneRows * i + row] = interleave_low_bytes(rounded(low, run), rounded(high, run));
      pacer.record(high);
    }
  }

  DEVICE void set_weights(const float (&row_max)[kLaneRows], const float (&total)[kLaneRows]) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      weight_[row] = power_of_two(row_max[row] - this->lazy_row_max[row]);
      denominator_of(row) = multiply_add(total[row], weight_[row], denominator_of(row));
      pending_bias(row) = multiply_add(1.5f, weight_[row], pending_bias(row));
    }
  }

  static DEVICE float of_lane(const float (&per_key)[kStepKeys], int n) {
    return constants_at<4>(per_key, (n / 4 * kRowLanes + lane_in_row()) * 4).of[n % 4];
  }

  // Of an even key and an odd one, in a step's first to fourth run of 16. A float16 from 1024 to
  // 2047 is a whole number, so adding 1024, 1280, 1536 or 1792 rounds a weight into its low byte.
  //
  // Equal weights, such as those of padding, would all round the same way, and could lose an eighth
  // of the step's largest. So they are dithered, by about 1, 3, 5 or 7 sixteenths up or down. No
  // float16 holds an addend with such a fraction, but the exact product inside an FMA does.
  static DEVICE uint32_t rounded(uint32_t pair, int run) {
    constexpr uint32_t kFactor = 0x3d543c07;
    constexpr uint32_t kCofactors[] = {0x620263f2, 0x638264f7, 0x648165f6, 0x654166f4};
    return multiply_add_float16x2(kFactor, kCofactors[run], pair);
  }

  DEVICE void add(int channel, const int (&product)[kProductResults]) {
    UNROLL for (int i = 0; i < kProductResults; ++i) {
      float& sum = this->sum[channel / 2 + i];
      sum = multiply_add(as_float(product[i]), weight_[row_of_element(i)], sum);
      pin(sum);
    }
  }

  DEVICE void remove_bias() {
    UNROLL for (int i = 0; i < this->denominator(0); ++i) {
      this->sum[i] -= pending_bias(row_of_element(i));
    }
    UNROLL for (int row = 0; row < kLaneRows; ++row) pending_bias(row) = 0;
  }

  uint32_t p_[kLaneRows * kStepColumns / 4];
  float weight_[kLaneRows];
  uint32_t steps_ = 0;
};

}  // namespace sageattn
