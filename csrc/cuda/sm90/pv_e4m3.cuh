// The FP8 tensor core truncates its running sum, and E4M3 spans only 15 octaves. So P is relative
// to its own tile's top score, and each tile's product starts from zero and is added up in fp32.
#pragma once
#include <cuda_fp16.h>

#include "cuda/sm90/pv_float16.cuh"

namespace sageattn {

template <int kDim, int kConsumers>
class Accumulator<kDim, Fast, kConsumers> : public WeightedSums<kDim> {
  using FastValues = Values<kDim, Fast>;
  static constexpr int kHidden = 0x780000;  // its depth reads as a float16 of 2^14 or more

 public:
  using Format = IntegerCosts<0, kHidden, 31>;
  // At 256 the sums leave no room for two products at once.
  static constexpr bool kIsPipelined = kConsumers == 2 && kDim <= 128;
  static constexpr float kLog2Gain = 8.80735492f;  // log2(448)

  // A pipelined loop collects once before its first product.
  DEVICE Accumulator() { clear_tile(); }
  DEVICE void clear_tile() {
    if (kIsPipelined) fill(tile_, 0), fill(tile_top_, minus_infinity());
  }

  DEVICE void start_tile(const int (&costs)[kLaneRows * kLaneCosts], const ScoreMap& map,
                         FastValues values) {
    exponentiate(costs, map);
    encode();
    start_values(values);
  }

  // Two costs share each instruction, and none needs an exp:
  // - Costs lie within +-2^18, so without their low byte they pair up as 11-bit integers.
  // - A depth above the row's lowest cost is then under 2048. Read as a float16 it is that many
  //   times 2^-24, where arithmetic rounds to whole multiples, and saturation stops it at 0.
  // - An E4M3 byte is nearly 8 * log2(value) + constant. Depth 0 gets byte 126, which is 448, and
  //   whose distance from that line equals the mean distance of all bytes.
  DEVICE void exponentiate(const int (&costs)[kLaneRows * kLaneCosts], const ScoreMap& map) {
    const auto& step = map.step;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      UNROLL for (int i = 0; i < kPairs; ++i) {
        const int first = element(row, 2 * i);
        pairs_[row][i] = select_bytes(costs[first], costs[first + 1], 0x6521);
      }
    }
    const uint32_t lowest = lowest_of_rows();
    // A slope of zero would let hidden keys through: 0x8001 is the negative float16 nearest to it.
    const __half2 slopes = __hmin2(as_half2(pack_float16(-8 * 256 * step[0], -8 * 256 * step[1])),
                                   as_half2(0x80018001));

    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const uint32_t minus_lowest = select_bytes(__vneg2(lowest), 0, row == 0 ? 0x1010 : 0x3232);
      const __half2 slope = row == 0 ? __low2half2(slopes) : __high2half2(slopes);
      UNROLL for (int i = 0; i < kPairs; ++i) {
        // The maximum changes nothing, but moves the addition off the pipe that multiplies. Above
        // head dim 64, that pipe has more to fold, and the two share the additions.
        const __half2 depth =
            as_half2(kDim == 64 || i % 2 ? __vadd2(pairs_[row][i], minus_lowest)
                                         : __viaddmax_s16x2(pairs_[row][i], minus_lowest, 0));
        pairs_[row][i] = bits_of(__hfma2_sat(depth, slope, as_half2(126 * 0x10001)));
      }
      pin(pairs_[row]);
      const int score = (int(minus_lowest) >> 16) * 256 - 128;  // the middle of the lost byte
      top_[row] = score == -kHidden - 128 ? minus_infinity()
                                          : multiply_add(score, step[row], map.base[row]);
    }
    pin(top_);
  }

  DEVICE void encode() {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      UNROLL for (int i = 0; i < kPairs / 2; ++i) {
        p_[2 * i + row] = select_bytes(pairs_[row][2 * i], pairs_[row][2 * i + 1], 0x6240);
      }
    }
  }

  DEVICE void start_values(FastValues values) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) tile_top_[row] = top_[row];
    pin(p_);
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      begin_products();
      values.multiply(tile_, p_, pass, false);
      commit_product();
      if (kFoldsAtOnce) await_products<0>(), fold(pass), end_scheduling_window();
    }
  }

  DEVICE void collect() {
    if (!kFoldsAtOnce) fold(0);
  }

  // A pipelined loop sees to this itself, between start_values() and collect().
  DEVICE bool needs_room() const { return kIsPipelined && !this->is_in_range(tile_top_, kRoom); }
  DEVICE void make_room() { this->keep_in_range(tile_top_, kRoom); }

 private:
  static constexpr float kRoom = 40;  // octaves that a tile may lie above the reference
  static constexpr int kPasses = FastValues::kPasses, kPassElements = FastValues::kPassElements;
  // Where the registers cannot hold a product beside the next costs.
  static constexpr bool kFoldsAtOnce = kDim > 64 && !kIsPipelined;
  static constexpr int kTileElements =
      WeightedSums<kDim>::kElements - (kPasses - 1) * kPassElements;

  DEVICE void fold(int pass) {
    const int first = pass * kPassElements;
    const int count = pass + 1 < kPasses ? kPassElements : kTileElements;
    UNROLL for (int i = 0; i < count; ++i) pin(tile_[i]);
    if (pass == 0 && !kIsPipelined) make_room();
    const float weight[kLaneRows] = {power_of_two(tile_top_[0] - this->reference[0]),
                                     power_of_two(tile_top_[1] - this->reference[1])};
    UNROLL for (int i = 0; i < count; ++i) {
      if (first + i > this->denominator(0) && i % 2) continue;  // copies of the denominators
      float& sum = this->sum[first + i];
      sum = multiply_add(tile_[i], weight[row_of_element(i)], sum);
      pin(sum);  // now, while the tensor cores work on the next costs
    }
  }

  static DEVICE __half2 as_half2(uint32_t bits) { return reinterpret_cast<__half2&>(bits); }
  static DEVICE uint32_t bits_of(__half2 pair) { return reinterpret_cast<uint32_t&>(pair); }

  // Row 0's in the low half and row 1's in the high half, so that both share the shuffles.
  DEVICE uint32_t lowest_of_rows() const {
    const auto lower = [](uint32_t a, uint32_t b) { return __vmins2(a, b); };
    uint32_t first = pairs_[0][0], second = pairs_[1][0];
    UNROLL for (int i = 1; i < kPairs; ++i) {
      first = lower(first, pairs_[0][i]);
      second = lower(second, pairs_[1][i]);
    }
    return across_row(
        lower(select_bytes(first, second, 0x5410), select_bytes(first, second, 0x7632)), lower);
  }

  uint32_t pairs_[kLaneRows][kPairs];
  uint32_t p_[kLaneRows * kPairs / 2];
  float tile_[kTileElements];
  float top_[kLaneRows], tile_top_[kLaneRows];  // the top scores of pairs_ and of tile_
};

}  // namespace sageattn
