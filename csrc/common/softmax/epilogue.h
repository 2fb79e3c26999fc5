// From a warp's finished sums to the caller's output and log-sum-exp.
#pragma once
#include "common/quantize/quantize.h"
#include "common/schedule/blocks.h"
#include "common/softmax/softmax.h"

namespace sageattn {

// `place` counts the sample's queries in the order that they are computed.
DEVICE void store_lse(const Params& params, const Work& work, int place, float lse) {
  const int row = query_row(params, work.batch, work.head, place);
  const Span queries = sequence_of(params, work.batch).queries;
  if (lane_in_row() != 0 || row >= queries.count) return;
  if (params.mask.peaks) lse += MaskPlane(params, work.batch, work.head).peak(place);
  const int64_t head = (params.sequences ? 0 : work.batch) * params.query_heads + work.head;
  params.lse[head * params.q.rows + queries.first + row] = lse;
}

// Null if the block left nothing out.
template <int kDim>
DEVICE const Estimate<kDim>* estimate_of(const Params& params, const Work& work) {
  if (!params.selection.chosen) return nullptr;
  const auto* estimate =
      estimates_of<kDim>(params) + sparse_block_of(params, work, params.selection.block_queries);
  return estimate->log2_weight > minus_infinity() ? estimate : nullptr;
}

// Stores the log-sum-exp, and leaves the output in `out`. `work.first_query` is the warp's own, and
// P was scaled by 2^log2_gain to suit its format. A row that saw no key gets zeros and -inf.
template <class Recipe, int kDim>
DEVICE void find_results(const Params& params, Work work, const WeightedSums<kDim>& sums,
                         float log2_gain, const QueryScales& scales, const float* v_channel_scales,
                         typename RowSlices<kDim>::Raw& out) {
  LaneConstants<kDim> v_channel_scale(v_channel_scales);
  const Estimate<kDim>* estimate = estimate_of<kDim>(params, work);
  float normaliser[kLaneRows], estimated[kLaneRows];
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    const float total = sums.sum[sums.denominator(row)];
    normaliser[row] = total == 0 ? 0 : reciprocal(total);
  }
  if (estimate || params.lse) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float total = sums.sum[sums.denominator(row)];
      float log2_sum = sums.lazy_row_max[row] + (binary_logarithm(total) - log2_gain);
      if (estimate) {
        const float larger = maximum(log2_sum, estimate->log2_weight);
        const float own = power_of_two(log2_sum - larger);
        const float other = power_of_two(estimate->log2_weight - larger);
        normaliser[row] *= own * reciprocal(own + other);
        estimated[row] = other * reciprocal(own + other);
        log2_sum = larger + binary_logarithm(own + other);
      }
      if (!params.lse) continue;
      const float lse = log2_sum * kLn2 + scales.lse_shift[lane_row(row)];
      store_lse(params, work, work.first_query + lane_row(row),
                total == 0 ? minus_infinity() : lse);
    }
  }

  constexpr int kChunks = kLaneChunks<kDim>;
  float results[kLaneRows * kChunks][kChunkChannels];
  const auto for_each_result = [&](LaneConstants<kDim> constants, auto compute) {
    constants.for_each([&](int chunk, const ChannelConstants& constant) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        auto& result = results[row * kChunks + chunk];
        UNROLL for (int c = 0; c < kChunkChannels; ++c) {
          compute(result[c], row, chunk * kChunkChannels + c, constant.of[c]);
        }
        pin_if_eager(result);
      }
    });
  };
  for_each_result(v_channel_scale, [&](float& result, int row, int n, float scale) {
    // An infinite V must show as NaN, as it does through `scale`: the store would make it finite.
    const float mean = sums.sum[element(row, n)] * normaliser[row];
    result = kIsExact<Recipe> ? nan_if_infinite(mean) : mean * scale;
  });
  if (estimate) {
    for_each_result(LaneConstants<kDim>(estimate->value),
                    [&](float& result, int row, int, float value) {
                      result = multiply_add(value, estimated[row], result);
                    });
  }
  pack(params.out, &results[0][0], out);
}

// The same, and stores the output too.
template <class Recipe, int kDim>
DEVICE void store_results(const Params& params, Work work, const WeightedSums<kDim>& sums,
                          float log2_gain, const QueryScales& scales) {
  typename RowSlices<kDim>::Raw out;
  find_results<Recipe>(params, work, sums, log2_gain, scales,
                       statistics_of<kDim>(params, work.kv_head).v_channel_scale, out);
  LanePattern pattern = {{}, lane_channel(0)};
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    pattern.rows[row] = query_row(params, work.batch, work.head, work.first_query + lane_row(row));
  }
  query_rows(params, params.out, work.batch, work.head)
      .template store<kLaneRows * kLaneChunks<kDim>>(pattern, [&](int i) { return out[i]; });
}

}  // namespace sageattn
