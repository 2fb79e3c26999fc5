// From a warp's finished sums to the caller's output and log-sum-exp.
#pragma once
#include "common/blocks.h"
#include "common/quantize.h"
#include "common/softmax.h"

namespace sageattn {

// `work.first_query` is the warp's own. P was scaled by 2^log2_gain to suit its format.
// A row that saw no key gets zeros and -inf.
template <int kDim>
DEVICE void store_results(const Params& params, Work work, const WeightedSums<kDim>& sums,
                          float log2_gain, const float (&lse_shift)[kWarpRows]) {
  constexpr float kLn2 = 0.693147181f;
  const LaneConstants<kDim> value_step(statistics_of<kDim>(params, work.kv_head).value_step);
  float normaliser[kLaneRows];
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    const float total = sums.sum[sums.denominator(row)];
    normaliser[row] = total == 0 ? 0 : reciprocal(total);
    const int query = work.first_query + lane_row(row);
    if (params.lse && lane_in_row() == 0 && query < params.q.rows) {
      const int64_t head = work.batch * params.query_heads + work.head;
      const float log2_sum = sums.reference[row] + (binary_logarithm(total) - log2_gain);
      params.lse[head * params.q.rows + query] = log2_sum * kLn2 + lse_shift[lane_row(row)];
    }
  }

  constexpr int kChunks = kLaneChunks<kDim>;
  float results[kLaneRows * kChunks][kChunkChannels];
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    UNROLL for (int n = 0; n < kChunks * kChunkChannels; ++n) {
      const int chunk = n / kChunkChannels, c = n % kChunkChannels;
      results[row * kChunks + chunk][c] =
          sums.sum[element(row, n)] * normaliser[row] * value_step.chunk[chunk].of[c];
    }
  }
  Rows(params.out, work.batch, work.head).store(results, [&](int i) {
    return lane_position<kDim>(work.first_query, i);
  });
}

}  // namespace sageattn
