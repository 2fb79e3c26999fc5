// Unsigned 8-bit P and int8 V. Each key's V has its own scale, whose logarithm joins the score
// before P is rounded against its row's largest entry. The denominator takes the scale out again.
#pragma once
#include "common/warp/pv_float16.h"

namespace sageattn {

template <int kDim, class Mma>
class WarpAccumulator<kDim, WarpFast, Mma> : public WeightedSums<kDim> {
 public:
  using Format = FloatingIntegers;
  static constexpr float kLog2Gain = KeyScales::kOffset + 7.99435344f - 23;  // log2(255 * 2^-23)

  // All rows first, with no branch among them, so that they hide each other's waits.
  template <int kSlabs, class Costs>
  static DEVICE void exponentiate(WarpAccumulator (&slabs)[kSlabs], const Costs (&costs)[kSlabs],
                                  const ScoreMap (&maps)[kSlabs], const KeyScales& scales) {
    float top[kSlabs][kLaneRows], total[kSlabs][kLaneRows];
    bool is_in_range = true;
    Pacer pacer;
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        slabs[slab].encode(costs[slab], maps[slab], scales, row, top[slab][row], total[slab][row],
                           pacer);
      }
      pin(slabs[slab].p_), pin(total[slab]);
      is_in_range &= slabs[slab].is_in_range(top[slab], 16);
    }
    if (any_lane(!is_in_range)) {
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) slabs[slab].raise_reference(top[slab]);
    }
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) slabs[slab].weigh(top[slab], total[slab]);
  }

  // These products start from 1.5 as costs do. The sums take that in too, as a debt, and pay it
  // back before it can cost them a bit that matters.
  template <int kSlabs, class Reader, class Meanwhile>
  static DEVICE void add_values(WarpAccumulator (&slabs)[kSlabs], Reader values, Zeros zeros,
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
        const int step = i / kSlabs;
        int* d = products[channel / kProductColumns][i % kSlabs];
        Mma::uint8_by_int8(d, a[i], b + step * Mma::kBRegisters, step ? d : zeros.of);
      }
      if (channel >= kLag) collect(channel - kLag);
    });
    UNROLL for (int channel = kDim - kLag; channel < kDim; channel += kProductColumns) {
      collect(channel);
    }
    if (++slabs[0].steps_ % kStepsOnCredit == 0) {
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) slabs[slab].settle();
    }
  }

  DEVICE void finish() {
    settle();
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      denominator_of(row) = 255 * 0x1p-23f * row_sum(denominator_of(row));
    }
  }

 private:
  static constexpr int kStepsOnCredit = 8;

  // Makes each four exponentials wait for the last four but one, so that ptxas hides the other
  // arithmetic among them. Left alone, it runs them all together. Results have a sign bit of 0.
  struct Pacer {
    uint32_t older = 0, newer = 0;
    DEVICE float delay(float x) const { return as_float(as_bits(x) + (older >> 31)); }
    DEVICE void note(uint32_t result) { older = newer, newer = result; }
  };

  DEVICE float& denominator_of(int row) { return this->sum[this->denominator(row)]; }
  DEVICE float& debt(int row) { return this->sum[this->denominator(row) + 1]; }

  // Makes a row of P, relative to its `top` score. `total` is the lane's part of its denominator.
  DEVICE void encode(const int (&costs)[kLaneRows * kStepColumns], const ScoreMap& map,
                     const KeyScales& scales, int row, float& top, float& total, Pacer& pacer) {
    const float step = map.step[row] > kHuge ? kHuge : map.step[row];
    const float slope = maximum(step, 0x1p-60f) * 0x1p23f;  // the floor keeps hidden keys out
    float scores[kStepColumns];
    int lowest_bits = 0;  // scores are negative; as integers, three may share an instruction
    UNROLL for (int n = 0; n < kStepColumns; ++n) {
      scores[n] =
          multiply_add(as_float(costs[element(row, n)]), -slope, of_lane(scales.octaves, n));
      lowest_bits = minimum(lowest_bits, int(as_bits(scores[n])));
    }
    const float highest =
        as_float(across_row(lowest_bits, [](int a, int b) { return minimum(a, b); }));
    top = highest == minus_infinity() ? highest
                                      : multiply_add(step, 0x1.8p23f, highest) + map.base[row];

    float origin = maximum(highest, kLowestFloat);
    total = 0;
    UNROLL for (int i = 0; i < kStepColumns / 4; ++i) {
      if (Mma::kPacesExponentials) origin = pacer.delay(origin);
      float p[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        p[j] = power_of_two(scores[4 * i + j] - origin);
        total = multiply_add(p[j], of_lane(scales.inverse, 4 * i + j), total);
      }
      const uint32_t low = in_255ths(p[0], p[1]), high = in_255ths(p[2], p[3]);
      p_[kLaneRows * i + row] = select_bytes(low, high, 0x6240);  // as key_in_byte_column() says
      pacer.note(high);
    }
  }

  DEVICE void weigh(const float (&top)[kLaneRows], const float (&total)[kLaneRows]) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      unit_[row] = power_of_two(top[row] - this->reference[row]);
      denominator_of(row) = multiply_add(total[row], unit_[row], denominator_of(row));
      debt(row) = multiply_add(1.5f, unit_[row], debt(row));
    }
  }

  static DEVICE float of_lane(const float (&per_key)[kStepKeys], int n) {
    return constants_at<4>(per_key, (n / 4 * kRowLanes + lane_in_row()) * 4).of[n % 4];
  }

  // The second factor is the float16 255 * 2^-24, so each product's bits are a whole number.
  static DEVICE uint32_t in_255ths(float low, float high) {
    return multiply_float16x2(pack_float16_in_range(low, high), 0x00ff00ff);
  }

  DEVICE void add(int channel, const int (&product)[kProductResults]) {
    UNROLL for (int i = 0; i < kProductResults; ++i) {
      float& sum = this->sum[channel / 2 + i];
      sum = multiply_add(as_float(product[i]), unit_[row_of_element(i)], sum);
      pin(sum);
    }
  }

  DEVICE void settle() {
    UNROLL for (int i = 0; i < this->denominator(0); ++i) this->sum[i] -= debt(row_of_element(i));
    UNROLL for (int row = 0; row < kLaneRows; ++row) debt(row) = 0;
  }

  uint32_t p_[kLaneRows * kStepColumns / 4];
  float unit_[kLaneRows];
  uint32_t steps_ = 0;
};

}  // namespace sageattn
