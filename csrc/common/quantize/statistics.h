// The kernel that finds each channel's typical size in Q, K and V, and its peak in K and V.
//
// Softmax is the same for any centre of K and any balance of Q against K, so a sample of rows
// supplies the typical sizes. A sample can miss an outlier, so the peaks take every row.
#pragma once
#include "common/base/reduce.h"
#include "common/schedule/live_keys.h"

namespace sageattn {

template <int kDim>
class Statistics {
 public:
  static DEVICE void run(const Params& params) {
    // The samples take longest, so they start first. Then the last head goes first: packing starts
    // from the first head, and finds it still in L2.
    const uint32_t heads = params.batch * params.kv_heads, scans = 2 * params.scan_parts;
    const int scan_index = block_index() - kSampleJobs * heads;
    const int job = scan_index < 0 ? block_index() % kSampleJobs : kSampleJobs + scan_index % scans;
    const int kv_head =
        scan_index < 0 ? block_index() / kSampleJobs : heads - 1 - scan_index / scans;
    const int batch = kv_head / params.kv_heads, head = kv_head % params.kv_heads;
    auto& result = statistics_of<kDim>(params, kv_head);
    const LiveKeys live(params, batch, head);
    if (job == 0) {
      sample_keys(sample_of(key_rows(params, params.k, batch, head), live), params.k.channels,
                  result);
      if (params.stored_variance && thread_index() == 0) {
        result.key_limits.variance_factor *= reciprocal(unspent_share(params, kv_head));
      }
    } else if (job == 1) {
      sample_queries(params, batch, head, result.queries);
    } else if (job == 2) {
      start_limits(params, sample_of(key_rows(params, params.v, batch, head), live), result);
    } else if (job == 3) {
      if (params.has_int8_values) {
        sample_values(sample_of(key_rows(params, params.v, batch, head), live), result.value_size);
      }
    } else {
      const int part = (job - kSampleJobs) / 2;
      scan(key_rows(params, job % 2 ? params.v : params.k, batch, head), live, part,
           params.scan_parts, (job % 2 ? result.value_peak : result.key_peak)[part]);
    }
  }

 private:
  // The block holds kSampleRows rows at a time; a thread holds one chunk of kHeld of them.
  static constexpr int kRowThreads = kDim / kChunkChannels;
  static constexpr int kRowGroups = kQuantizerThreads / kRowThreads;
  static constexpr int kHeld = kSampleRows / kRowGroups;
  static constexpr int kSampleLoads = 4;  // in flight together

  static DEVICE int held_row(int i) { return i * kRowGroups + thread_index() / kRowThreads; }
  static DEVICE int held_channel() { return thread_index() % kRowThreads * kChunkChannels; }

  // The sample's rows, and for queries how many heads take turns in it.
  struct Sample {
    Rows tensor;
    const int* rows;
    uint32_t heads = 1;
    int live_keys = 0;
  };

  static DEVICE Sample sample_of(const Rows& tensor, const LiveKeys& live) {
    SHARED int rows[kSampleRows];
    const int live_keys = live.sample(rows);
    tensor.prefetch<kDim>({rows[thread_index()], 0});
    return {tensor, rows, 1, live_keys};
  }

  static DEVICE void sample_keys(const Sample& sample, int channels, HeadStatistics<kDim>& result) {
    average(sample, result.centre, [](float x, int) { return x; });
    profile(sample, constants_at(result.centre, held_channel()), channels, result.keys);
    if (thread_index() != 0) return;
    // Rotating a row whose other half is 0 gives each number twice, and both round the same way.
    int copies = 1;
    while (copies < kDim && 2 * copies * result.keys.live_channels <= kDim) copies *= 2;
    // And the fewer channels there are, the further a head's error strays from its prediction.
    const float fewness = kEnoughChannels * reciprocal(maximum(result.keys.live_channels, 1));
    result.key_limits.variance_factor = maximum(float(copies), fewness);
  }

  // Of the variance that the guard allows, after that of stored keys.
  static DEVICE float unspent_share(const Params& params, int kv_head) {
    const int group = params.query_heads / params.kv_heads;
    float spent = 0;
    NO_UNROLL for (int i = 0; i < group; ++i) {
      spent = maximum(spent, params.stored_variance[kv_head * group + i]);
    }
    return saturate(1 - spent * (1 / (kMostNoise * kMostNoise)));
  }

  // The query heads that share a KV head take turns in its sample.
  static DEVICE void sample_queries(const Params& params, int batch, int kv_head,
                                    Profile<kDim>& result) {
    const int group = params.query_heads / params.kv_heads;
    const Rows queries = query_rows(params, params.q, batch, kv_head * group);
    SHARED int rows[kSampleRows];
    rows[thread_index()] = query_row(params, batch, kv_head * group + thread_index() % group,
                                     sampled_rank(thread_index(), queries.count()));
    queries.prefetch<kDim>({rows[thread_index()], 0, int(thread_index() % group)});
    sync_block();
    profile({queries, rows, uint32_t(group)}, {}, params.q.channels, result);
  }

