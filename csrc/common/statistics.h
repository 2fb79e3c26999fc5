// The first kernel: per KV head and channel, K's centre, the balance of Q against K, and V's peak.
//
// Softmax is the same for any centre and balance, so a sample of rows supplies them.
// V's peak bounds a conversion, so it takes every row.
#pragma once
#include "common/recipe.h"
#include "common/rows.h"
#include "common/tiles.h"

namespace sageattn {

template <int kDim>
class Statistics {
 public:
  // Each KV head has one thread block for its sample, and value_parts for V.
  static DEVICE void run(const Params& params) {
    const int kv_head = block_index() / (params.value_parts + 1);
    const int part = block_index() % (params.value_parts + 1);
    const int batch = kv_head / params.kv_heads, head = kv_head % params.kv_heads;
    auto& result = statistics_of<kDim>(params, kv_head);
    if (block_index() == 0 && thread_index() == 0) *params.items_claimed = 0;
    if (part == 0) {
      centre_and_balance(params, batch, head, result);
    } else {
      value_peak(params, Rows(params.v, batch, head), part - 1, result.value_peak[part - 1]);
    }
  }

 private:
  // The block holds kSampleRows rows at a time; a thread holds one chunk of kHeld of them.
  static constexpr int kRowThreads = kDim / kChunkChannels;
  static constexpr int kRowGroups = kQuantizerThreads / kRowThreads;
  static constexpr int kHeld = kSampleRows / kRowGroups;

  static DEVICE int held_row(int i) { return i * kRowGroups + thread_index() / kRowThreads; }
  static DEVICE int held_channel() { return thread_index() % kRowThreads * kChunkChannels; }

  static DEVICE void centre_and_balance(const Params& params, int batch, int head,
                                        HeadStatistics<kDim>& result) {
    const int group = params.query_heads / params.kv_heads;
    const Rows queries(params.q, batch, head * group), keys(params.k, batch, head);
    SHARED alignas(16) float centre[kDim], query_magnitude[kDim], key_magnitude[kDim];

    Chunk sample[kHeld];
    queries.load(sample, [&](int i) {
      return Position{sampled_row(held_row(i), params.q.rows), held_channel(), held_row(i) % group};
    });
    average(queries, sample, query_magnitude, [](float x, int) { return absolute(x); });
    keys.load(sample, [&](int i) {
      return Position{sampled_row(held_row(i), params.k.rows), held_channel()};
    });
    average(keys, sample, centre, [](float x, int) { return x; });
    const ChannelConstants held_centre = constants_at(centre, held_channel());
    average(keys, sample, key_magnitude,
            [&](float x, int c) { return absolute(x - held_centre.of[c]); });

    if (const int channel = thread_index(); channel < kDim) {
      const Profile q = profile(query_magnitude, channel, params.q.channels);
      const Profile k = profile(key_magnitude, channel, params.q.channels);
      const float balance = rotation_sign(channel) * k.size * square_root(k.share / q.share);
      result.centre[channel] = centre[channel];
      result.query_gain[channel] = balance;
      result.key_gain[channel] = 1 / balance;
      result.gained_centre[channel] = centre[channel] / balance;
    }
  }

  // One row from each 256th of the sequence, jittered so as not to beat with a video's frame size.
  static DEVICE int sampled_row(int index, int rows) {
    return int64_t(index * 256 + (index * 157 + 128) % 256) * rows >> 16;
  }

  static DEVICE float rotation_sign(int channel) {
    const uint32_t mixed = (channel + 1) * 0x9E3779B1u;
    return (mixed ^ mixed >> 15) * 0x2C1B3C6Du >> 31 ? -1 : 1;
  }

  // A channel's magnitude is share * size. The floor on the share bounds the harm done when the
  // sample misses a channel's only large entries. All zeros count as all ones.
  struct Profile {
    float share, size;
  };
  static DEVICE Profile profile(const float* magnitude, int channel, int channels) {
    const float weight = 1.0f / channels;
    float size = 0;
    UNROLL for (int c = 0; c < kDim; ++c) size += magnitude[c] * weight;
    if (size <= kTiny) return {1, 1};
    return {maximum(magnitude[channel] / size, 1.0f / 128), size};
  }

  // Entries that are not finite count as zero, or one query's NaN would reach its whole group.
  template <class Term>
  static DEVICE void average(const Rows& rows, const Chunk (&sample)[kHeld], float* result,
                             Term term) {
    float sum[kChunkChannels] = {};
    UNROLL for (const Chunk& chunk : sample) {
      float x[kChunkChannels];
      rows.unpack({chunk}, x);
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        sum[c] = multiply_add(term(is_finite(x[c]) ? x[c] : 0, c), 1.0f / kSampleRows, sum[c]);
      }
    }
    reduce_rows(sum, result, [](float a, float b) { return a + b; });
  }

  static DEVICE void value_peak(const Params& params, const Rows& values, int part, float* result) {
    Chunk peak = {};  // magnitudes order as their bits do, with NaN on top
    for (int first = part * kSampleRows; first < params.v.rows;
         first += params.value_parts * kSampleRows) {
      Chunk chunks[kHeld];
      values.load(chunks, [&](int i) { return Position{first + held_row(i), held_channel()}; });
      UNROLL for (const Chunk& chunk : chunks) {
        UNROLL for (int i = 0; i < 4; ++i) {
          peak.pair[i] = maximum_int16x2(peak.pair[i], chunk.pair[i] & 0x7fff7fff);
        }
      }
    }
    float held[kChunkChannels];
    values.unpack({peak}, held);
    reduce_rows(held, result, [](float a, float b) { return maximum_or_nan(a, b); });
  }

  // Combines the threads that hold the same channels, in a fixed order.
  template <class Combine>
  static DEVICE void reduce_rows(const float (&held)[kChunkChannels], float* result,
                                 Combine combine) {
    SHARED alignas(16) float partial[kRowGroups][kDim];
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
};

}  // namespace sageattn
