// The kernel that takes the mean of each block of queries, and of each tile's values.
#pragma once
#include "common/schedule/live_keys.h"

namespace sageattn {

template <int kDim>
class Pooler {
 public:
  static DEVICE void run(const Params& params) {
    const Selection& selection = params.selection;
    const int query_blocks = selection.query_blocks, channel = thread_index();
    const int tile = block_index() - params.batch * params.query_heads * query_blocks;
    if (tile >= 0) {
      const int batch = tile / params.key_tiles / params.kv_heads;
      const int head = tile / params.key_tiles % params.kv_heads;
      const LiveKeys live(params, batch, head);
      const float mean = mean_of(key_rows(params, params.v, batch, head),
                                 {tile % params.key_tiles * kTileKeys, kTileKeys},
                                 [&](int key) { return live.row(key); });
      if (channel < kDim) selection.value_means[int64_t(tile) * kDim + channel] = mean;
    } else {
      const int index = block_index() / query_blocks;
      const int batch = index / params.query_heads, head = index % params.query_heads;
      const int first = block_index() % query_blocks * selection.block_queries;
      const float mean = mean_of(query_rows(params, params.q, batch, head),
                                 {first, minimum(selection.block_queries, params.q.rows - first)},
                                 [&](int place) { return query_row(params, batch, head, place); });
      const uint16_t bits = params.q.is_bfloat16 ? pack_bfloat16(mean, 0) : pack_float16(mean, 0);
      if (channel < kDim) selection.query_means[int64_t(block_index()) * kDim + channel] = bits;
    }
  }

 private:
  static constexpr int kRowThreads = kDim / kChunkChannels;
  static constexpr int kRowGroups = kQuantizerThreads / kRowThreads;
  static constexpr int kHeld = 4;

  // Thread c gets channel c.
  template <class RowOf>
  static DEVICE float mean_of(const Rows& rows, Span places, RowOf row_of) {
    const int group = thread_index() / kRowThreads;
    const int channel = thread_index() % kRowThreads * kChunkChannels;
    const float weight = 1.0f / places.count;
    float sum[kChunkChannels] = {};
    NO_UNROLL for (int first = group; first < places.count; first += kHeld * kRowGroups) {
      int own[kHeld];
      UNROLL for (int i = 0; i < kHeld; ++i) {
        const int place = first + i * kRowGroups;
        own[i] = place < places.count ? row_of(places.first + place) : kNoRow;
      }
      Chunk chunks[kHeld];
      rows.load(chunks, [&](int i) { return Position{own[i], channel}; });
      float x[kHeld * kChunkChannels];
      rows.unpack(chunks, x);
      UNROLL for (int i = 0; i < kHeld * kChunkChannels; ++i) {
        sum[i % kChunkChannels] = multiply_add(x[i], weight, sum[i % kChunkChannels]);
      }
    }
    SHARED float partial[kRowGroups][kDim];
    UNROLL for (int c = 0; c < kChunkChannels; ++c) partial[group][channel + c] = sum[c];
    sync_block();
    float mean = 0;
    UNROLL for (const auto& each : partial) mean += each[thread_index() % kDim];
    return mean;
  }
};

}  // namespace sageattn
