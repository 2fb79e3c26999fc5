// The kernels that keep the promise on error over the 8-bit cache. It has no 16-bit keys to go back
// to, so a row that it cannot serve becomes NaN. docs/kv-cache.md states the tests.
#pragma once
#include "common/cache/row_share.h"
#include "common/cache/slots.h"
#include "common/schedule/live_keys.h"

namespace sageattn {

// Squared and times a query's squared norm, this is the variance of its score against such a key.
DEVICE float score_error(const VouchParams& params, float key_scale) {
  return params.scale * (rounding_error(params.cache) * key_scale);
}

DEVICE float& finding_of(const VouchParams& params, Finding finding, int batch, int head) {
  return params.survey[(int64_t(finding) * params.cache.batch + batch) * params.query_heads + head];
}

// A thread block for each head of q. What is not finite takes no part: it spoils only the rows that
// see it.
class Surveyor {
 public:
  static DEVICE void run(const VouchParams& params) {
    const ByteCache& cache = params.cache;
    const int batch = block_index() / params.query_heads, head = block_index() % params.query_heads;
    const Slots slots(cache, batch, head / (params.query_heads / cache.heads));

    float largest_key = 0, largest_inverse = 0, inverse_squares = 0;
    NO_UNROLL for (int first = 0; first < slots.occupancy.length; first += kLoads * kCacheThreads) {
      uint32_t scales[kLoads];
      UNROLL for (int i = 0; i < kLoads; ++i) {
        const int key = first + i * kCacheThreads + thread_index();
        scales[i] = key < slots.occupancy.length ? slots.scales(slots.of(key)) : kTwoNans;
      }
      UNROLL for (uint32_t both : scales) {
        const float inverse = maximum(reciprocal(bfloat16_to_float(both >> 16)), 0.0f);
        largest_key = maximum(largest_key, bfloat16_to_float(both));
        largest_inverse = maximum(largest_inverse, inverse);
        inverse_squares = multiply_add(inverse, inverse, inverse_squares);
      }
    }
    largest_key = across_block(largest_key, Maximum());
    largest_inverse = across_block(largest_inverse, Maximum());
    inverse_squares = across_block(inverse_squares, Add());
    const float variances =
        across_block(variance_of_sample(params, batch, head, largest_key), Add());
    if (thread_index() != 0) return;
    const auto inverse_or_zero = [](float x) { return x > 0 ? reciprocal(x) : 0; };
    finding_of(params, kMeanScoreVariance, batch, head) = variances * (1.0f / kSampleRows);
    finding_of(params, kLargestKeyScale, batch, head) = largest_key;
    finding_of(params, kLeastValueScale, batch, head) = inverse_or_zero(largest_inverse);
    finding_of(params, kLeastMeanValueScale, batch, head) =
        inverse_or_zero(square_root(inverse_squares));
  }

 private:
  static constexpr int kLoads = 8;  // in flight together
  static constexpr uint32_t kTwoNans = 0x7fc07fc0;
  static_assert(kSampleRows == kCacheThreads);

  // That of the thread's own query.
  static DEVICE float variance_of_sample(const VouchParams& params, int batch, int head,
                                         float key_scale) {
    const Rows queries(params.q, batch, head, {0, params.q.rows});
    const int row = sampled_rank(thread_index(), params.q.rows);
    const float error = score_error(params, key_scale);
    float variance = 0;
    NO_UNROLL for (int first = 0; first < params.q.channels; first += 2 * kChunkChannels) {
      Chunk chunks[2];
      queries.load(chunks, [&](int i) { return Position{row, first + i * kChunkChannels}; });
      float x[2 * kChunkChannels];
      queries.unpack(chunks, x);
      UNROLL for (float each : x) variance = multiply_add(each * error, each * error, variance);
    }
    return is_finite(variance) ? variance : 0;
  }

  template <class Combine>
  static DEVICE float across_block(float x, Combine combine) {
    SHARED float of_warp[kCacheThreads / kWarpLanes];
    x = across_warp(x, combine);
    sync_block();
    if (lane_index() == 0) of_warp[thread_index() / kWarpLanes] = x;
    sync_block();
    x = 0;
    UNROLL for (float each : of_warp) x = combine(x, each);
    return x;
  }
};

// It tests each row of the output. After decoding it first rotates the row back, and stores it.
class Voucher {
 public:
  static DEVICE void run(const VouchParams& params) {
    const ByteCache& cache = params.cache;
    const OwnRow own(cache, params.query_heads, params.q.rows);
    const int query = minimum(own.row, params.q.rows - 1);
    const int64_t index =
        int64_t(own.batch * params.query_heads + own.head) * params.q.rows + query;
    const Occupancy occupancy = occupancy_of(cache, own.batch);
    const Band band(params.q.rows, occupancy.length, params.window_left, params.window_right,
                    false);
    const int in_band = band.end(query) - band.first(query);
    const int seen = maximum(params.counts ? minimum(params.counts[index], in_band) : in_band, 1);

    const Rows out(params.out, own.batch, own.head, {0, params.q.rows});
    RowShare share(cache);
    const Noise noise = params.decoded ? after_decoding(params, index, seen, share)
                                       : after_mainloop(params, own, seen, share);
    const float size = share.size();  // 0 if the row saw no key
    const float error =
        kMeanOverRms * params.q.channels * rounding_error(cache) * noise.value_scale;
    const bool is_unserved =
        occupancy.has_refused || noise.fails_scores || (size > 0 && error > kMostValueError * size);

    if (is_unserved) fill(share.x, nan_if_infinite(minus_infinity()));
    if (is_unserved || params.decoded) share.store(params.out, out, own.row);
    if (!is_unserved || own.row != query || share.first_byte() != 0) return;
    if (params.lse) params.lse[index] = share.x[0];
    if (params.unserved) params.unserved[own.batch * params.query_heads + own.head] = 1;
  }

 private:
  static constexpr float kMeanOverRms = 0.8f;  // of a Gaussian's magnitude

  struct Noise {
    bool fails_scores;
    float value_scale;  // the output's rounding error is at least that of one row of this scale
  };

  // These two leave the output in `share`.
  static DEVICE Noise after_decoding(const VouchParams& params, int64_t index, int seen,
                                     RowShare& share) {
    const float* row = params.decoded + index * (params.cache.width + kTallies);
    const float* tallies = row + params.cache.width;
    UNROLL for (int i = 0; i < kShareChannels; ++i) {
      share.x[i] = share.holds_channels() ? row[share.first_byte() + i] : 0;
    }
    share.rotate_back(1);
    const bool has_nan_scores = params.lse[index] != params.lse[index];
    return {!(tallies[kScoreVariance] <= kMostNoise * kMostNoise) && !has_nan_scores,
            tallies[kValueScale] * reciprocal(square_root(seen))};
  }

  static DEVICE Noise after_mainloop(const VouchParams& params, const OwnRow& own, int seen,
                                     RowShare& share) {
    const auto found = [&](Finding finding) {
      return finding_of(params, finding, own.batch, own.head);
    };
    share.load({params.q, own.batch, own.head, {0, params.q.rows}}, own.row);
    const float variance = share.squares(score_error(params, found(kLargestKeyScale)));
    share.load({params.out, own.batch, own.head, {0, params.q.rows}}, own.row);
    return {variance > kMostRowNoise * kMostRowNoise ||
                found(kMeanScoreVariance) > kMostNoise * kMostNoise,
            maximum(found(kLeastMeanValueScale),
                    found(kLeastValueScale) * reciprocal(square_root(seen)))};
  }
};

}  // namespace sageattn
