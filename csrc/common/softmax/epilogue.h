// From a warp's finished sums to the caller's output and log-sum-exp.
#pragma once
#include "common/quantize/guard.h"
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

// The log-sum-exp of one of the lane's rows, in log2 units. P was scaled by 2^log2_gain.
template <int kDim>
DEVICE float log2_sum_of(const WeightedSums<kDim>& sums, int row, float log2_gain) {
  return sums.lazy_row_max[row] + (binary_logarithm(sums.total(row)) - log2_gain);
}

DEVICE float lse_shift_of(const QueryScales& scales, int row) {
  return scales.lse_shift[lane_row(row)];
}

// These two store the log-sum-exp, and leave the output in `out`. `work.first_query` is the warp's
// own. A row that saw no key gets zeros and -inf.
template <int kDim>
DEVICE void find_exact_results(const Params& params, Work work, const WeightedSums<kDim>& sums,
                               float log2_gain, typename RowSlices<kDim>::Raw& out) {
  constexpr int kColumns = kDim / kRowLanes;
  float results[kLaneRows][kColumns];
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    const bool is_empty = sums.total(row) == 0;
    if (params.lse) {
      store_lse(params, work, work.first_query + lane_row(row),
                is_empty ? minus_infinity() : log2_sum_of(sums, row, log2_gain) * kLn2);
    }
    const float normaliser = is_empty ? 0 : reciprocal(sums.total(row));
    // An infinite V must show as NaN: the store would make it finite.
    UNROLL for (int n = 0; n < kColumns; ++n) {
      results[row][n] = nan_if_infinite(sums.sum[element(row, n)] * normaliser);
    }
    pin_if_eager(results[row]);
  }
  pack(params.out, &results[0][0], out);
  UNROLL for (Chunk& chunk : out) trade_channel_pairs(chunk.pair);
}

template <class Recipe, int kDim, class Scales>
DEVICE void find_results(const Params& params, Work work, const WeightedSums<kDim>& sums,
                         float log2_gain, const Scales& scales, const ValueScales<kDim>& values,
                         typename RowSlices<kDim>::Raw& out) {
  LaneConstants<kDim> v_channel_scale(values.channel_scale);
  bool saw_keys[kLaneRows];
  float normaliser[kLaneRows];
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    saw_keys[row] = sums.total(row) != 0;
    normaliser[row] = saw_keys[row] ? reciprocal(sums.total(row)) : 0;
  }
  if (params.lse) {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float lse = log2_sum_of(sums, row, log2_gain) * kLn2 + lse_shift_of(scales, row);
      store_lse(params, work, work.first_query + lane_row(row),
                saw_keys[row] ? lse : minus_infinity());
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
    result = sums.sum[element(row, n)] * normaliser[row] * scale;
  });
  if constexpr (Recipe::kValueType == Number::kInt8) {
    for_each_result(LaneConstants<kDim>(statistics_of<kDim>(params, work.kv_head).value_centre),
                    [&](float& result, int row, int, float centre) {
                      result = multiply_add(centre, saw_keys[row], result);
                    });
  }
  float sizes[kLaneRows] = {};
  UNROLL for (int i = 0; i < kLaneRows * kChunks; ++i) {
    UNROLL for (float result : results[i]) sizes[i / kChunks] += absolute(result);
  }
  pack(params.out, &results[0][0], out);
  test_outputs(params, work, values.least, sizes, saw_keys);
}

template <int kDim>
DEVICE void store_results(const Params& params, Work work,
                          const typename RowSlices<kDim>::Raw& out) {
  LanePattern pattern = {{}, lane_channel(0)};
  UNROLL for (int row = 0; row < kLaneRows; ++row) {
    pattern.rows[row] = query_row(params, work.batch, work.head, work.first_query + lane_row(row));
  }
  query_rows(params, params.out, work.batch, work.head)
      .template store<kLaneRows * kLaneChunks<kDim>>(pattern, [&](int i) { return out[i]; });
}

}  // namespace sageattn
