// In self-attention a query may give most of its attention to the key of its own token. No pool
// reveals one such key, and a sample misses it if few queries lose theirs. So each is scored alone.
// The queries are the last tokens, as in a stream.
#pragma once
#include "common/schedule/live_keys.h"
#include "common/sparse/scan.h"

namespace sageattn {

DEVICE uint32_t* tiles_of_keys(const Params& params, int in_round) {
  return params.selection.tiles_of_keys + int64_t(in_round) * params.k.rows;
}

// By a whole grid. An order that is no permutation leaves some keys without a tile.
DEVICE void clear_tiles_of_keys(const Params& params) {
  if (params.selection.probes != kProbes) return;
  const int64_t count = int64_t(params.selection.round_heads) * params.k.rows;
  NO_UNROLL for (int64_t i = int64_t(block_index()) * kQuantizerThreads + thread_index(); i < count;
                 i += int64_t(block_count()) * kQuantizerThreads) {
    params.selection.tiles_of_keys[i] = 0;
  }
}

// A thread takes one key of each tile.
DEVICE void note_tiles_of_keys(const Params& params, const ScanPart& part) {
  static_assert(kScanThreads == kTileKeys);
  const int32_t* order = params.key_order + int64_t(part.work.kv_head) * params.k.rows;
  NO_UNROLL for (int tile = part.first_tile; tile < part.end_tile; ++tile) {
    const int place = tile * kTileKeys + thread_index();
    if (place >= params.k.rows) break;
    const uint32_t row = params.key_order ? order[place] : place;
    if (row < uint32_t(params.k.rows)) tiles_of_keys(params, part.in_round)[row] = tile;
  }
}

struct OwnKey {
  uint32_t tile;  // out of range if there is no such key
  float score;    // in log2 units, against centred keys
};

// The lanes of a row ask for the same place.
template <int kDim>
DEVICE OwnKey own_key(const Params& params, const Work& work, int in_round, int place) {
  const uint32_t query = query_row(params, work.batch, work.head, place);
  const bool exists = query < uint32_t(params.q.rows) && params.q.rows <= params.k.rows;
  const int key = exists ? query + params.k.rows - params.q.rows : kNoRow;
  const Rows queries = query_rows(params, params.q, work.batch, work.head);
  const Rows keys = key_rows(params, params.k, work.batch, work.kv_head % params.kv_heads);
  const float* centre = statistics_of<kDim>(params, work.kv_head).centre;

  constexpr int kHeld = 2, kStride = kRowLanes * kChunkChannels;
  float dot = 0;
  NO_UNROLL for (int first = lane_channel(0); first < kDim; first += kHeld * kStride) {
    Chunk of_query[kHeld], of_key[kHeld];
    queries.load(of_query, RunPattern<1, kStride>{{exists ? int(query) : kNoRow}, first});
    keys.load(of_key, RunPattern<1, kStride>{{key}, first});
    float q[kHeld][kChunkChannels], k[kHeld][kChunkChannels];
    queries.unpack(of_query, q[0]), keys.unpack(of_key, k[0]);
    UNROLL for (int i = 0; i < kHeld; ++i) {
      const ChannelConstants mean = constants_at(centre, first + i * kStride);
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        dot = multiply_add(q[i][c], k[i][c] - mean.of[c], dot);
      }
    }
  }
  return {exists ? tiles_of_keys(params, in_round)[key] : ~0u,
          row_sum(dot) * params.scale * kLog2E};
}

}  // namespace sageattn
