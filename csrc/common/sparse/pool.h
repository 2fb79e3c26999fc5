// Taking means: of each pool of keys and of its values, and of each block of queries. A warp takes
// one.
#pragma once
#include "common/base/reduce.h"
#include "common/schedule/live_keys.h"
#include "common/sparse/own_key.h"

namespace sageattn {

template <int kDim>
class Pooler {
 public:
  // The kernel for the queries.
  static DEVICE void run(const Params& params) {
    clear_tiles_of_keys(params);
    const int block = block_index() * kQuantizerWarps + warp();
    if (block < count_mean_queries(params)) pool_queries(params, block);
  }

  // A thread block that has packed a tile does this next, while the rows are in its cache.
  static DEVICE void pool_tile(const Params& params) {
    static_assert(kQuantizerWarps == 2 * kTilePools);
    pool_keys(params, block_index() * kTilePools + warp() % kTilePools, warp() / kTilePools);
  }

 private:
  static constexpr int kRowLanes = kDim / kChunkChannels, kRowsAtOnce = kWarpLanes / kRowLanes;
  static constexpr int kHeld = 8;

  static DEVICE int warp() { return from_first_lane(thread_index() / kWarpLanes); }
  static DEVICE int channel() { return lane_index() % kRowLanes * kChunkChannels; }

  // A key that is not live counts as the centre of K, which packing turns into zeros.
  static DEVICE void pool_keys(const Params& params, int pool, bool takes_values) {
    const int pools = params.key_tiles * kTilePools, kv_head = pool / pools;
    const int batch = kv_head / params.kv_heads, head = kv_head % params.kv_heads;
    LiveKeys::Run run = LiveKeys(params, batch, head).run_from(pool % pools * kPoolKeys);
    if (is_diffuse(params, kv_head)) run.bits = 0;
    const Tensor& tensor = takes_values ? params.v : params.k;
    ChannelConstants mean = constants_at(statistics_of<kDim>(params, kv_head).centre, channel());
    const float share = takes_values ? 0 : (kPoolKeys - count_bits(run.bits)) * (1.0f / kPoolKeys);
    UNROLL for (float& each : mean.of) each *= share;
    add_mean(mean, key_rows(params, tensor, batch, head), kPoolKeys,
             [&](int i) { return run.row(i); });
    const Selection& selection = params.selection;
    store(mean, tensor, takes_values ? selection.value_pools : selection.key_pools, pool);
  }

  static DEVICE void pool_queries(const Params& params, int block) {
    const Selection& selection = params.selection;
    const int index = block / selection.query_blocks;
    const int batch = index / params.query_heads, head = index % params.query_heads;
    if (is_diffuse(params, index / (params.query_heads / params.kv_heads))) return;
    const int first = block % selection.query_blocks * selection.block_queries;
    const int count = minimum(selection.block_queries, params.q.rows - first);
    ChannelConstants mean = {};
    add_mean(mean, query_rows(params, params.q, batch, head), count,
             [&](int i) { return i < count ? query_row(params, batch, head, first + i) : kNoRow; });
    store(mean, params.q, selection.query_means, block);
  }

  template <class RowOf>
  static DEVICE void add_mean(ChannelConstants& mean, const Rows& rows, int count, RowOf row_of) {
    const float weight = reciprocal(count);
    float sum[kChunkChannels] = {};
    NO_UNROLL for (int first = 0; first < count; first += kHeld * kRowsAtOnce) {
      int own[kHeld];
      UNROLL for (int i = 0; i < kHeld; ++i) {
        own[i] = row_of(first + i * kRowsAtOnce + lane_index() / kRowLanes);
      }
      Chunk chunks[kHeld];
      rows.load(chunks, [&](int i) { return Position{own[i], channel()}; });
      float x[kHeld * kChunkChannels];
      rows.unpack(chunks, x);
      UNROLL for (int i = 0; i < kHeld * kChunkChannels; ++i) {
        sum[i % kChunkChannels] = multiply_add(x[i], weight, sum[i % kChunkChannels]);
      }
    }
    UNROLL for (int c = 0; c < kChunkChannels; ++c) {
      mean.of[c] += across_warp<kRowLanes>(sum[c], Add());
    }
  }

  static DEVICE void store(const ChannelConstants& mean, const Tensor& like, uint16_t* means,
                           int64_t row) {
    Chunk chunk[1];
    pack(like, mean.of, chunk);
    if (lane_index() < kRowLanes)
      *reinterpret_cast<Chunk*>(means + row * kDim + channel()) = *chunk;
  }
};

}  // namespace sageattn
