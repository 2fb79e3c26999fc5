// The warp of the Hopper mainloop that claims work and streams its tiles into the ring. Consumers
// learn all else from a StageInfo, so only this warp knows how key blocks are chosen.
#pragma once
#include "abi/tiling.h"
#include "cuda/sm90/ring.cuh"

namespace sageattn {

template <int kDim, class Ring>
class Producer {
 public:
  static DEVICE void run(const Params& params, Ring& ring) {
    Cursor cursor;
    uint32_t turn = 0;
    for (int index = block_index();
         any_lane(uint32_t(index) < uint32_t(count_work(params, Ring::kQueries)));
         index = claim(params)) {
      const Work work = work_at<Ring::kQueries>(params, index);
      const bool has_queries = !any_lane(is_idle(params, work));
      if (has_queries) {
        if (params.k.rows <= kFewKeys && !params.slabs) prefetch_queries(params, work);
        post({work, {params, work}}, ring, cursor, turn++);
      }
      await_earlier_kernels();  // for the tiles, and for the counter that claim() uses
      if (has_queries) stream_tiles(params, work, ring, cursor);
    }
    post({{Ring::kNoWork}}, ring, cursor, turn);
  }

 private:
  using Cursor = typename Ring::Cursor;
  using Layout = typename Ring::Layout;

  static DEVICE int claim(const Params& params) {
    const int claimed = lane_index() == 0 ? atomicAdd(params.items_claimed, 1) : 0;
    return block_count() + from_first_lane(claimed);
  }

  // A short item frees the next one's exchange too late to hide a fetch from memory.
  static DEVICE void prefetch_queries(const Params& params, const Work& work) {
    const Rows queries = query_rows(params, params.q, work.batch, work.head);
    NO_UNROLL for (int place = lane_index(); place < Ring::kQueries; place += kWarpLanes) {
      queries.prefetch<kDim>(
          {query_row(params, work.batch, work.head, work.first_query + place), 0});
    }
  }

  static DEVICE void post(typename Ring::Item item, Ring& ring, Cursor& cursor, uint32_t turn) {
    item.exchange = cursor.stage;
    ring.await_emptied(cursor);
    if (is_elected()) {
      ring.item(turn) = item;
      ring.filled[cursor.stage].arrive();
    }
    Ring::item_posted().wait();
    cursor = cursor.next();
  }

  static DEVICE void stream_tiles(const Params& params, const Work& work, Ring& ring,
                                  Cursor& cursor) {
    if (lane_index() == 0) ring.blocks = {params, work, Ring::kQueries};
    sync_warp();
    const int first_tile = from_first_lane(first_tile_of(params, work.batch, work.kv_head));
    const auto tile_of = [&](KeyBlock block) {
      return params.tiles + int64_t(first_tile + block.tile()) * Layout::kBytes;
    };
    const float* v_channel_scales =
        statistics_of<kDim>(params, from_first_lane(work.kv_head)).v_channel_scale;

    KeyBlockWalk walk;
    KeyBlock last = KeyBlock::none(), block = walk.first(params, ring.blocks);
    NO_UNROLL while (any_lane(last.exists() || block.exists())) {
      const void* keys =
          block.exists() ? static_cast<const void*>(tile_of(block)) : v_channel_scales;
      const int key_bytes = block.exists() ? Layout::kKeyBytes : kDim * sizeof(float);
      const int value_bytes = last.exists() ? Layout::kValueBytes : 0;
      const float k_scale = params.k_scales[first_tile + block.tile()];
      const KeyBlock next = walk.next(params, ring.blocks);
      ring.await_emptied(cursor);
      if (is_elected()) {
        auto& stage = ring.stages[cursor.stage];
        Barrier& filled = ring.filled[cursor.stage];
        ring.infos[cursor.stage] = {k_scale, next.exists() ? block : block.with(Ring::kIsLast)};
        filled.arrive_expecting(key_bytes + value_bytes);
        filled.copy(stage.keys, keys, key_bytes);
        if (value_bytes) filled.copy(stage.values, tile_of(last) + Layout::kKeyBytes, value_bytes);
      }
      last = block, block = next, cursor = cursor.next();
    }
    sync_warp();
  }
};

}  // namespace sageattn
