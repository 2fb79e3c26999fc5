// From a warp's finished sums to the caller's output and log-sum-exp.
#pragma once
#include "common/blocks.h"
#include "common/quantize.h"
#include "common/softmax.h"

namespace sageattn {

DEVICE void store_lse(const Params& params, const Work& work, int row, float lse) {
  const Span queries = sequence_of(params, work.batch).queries;
  const int query = work.first_query + lane_row(row);
  if (lane_in_row() != 0 || query >= queries.count) return;
  if (params.mask.peaks) lse += MaskPlane(params, work.batch, work.head).peak(query);
  const int64_t head = (params.sequences ? 0 : work.batch) * params.query_heads + work.head;
  params.lse[head * params.q.rows + queries.first + query] = lse;
}

// `work.first_query` is the warp's own. P was scaled by 2^log2_gain to suit its format.
// A row that saw no key gets zeros and -inf.
template <class Recipe, int kDim>
DEVICE void store_results(const Params& params, Work work, const WeightedSums<kDim>& sums,
                          float log2_gain, const QueryScales& scales) {
  LaneConstants<kDim> value_step(statistics_of<kDim>(params, work.kv_head).value_step);
  float normaliser[kLaneRows];
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    const float total = sums.sum[sums.denominator(row)];
    normaliser[row] = total == 0 ? 0 : reciprocal(total);
    if (params.lse) {
      const float log2_sum = sums.reference[row] + (binary_logarithm(total) - log2_gain);
      const float lse = log2_sum * kLn2 + scales.lse_shift[lane_row(row)];
      store_lse(params, work, row, total == 0 ? minus_infinity() : lse);
    }
  }

  constexpr int kChunks = kLaneChunks<kDim>;
  float results[kLaneRows * kChunks][kChunkChannels];
  value_step.for_each([&](int chunk, const ChannelConstants& step) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        const float mean = sums.sum[element(row, chunk * kChunkChannels + c)] * normaliser[row];
        results[row * kChunks + chunk][c] = kIsExact<Recipe> ? mean : mean * step.of[c];
      }
      pin_if_eager(results[row * kChunks + chunk]);
    }
  });
  query_rows(params, params.out, work.batch, work.head).store(results, [&](int i) {
    return lane_position<kDim>(work.first_query, i);
  });
}

}  // namespace sageattn
