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
    const int kv_head = head / (params.query_heads / cache.heads);
    const Slots slots(cache, batch, kv_head);
    const int length = slots.occupancy.length;

    float largest_key = 0, value_scales = 0;
    NO_UNROLL for (int first = 0; first < length; first += kLoads * kCacheThreads) {
      uint32_t scales[kLoads];
      UNROLL for (int i = 0; i < kLoads; ++i) {
        const int key = first + i * kCacheThreads + thread_index();
        scales[i] = key < length ? slots.scales(slots.of(key)) : 0;
      }
      UNROLL for (uint32_t both : scales) {
        largest_key = maximum(largest_key, bfloat16_to_float(both));
        value_scales += maximum(bfloat16_to_float(both >> 16), 0.0f);
      }
    }
    largest_key = across_block(largest_key, Maximum());
    const float value_scale = across_block(value_scales, Add()) * reciprocal(maximum(length, 1));
    const float variances = across_block(query_variance(params, batch, head, largest_key), Add());

    // V's variation lies in as many channels as `spread`, if they were equal.
    const float own = channel_variance(params.v, batch, kv_head, length, reciprocal(value_scale));
    const float total = across_block(own, Add());
    const float spread = total * total * reciprocal(across_block(own * own, Add()));
    if (thread_index() != 0) return;
    finding_of(params, kMeanScoreVariance, batch, head) = variances * (1.0f / kSampleRows);
    finding_of(params, kLargestKeyScale, batch, head) = largest_key;
    finding_of(params, kMeanValueScale, batch, head) = value_scale;
    finding_of(params, kNarrowValueNorm, batch, head) =
        spread < kFewChannels ? value_scale * square_root(total * reciprocal(spread)) : 0;
  }

 private:
  static constexpr int kLoads = 16;  // in flight together
  static constexpr int kSampledValues = 64;
  static_assert(kSampleRows == kCacheThreads && kMaxStoredDim == kCacheThreads);

  // That of the thread's own channel times `unit`, over a sample of the last `length` rows.
  static DEVICE float channel_variance(const Tensor& v, int batch, int head, int length,
                                       float unit) {
    const int count = minimum(length, v.rows);
    if (int(thread_index()) >= v.channels || count == 0) return 0;
    const uint16_t* channel = v.data + batch * v.batch_stride + head * v.head_stride +
                              (v.rows - count) * v.row_stride + thread_index() * v.channel_stride;
    float sum = 0, squares = 0;
    NO_UNROLL for (int first = 0; first < kSampledValues; first += kLoads) {
      uint16_t bits[kLoads];
      UNROLL for (int i = 0; i < kLoads; ++i) {
        const int rank = sampled_rank((first + i) * (kSampleRows / kSampledValues), count);
        bits[i] = channel[rank * v.row_stride];
      }
      UNROLL for (uint16_t each : bits) {
        const float x = unit * (v.is_bfloat16 ? bfloat16_to_float(each) : float16_to_float(each));
        if (is_finite(x)) sum += x, squares = multiply_add(x, x, squares);
      }
    }
    const float mean = sum * (1.0f / kSampledValues);
    return maximum(squares * (1.0f / kSampledValues) - mean * mean, 0.0f);
  }

  // That of the thread's own query.
  static DEVICE float query_variance(const VouchParams& params, int batch, int head,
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

    RowShare share(cache);
    const Noise noise = params.decoded
                            ? after_decoding(params, index, share)
                            : after_mainloop(params, own, index, occupancy.length, share);
    constexpr float kOfValues = kStepError / kValueSteps / kMostValueError;
    const float least_norm =
        noise.value_norm *
        square_root(noise.variance * (1 / (kMostKeyError * kMostKeyError)) + kOfValues * kOfValues);
    const float squares = share.squares(reciprocal(least_norm));
    const bool may_be_zero = noise.may_see_no_key || noise.value_norm < kNormOfZeros;
    const bool is_unserved = occupancy.has_refused || occupancy.length < params.least_length ||
                             occupancy.length > params.most_length || noise.fails_scores ||
                             (squares < 1 && !(squares == 0 && may_be_zero));

    if (is_unserved) fill(share.x, nan_if_infinite(minus_infinity()));
    if (is_unserved || params.decoded) {
      share.store(params.out, {params.out, own.batch, own.head, {0, params.q.rows}}, own.row);
    }
    if (!is_unserved || own.row != query || share.first_byte() != 0) return;
    if (params.lse) params.lse[index] = share.x[0];
    if (params.unserved) params.unserved[own.batch * params.query_heads + own.head] = 1;
  }

 private:
  struct Noise {
    bool fails_scores;
    float variance;  // of the row's scores
    // The norm that the output would have if its values were unrelated. The errors add up like that
    // even where the values cancel.
    float value_norm;
    bool may_see_no_key;
  };

  // These two leave the output in `share`.
  static DEVICE Noise after_decoding(const VouchParams& params, int64_t index, RowShare& share) {
    const float* row = params.decoded + index * (params.cache.width + kTallies);
    const float* tallies = row + params.cache.width;
    UNROLL for (int i = 0; i < kShareChannels; ++i) {
      share.x[i] = share.holds_channels() ? row[share.first_byte() + i] : 0;
    }
    share.rotate_back(1);
    // With u for a weight times its scale, Jensen's inequality bounds the sum of u^2 from below by
    // the sum of u, times 2 to the mean of log2(u) under u.
    const float lse = params.lse[index], sum = tallies[kValueScale];
    const float mean_log = tallies[kValueLog] / sum - lse * kLog2E;
    const float variance = tallies[kScoreVariance];
    return {!(variance <= kMostNoise * kMostNoise) && lse == lse, variance,
            value_norm(params.cache, power_of_two((binary_logarithm(sum) + mean_log) / 2)),
            lse == minus_infinity()};
  }

  // It does not know the weights, and takes them for equal unless V varies in few channels.
  static DEVICE Noise after_mainloop(const VouchParams& params, const OwnRow& own, int64_t index,
                                     int length, RowShare& share) {
    const auto found = [&](Finding finding) {
      return finding_of(params, finding, own.batch, own.head);
    };
    const Band band(params.q.rows, length, params.window_left, params.window_right, false);
    const int query = minimum(own.row, params.q.rows - 1);
    const int in_band = band.end(query) - band.first(query);
    const int seen = maximum(params.counts ? minimum(params.counts[index], in_band) : in_band, 1);
    const float if_flat =
        value_norm(params.cache, found(kMeanValueScale) * reciprocal(square_root(seen)));

    share.load({params.q, own.batch, own.head, {0, params.q.rows}}, own.row);
    const float variance = share.squares(score_error(params, found(kLargestKeyScale)));
    share.load({params.out, own.batch, own.head, {0, params.q.rows}}, own.row);
    return {variance > kMostRowNoise * kMostRowNoise ||
                found(kMeanScoreVariance) > kMostNoise * kMostNoise,
            variance, maximum(if_flat, found(kNarrowValueNorm)), params.counts || in_band <= 0};
  }
};

}  // namespace sageattn
