// How a consumer of the Hopper mainloop holds its 64 queries, and multiplies them by a stage's K.
#pragma once
#include "common/quantize/queries.h"
#include "cuda/sm90/wgmma.cuh"

namespace sageattn {

// Quantized, in shared memory. The warp's scales lie there too.
template <int kDim, class Recipe>
class QuantizedQueries {
 public:
  // Loads the gains, which whatever comes before take() hides.
  DEVICE QuantizedQueries(const Params& params, const Work& work, uint8_t* operands,
                          QueryScales& scales, int warp)
      : gains_(Queries<kDim, Recipe>::gains_of(params, work)),
        of_warp_(operands + warp * kWarpRows * kDim),
        of_group_(operands + warp / kGroupWarps * kGroupRows * kDim),
        scales_(scales),
        q_scales_(scales.q_scale + lane_row(0)) {}

  // Returns their excess noise.
  DEVICE float take(const Params& params, const Work& work,
                    const typename RowSlices<kDim>::Raw& rows) {
    return Queries<kDim, Recipe>::store(params, work, rows, gains_, of_warp_, scales_);
  }

  template <class NegScores>
  DEVICE void multiply(NegScores& neg_scores, const uint8_t* stage_keys) const {
    const Operand<kDim> keys(stage_keys);
    UNROLL for (int slice = 0; slice < keys.kSlices; ++slice) {
      wgmma(neg_scores, of_group_.descriptor(slice), keys.descriptor(slice), slice > 0);
    }
  }
  DEVICE float scale(int row) const { return q_scales_[8 * row]; }

 private:
  LaneConstants<kDim> gains_;
  uint8_t* of_warp_;
  Operand<kDim> of_group_;
  QueryScales& scales_;
  const float* q_scales_;
};

// As they came, in registers. Read from shared memory beside 16-bit K and V, they would take nearly
// all of its bandwidth.
template <int kDim, class Recipe>
class ExactQueries {
 public:
  DEVICE ExactQueries(const Params&, const Work&, uint8_t*, QueryScales&, int) {}

  DEVICE float take(const Params& params, const Work&, const typename RowSlices<kDim>::Raw& rows) {
    UNROLL for (int i = 0; i < kLaneRows * kChunks; ++i) {
      Chunk chunk = rows[i];
      trade_channel_pairs(chunk.pair);
      UNROLL for (int pair = 0; pair < 4; ++pair) {
        a_[(i % kChunks * 4 + pair) * kLaneRows + i / kChunks] =
            chunk.pair[pair] ^ negation_of(params);
      }
    }
    pin(a_);
    return 0;
  }

  DEVICE void multiply(float* neg_scores, const uint8_t* stage_keys) const {
    const Strips keys = {Operand<128>(stage_keys)};
    UNROLL for (int slice = 0; slice < kDim / 16; ++slice) {
      wgmma<Recipe::kKeyType, kTileKeys>(neg_scores, a_ + 4 * slice, keys.of_channels(slice),
                                         slice > 0);
    }
  }
  DEVICE float scale(int) const { return 1; }

 private:
  static constexpr int kChunks = kLaneChunks<kDim>;
  uint32_t a_[kDim / 4];
};

template <int kDim, class Recipe>
using HopperQueries = std::conditional_t<kIsExact<Recipe>, ExactQueries<kDim, Recipe>,
                                         QuantizedQueries<kDim, Recipe>>;

}  // namespace sageattn
