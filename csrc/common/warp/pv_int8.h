// The warp-level loop's PV policy for unsigned 8-bit P and int8 V. Each row of V has its own scale,
// whose logarithm is added to the score before P is rounded against its row's largest entry. The
// denominator takes the scale out again.
#pragma once
#include "common/warp/pv.h"

namespace sageattn {

template <int kDim, class Recipe, class Mma>
class WarpPv<kDim, Recipe, Mma, Number::kInt8> : public WeightedSums<kDim> {
  static_assert(Recipe::kKeyType == Number::kInt8);
  static constexpr int kKeys = kStepKeysOf<kDim, Recipe>;
  using OfRows = float[kLaneRows];

 public:
  using Encoding = FloatBitsEncoding;
  // The largest P is 254.0625, which float16 cuts to 254 whatever the error of its exponent. That
  // leaves room for the dither.
  static constexpr float kLog2Top = 7.98903964f;
  static constexpr float kLog2Gain = RowScaleRun::kOffset + kLog2Top - 23;

  // All rows first, with no branch among them, so that they hide each other's waits.
  template <int kSlabs, class NegScores>
  static DEVICE void exponentiate(WarpPv* slabs, const NegScores (&neg_scores)[kSlabs],
                                  const ScoreMap (&maps)[kSlabs], const RowScaleRun* scales,
                                  const LoopConstants& constants) {
    const RowScaleRun* runs = scales + lane_in_row();
    float row_max[kSlabs], total[kSlabs];
    bool is_in_range = true;
    Chunk dither;
    load_anew(dither, &constants.dither_factor);
    Pacer pacer;
    UNROLL for (int i = 0; i < kSlabs; ++i) {
      float scores[kLaneRows][kColumns], origin[kLaneRows];
      row_max[i] = find_scores(neg_scores[i], maps[i], runs, scores, origin);
      total[i] = slabs[i].make_p(scores, origin, runs, dither.pair[0], pacer);
      pin(slabs[i].p_), pin(total[i]);
      is_in_range &= !(row_max[i] - slabs[i].lazy_max_ > kStepHeadroom);
    }
    if (any_lane(!is_in_range)) {
      UNROLL for (int i = 0; i < kSlabs; ++i) slabs[i].raise_lazy_max(row_max[i]);
    }
    UNROLL for (int i = 0; i < kSlabs; ++i) slabs[i].set_weight(row_max[i], total[i]);
  }

  // Each int32 product starts at the bits of 1.5f, so it reads as a float with no conversion. That
  // adds 1.5 * weight to each sum. The total is subtracted every kBiasPeriod steps, before it grows
  // enough to cost precision.
  template <int kSlabs, class Reader, class Meanwhile>
  static DEVICE void add_values(WarpPv (&slabs)[kSlabs], Reader values,
                                const LoopConstants& constants, Meanwhile meanwhile) {
    const InitialSums initial = constants.initial;
    uint32_t a[kSlabs][kKeys / 32][Mma::kARegisters];
    float weights[kSlabs][kLaneRows];
    UNROLL for (int i = 0; i < kSlabs; ++i) {
      spread(slabs[i].weight_, weights[i]);
      UNROLL for (int run = 0; run < kKeys / 32; ++run) {
        Mma::template from_results<1>(a[i][run], slabs[i].p_ + 4 * run);
      }
    }
    int products[kDim / kProductColumns][kSlabs][kProductResults];
    const auto collect = [&](int channel) {
      UNROLL for (int i = 0; i < kSlabs; ++i) {
        slabs[i].add(channel, products[channel / kProductColumns][i], weights[i]);
      }
    };
    const auto multiply = [&](int channel, int byte, const uint32_t* b) {
      UNROLL for (int i = 0; i < kSlabs; ++i) {
        int* d = products[channel / kProductColumns][i];
        Mma::uint8_by_int8(d, a[i][byte / 32], b, byte ? d : initial.of);
      }
    };
    multiply_in_bands<Mma, kDim>(values, meanwhile, multiply, collect);
    if (++slabs[0].steps_ % kBiasPeriod == 0) {
      UNROLL for (int i = 0; i < kSlabs; ++i) slabs[i].remove_bias();
    }
  }