  // The guard's limits that depend on how V varies from key to key.
  static DEVICE void start_limits(const Params& params, const Sample& sample,
                                  HeadStatistics<kDim>& result) {
    SHARED alignas(16) float deviation[kDim];
    average(sample, result.value_mean, [](float x, int) { return x; });
    const ChannelConstants mean = constants_at(result.value_mean, held_channel());
    average(sample, deviation, [&](float x, int c) { return absolute(x - mean.of[c]); });
    if (thread_index() >= kWarpLanes) return;
    const auto sum_of = [&](auto term) {
      float sum = 0;
      UNROLL for (int i = 0; i < kDim; i += kWarpLanes) sum += term(deviation[i + lane_index()]);
      return across_warp(sum, Add());
    };
    const float total = sum_of([](float x) { return x; }), unit = reciprocal(total);
    const auto square = [](float x) { return x * x; };
    const float squares = sum_of([&](float x) { return square(x * unit); });
    const float fourths = sum_of([&](float x) { return square(square(x * unit)); });
    // As many equal channels would spread an error as evenly.
    const float spread = total > kTiny ? square(squares) * reciprocal(fourths) : params.v.channels;
    if (thread_index() != 0) return;
    const int right = params.is_causal ? 0 : minimum(params.window_right, 1 << 29);  // sums fit
    const int window = maximum(params.window_left + right + 1, kFewestKeys);
    result.key_limits.scale = 0;
    result.key_limits.norm = spread >= kFewestChannels ? 0 : -minus_infinity();
    result.values.least = {
        spread < kFewChannels ? kLeastNarrowOutput * total * reciprocal(spread) : 0,
        kLeastOutput * total, maximum(minimum(sample.live_keys, window), 1)};
  }

  // A geometric mean of the entries that are not zero: an outlier row hardly changes it.
  static DEVICE void sample_values(const Sample& sample, float* sizes) {
    SHARED alignas(16) float size_log2[kDim], live[kDim];
    average(sample, live, [](float x, int) { return absolute(x) > kTiny ? 1.0f : 0.0f; });
    average(sample, size_log2,
            [](float x, int) { return absolute(x) > kTiny ? binary_logarithm(absolute(x)) : 0; });
    if (const int channel = thread_index(); channel < kDim) {
      float all_size_log2 = 0, all_live = 0;
      UNROLL for (int c = 0; c < kDim; ++c) all_size_log2 += size_log2[c], all_live += live[c];
      // With nothing to go by, the size is infinite and the channel's peak takes its place.
      const float least = all_live > 0 ? all_size_log2 / all_live + WarpFast::kLeastLog2Size : 128;
      sizes[channel] = power_of_two(maximum(size_log2[channel] / live[channel], least));
    }
  }

  static DEVICE void profile(const Sample& sample, const ChannelConstants& centre, int channels,
                             Profile<kDim>& result) {
    SHARED alignas(16) float magnitude[kDim];
    average(sample, magnitude, [&](float x, int c) { return absolute(x - centre.of[c]); });
    if (const int channel = thread_index(); channel < kDim) {
      const float weight = 1.0f / channels;
      float size = 0;
      int live_channels = 0;
      NO_UNROLL for (int first = 0; first < kDim; first += kChunkChannels) {
        UNROLL for (float each : constants_at(magnitude, first).of) {
          size += each * weight, live_channels += each > 0;
        }
      }
      const bool is_live = size > kTiny;
      result.share[channel] = is_live ? maximum(magnitude[channel] / size, kLeastShare) : 1;
      if (channel == 0) result.size = is_live ? size : 1, result.live_channels = live_channels;
    }
  }

  // Entries that are not finite count as zero, or one query's NaN would reach its whole group.
  // The loop is not unrolled: code that runs once takes longer to fetch than to run.
  template <class Term>
  static DEVICE void average(const Sample& sample, float* result, Term term) {
    float sum[kChunkChannels] = {};
    NO_UNROLL for (int first = 0; first < kHeld; first += kSampleLoads) {
      Chunk chunks[kSampleLoads];
      sample.tensor.load(chunks, [&](int i) {
        const uint32_t row = held_row(first + i);
        return Position{sample.rows[row], held_channel(), int(row % sample.heads)};
      });
      float x[kSampleLoads][kChunkChannels];
      sample.tensor.unpack(chunks, &x[0][0]);
      UNROLL for (int i = 0; i < kSampleLoads * kChunkChannels; ++i) {
        const int c = i % kChunkChannels;
        const float entry = x[i / kChunkChannels][c];
        sum[c] = multiply_add(term(is_finite(entry) ? entry : 0, c), 1.0f / kSampleRows, sum[c]);
      }
    }
    reduce_rows(sum, result, Add());
  }

  static DEVICE void scan(const Rows& rows, const LiveKeys& live, int part, int parts,
                          float* result) {
    Chunk peak = {};  // magnitudes order as their bits do, and NaN is the largest
    for (int first = part * kSampleRows; first < rows.count(); first += parts * kSampleRows) {
      Chunk chunks[kHeld];
      live.in_any_order([&](auto row_of) {
        rows.load(chunks,
                  [&](int i) { return Position{row_of(first + held_row(i)), held_channel()}; });
      });
      UNROLL for (int i = 0; i < 4 * kHeld; ++i) {
        uint32_t& pair = peak.pair[i % 4];
        pair = maximum_int16x2(pair, chunks[i / 4].pair[i % 4] & ~kPairSignBits);
      }
    }
    float held[kChunkChannels];
    rows.unpack({peak}, held);
    reduce_rows(held, result, MaximumOrNan());
  }

  // Combines the threads that hold the same channels, in a fixed order.
  template <class Combine>
  static DEVICE void reduce_rows(const float (&held)[kChunkChannels], float* result,
                                 Combine combine) {
    auto& partial = partial_results();
    UNROLL for (int c = 0; c < kChunkChannels; ++c) {
      partial[held_row(0)][held_channel() + c] = held[c];
    }
    sync_block();
    if (const int channel = thread_index(); channel < kDim) {
      float all = partial[0][channel];
      UNROLL for (int i = 1; i < kRowGroups; ++i) all = combine(all, partial[i][channel]);
      result[channel] = all;
    }
    sync_block();
  }

  static DEVICE auto& partial_results() {
    SHARED alignas(16) float partial[kRowGroups][kDim];
    return partial;
  }
};

}  // namespace sageattn
