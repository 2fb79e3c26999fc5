// The kernel before packing: per KV head and channel, the typical size of Q and K and the peak of K
// and V.
//
// Softmax is the same for any centre of K and any balance of Q against K, so a sample of rows
// supplies the typical sizes. A sample can miss an outlier, so the peaks take every row.
#pragma once
#include "common/live_keys.h"

namespace sageattn {

template <int kDim>
class Statistics {
 public:
  static DEVICE void run(const Params& params) {
    // Last head first: packing starts from the first head, and finds it still in L2.
    const int jobs = statistics_jobs(params);
    const int kv_head = (block_count() - 1 - block_index()) / jobs, job = block_index() % jobs;
    const int batch = kv_head / params.kv_heads, head = kv_head % params.kv_heads;
    auto& result = statistics_of<kDim>(params, kv_head);
    const LiveKeys live(params, batch, head);
    if (job == 0) {
      sample_keys(key_rows(params, params.k, batch, head), live, params.k.channels, result);
    } else if (job == 1) {
      sample_queries(params, batch, head, result.queries);
    } else if (job == 2) {
      if (params.has_int8_values) {
        sample_values(key_rows(params, params.v, batch, head), live, result.value_size);
      }
    } else {
      const int part = (job - 3) / 2;
      scan(key_rows(params, job % 2 ? params.v : params.k, batch, head), live, part,
           params.scan_parts, (job % 2 ? result.value_peak : result.key_peak)[part]);
    }
  }

 private:
  // The block holds kSampleRows rows at a time; a thread holds one chunk of kHeld of them.
  static constexpr int kRowThreads = kDim / kChunkChannels;
  static constexpr int kRowGroups = kQuantizerThreads / kRowThreads;
  static constexpr int kHeld = kSampleRows / kRowGroups;

  static DEVICE int held_row(int i) { return i * kRowGroups + thread_index() / kRowThreads; }
  static DEVICE int held_channel() { return thread_index() % kRowThreads * kChunkChannels; }

  static DEVICE void load_sample(Chunk (&sample)[kHeld], const Rows& rows, const LiveKeys& live) {
    SHARED int keys[kSampleRows];
    live.sample(keys);
    rows.load(sample, [&](int i) { return Position{keys[held_row(i)], held_channel()}; });
  }

  static DEVICE void sample_keys(const Rows& keys, const LiveKeys& live, int channels,
                                 HeadStatistics<kDim>& result) {
    Chunk sample[kHeld];
    load_sample(sample, keys, live);
    average(keys, sample, result.centre, [](float x, int) { return x; });
    const ChannelConstants centre = constants_at(result.centre, held_channel());
    profile(keys, sample, centre, channels, result.keys);
  }

  // The query heads that share a KV head take turns in its sample.
  static DEVICE void sample_queries(const Params& params, int batch, int kv_head,
                                    Profile<kDim>& result) {
    const int group = params.query_heads / params.kv_heads;
    const Rows queries = query_rows(params, params.q, batch, kv_head * group);
    SHARED int rows[kSampleRows];
    rows[thread_index()] = query_row(params, batch, kv_head * group + thread_index() % group,
                                     sampled_rank(thread_index(), queries.count()));
    sync_block();
    Chunk sample[kHeld];
    queries.load(sample, [&](int i) {
      return Position{rows[held_row(i)], held_channel(), held_row(i) % group};
    });
    profile(queries, sample, {}, params.q.channels, result);
  }

  // A geometric mean of the entries that are not zero: an outlier row cannot tilt it.
  static DEVICE void sample_values(const Rows& values, const LiveKeys& keys, float* sizes) {
    Chunk sample[kHeld];
    load_sample(sample, values, keys);
    SHARED alignas(16) float octaves[kDim], live[kDim];
    average(values, sample, live, [](float x, int) { return absolute(x) > kTiny ? 1.0f : 0.0f; });
    average(values, sample, octaves,
            [](float x, int) { return absolute(x) > kTiny ? binary_logarithm(absolute(x)) : 0; });
    if (const int channel = thread_index(); channel < kDim) {
      float all_octaves = 0, all_live = 0;
      UNROLL for (int c = 0; c < kDim; ++c) all_octaves += octaves[c], all_live += live[c];
      // With nothing to go by, the size is infinite and the channel's peak takes its place.
      const float least = all_live > 0 ? all_octaves / all_live + WarpFast::kLeastOctaves : 128;
      sizes[channel] = power_of_two(maximum(octaves[channel] / live[channel], least));
    }
  }

  static DEVICE void profile(const Rows& rows, const Chunk (&sample)[kHeld],
                             const ChannelConstants& centre, int channels, Profile<kDim>& result) {
    SHARED alignas(16) float magnitude[kDim];
    average(rows, sample, magnitude, [&](float x, int c) { return absolute(x - centre.of[c]); });
    if (const int channel = thread_index(); channel < kDim) {
      const float weight = 1.0f / channels;
      float size = 0;
      UNROLL for (int c = 0; c < kDim; ++c) size += magnitude[c] * weight;
      const bool is_live = size > kTiny;
      result.share[channel] = is_live ? maximum(magnitude[channel] / size, kLeastShare) : 1;
      if (channel == 0) result.size = is_live ? size : 1;
    }
  }

  // Entries that are not finite count as zero, or one query's NaN would reach its whole group.
  template <class Term>
  static DEVICE void average(const Rows& rows, const Chunk (&sample)[kHeld], float* result,
                             Term term) {
    float sum[kChunkChannels] = {};
    UNROLL for (int i = 0; i < kHeld; ++i) {
      float x[kChunkChannels];
      Chunk chunk = sample[i];
      pin_if_eager(chunk.pair), pin_if_eager(sum);
      rows.unpack({chunk}, x);
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        sum[c] = multiply_add(term(is_finite(x[c]) ? x[c] : 0, c), 1.0f / kSampleRows, sum[c]);
      }
    }
    reduce_rows(sum, result, [](float a, float b) { return a + b; });
  }

  static DEVICE void scan(const Rows& rows, const LiveKeys& live, int part, int parts,
                          float* result) {
    Chunk peak = {};  // magnitudes order as their bits do, with NaN on top
    for (int first = part * kSampleRows; first < rows.count(); first += parts * kSampleRows) {
      Chunk chunks[kHeld];
      rows.load(chunks,
                [&](int i) { return Position{live.any_row(first + held_row(i)), held_channel()}; });
      UNROLL for (int i = 0; i < 4 * kHeld; ++i) {
        uint32_t& pair = peak.pair[i % 4];
        pair = maximum_int16x2(pair, chunks[i / 4].pair[i % 4] & 0x7fff7fff);
      }
    }
    float held[kChunkChannels];
    rows.unpack({peak}, held);
    reduce_rows(held, result, [](float a, float b) { return maximum_or_nan(a, b); });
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