  DEVICE void finish() {
    remove_bias();
    float totals[kLaneRows];
    spread(total_ + shuffle_xor(total_, kLaneRows * kRowLaneStride), totals);
    spread(lazy_max_, this->lazy_row_max);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      this->sum[this->denominator(row)] = totals[row] * (0x1p-23f / RowScaleRun::kInverseGain);
    }
  }

 private:
  static constexpr int kColumns = kKeys / kRowLanes;  // of a lane's row
  static constexpr int kSums = kDim / kRowLanes * kLaneRows;
  static constexpr int kRunKeys = RowScaleRun::kKeys;
  static constexpr int kBiasPeriod = 8;
  static constexpr int kTerms = 16;  // of the denominator, in one float16 sum
  static_assert(kColumns <= 4 * kTerms && kTerms * 255 * RowScaleRun::kMostInverse < 65504);

  // To save registers, a lane keeps the state of only one of its rows. If it has two, the next lane
  // keeps the other. These go from a number of each row to the lane's own, and back.
  static_assert(kRowLanes == 2 * kLaneRows);
  static DEVICE bool has_last_row() { return lane_in_row() % kLaneRows; }
  static DEVICE float own(const OfRows& x) { return has_last_row() ? x[kLaneRows - 1] : x[0]; }
  static DEVICE float own_sum(const OfRows& x) {
    if (kLaneRows == 1) return x[0];
    return own(x) + shuffle_xor(has_last_row() ? x[0] : x[kLaneRows - 1], 1);
  }
  static DEVICE void spread(float own, OfRows& x) {
    const float other = kLaneRows == 1 ? own : shuffle_xor(own, 1);
    x[0] = has_last_row() ? other : own, x[kLaneRows - 1] = has_last_row() ? own : other;
  }

  // Makes a run of exponentials depend on its row's last one, so that ptxas puts the other
  // arithmetic between them. The dependency adds a result's sign bit, which is always 0.
  struct Pacer {
    uint32_t older = 0, newer = 0;
    DEVICE float delay(float x) const { return as_float(as_bits(x) + (older >> 31)); }
    DEVICE void record(uint32_t result) { older = newer, newer = result; }
  };

  // `scores` include their keys' log2_scale, and a constant of each row. P is 1 at `origin`.
  // Returns the lane's own row max.
  static DEVICE float find_scores(const int (&neg_scores)[kLaneRows * kColumns],
                                  const ScoreMap& map, const RowScaleRun* runs,
                                  float (&scores)[kLaneRows][kColumns], OfRows& origin) {
    float slope[kLaneRows], row_max[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      // The floor keeps hidden keys out.
      slope[row] = maximum(minimum(map.scale[row], kHuge), 0x1p-60f) * -0x1p23f;
    }
    // Scores are negative. As integers, three share an instruction.
    int lowest_bits[kLaneRows] = {};
    Chunk log2_scales;
    UNROLL for (int n = 0; n < kColumns; ++n) {
      const RowScaleRun& run = runs[n / kRunKeys * kRowLanes];
      if (n % 4 == 0) load_anew(log2_scales, run.log2_scale + n % kRunKeys);
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        scores[row][n] = multiply_add(as_float(neg_scores[element(row, n)]), slope[row],
                                      as_float(log2_scales.pair[n % 4]));
        lowest_bits[row] = minimum(lowest_bits[row], int(as_bits(scores[row][n])));
      }
    }
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float highest =
          as_float(across_row(lowest_bits[row], [](int a, int b) { return minimum(a, b); }));
      row_max[row] = multiply_add(slope[row], -1.5f, highest) + map.base[row];
      origin[row] = maximum(highest, kLowestFloat) - kLog2Top;
    }
    return own(row_max);
  }

  // Returns the lane's part of its own row's denominator.
  DEVICE float make_p(const float (&scores)[kLaneRows][kColumns], OfRows& origin,
                      const RowScaleRun* runs, uint32_t dither_factor, Pacer& pacer) {
    uint32_t total_pairs[kLaneRows][2] = {};
    Chunk inverses;
    UNROLL for (int n = 0; n < kColumns; n += 4) {
      if (n % kRunKeys == 0) load_anew(inverses, runs[n / kRunKeys * kRowLanes].inverse);
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        if (Mma::kPacesExponentials && n % kRunKeys == 0) origin[row] = pacer.delay(origin[row]);
        const auto p = [&](int i) { return power_of_two(scores[row][n + i] - origin[row]); };
        uint32_t pairs[2];
        UNROLL for (int i = 0; i < 2; ++i) {
          const uint32_t pair = pack_float16_toward_zero(p(2 * i), p(2 * i + 1));
          uint32_t& total = total_pairs[row][n / (2 * kTerms)];
          total = multiply_add_float16x2(pair, inverses.pair[n % kRunKeys / 2 + i], total);
          pairs[i] = rounded(pair, dither_factor, column_after_first(n) / 16 % 4);
          if (i == 1) pacer.record(pair);
        }
        // In the order that key_in_byte_column() gives.
        p_[kLaneRows * n / 4 + row] = interleave_low_bytes(pairs[0], pairs[1]);
      }
    }
    float totals[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const auto sum_of = [](uint32_t x) {
        return float16_to_float(x) + float16_to_float(x >> 16);
      };
      totals[row] = sum_of(total_pairs[row][0]);
      if constexpr (kColumns > 2 * kTerms) totals[row] += sum_of(total_pairs[row][1]);
    }
    return own_sum(totals);
  }

  // Of an even key and an odd one, in the first to fourth run of 16 among 64 keys. A float16 from
  // 1024 to 2047 is a whole number, so adding 1024, 1280, 1536 or 1792 rounds a weight into its low
  // byte.
  //
  // Equal weights, such as those of padding, would all round the same way, and could lose a quarter
  // of the step's largest. So they are dithered, by about 1, 3, 5 or 7 sixteenths. Adjacent keys,
  // whose values are often alike, go opposite ways. No float16 holds an addend with such a
  // fraction, but the exact product inside an FMA does. None may be under 1023.75, where a
  // float16 has halves.
  static DEVICE uint32_t rounded(uint32_t pair, uint32_t factor, int run) {
    constexpr uint32_t kCofactors[] = {0x65416182, 0x620264d1, 0x648162e2, 0x63826421};
    return multiply_add_float16x2(factor, kCofactors[run], pair);
  }

  DEVICE void raise_lazy_max(float row_max) {
    const bool has_sums = lazy_max_ > kLowestFloat;
    const float raised = maximum(lazy_max_, row_max), factor = power_of_two(lazy_max_ - raised);
    lazy_max_ = raised, total_ *= factor, bias_ *= factor;
    if (!any_lane(has_sums)) return;
    float factors[kLaneRows];
    spread(factor, factors);
    UNROLL for (int i = 0; i < kSums; ++i) this->sum[i] *= factors[row_of_element(i)];
  }

  DEVICE void set_weight(float row_max, float total) {
    weight_ = power_of_two(row_max - lazy_max_);
    total_ = multiply_add(total, weight_, total_), bias_ = multiply_add(1.5f, weight_, bias_);
  }

  DEVICE void add(int channel, const int (&product)[kProductResults], const OfRows& weights) {
    UNROLL for (int i = 0; i < kProductResults; ++i) {
      float& sum = this->sum[channel / 2 + i];
      sum = multiply_add(as_float(product[i]), weights[row_of_element(i)], sum);
      pin(sum);
    }
  }

  DEVICE void remove_bias() {
    float biases[kLaneRows];
    spread(bias_, biases);
    UNROLL for (int i = 0; i < kSums; ++i) this->sum[i] -= biases[row_of_element(i)];
    bias_ = 0;
  }

  uint32_t p_[kLaneRows * kColumns / 4];
  // Of the lane's own row. Until finish(), these stand in for those of WeightedSums.
  float lazy_max_ = kLowestFloat, total_ = 0;
  float weight_, bias_ = 0;  // of this step's product, and what the sums hold too much
  uint32_t steps_ = 0;
};

}  // namespace sageattn
