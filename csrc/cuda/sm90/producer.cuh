// The warp of the Hopper mainloop that claims work and streams its tiles into the ring. Consumers
// learn all else from a StageInfo, so only this warp knows how key blocks are chosen.
#pragma once
#include "abi/tiling.h"
#include "common/quantize/guard.h"
#include "cuda/sm90/feeds.cuh"

namespace sageattn {

template <int kDim, class Recipe, class Ring>
class Producer {
 public:
  static DEVICE void run(const Params& params, Ring& ring) {
    Cursor cursor;
    uint32_t turn = 0;
    for (int index = block_index();
         any_lane(uint32_t(index) < uint32_t(count_work(params, Ring::kQueries)));
         index = claim(params)) {
      const Work work = work_at<Ring::kQueries>(params, index);
      const bool has_queries =
          !any_lane(is_idle(params, work)) &&
          !(kIsExact<Recipe> && has_nothing_to_redo<Ring::kQueries>(params, work));
      if (has_queries) {
        if (params.k.rows <= kFewKeys && !params.slabs) prefetch_queries(params, work);
        post({work, {params, work, Ring::kQueries}}, ring, cursor, turn++);
      }
      await_earlier_kernels();  // for the tiles, and for the counter that claim() uses
      if (has_queries) stream_tiles(params, work, ring, cursor, ring.item(turn - 1));
    }
    post({{Ring::kNoWork}}, ring, cursor, turn);
  }

 private:
  using Cursor = typename Ring::Cursor;
  using Feed =
      std::conditional_t<kIsExact<Recipe>, HopperRowFeed<kDim, Ring>, HopperTileFeed<kDim, Ring>>;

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

  // The consumers would otherwise wait for this load in each such step.
  static DEVICE void post_runs(const Params& params, Ring& ring, Cursor cursor,
                               const typename Ring::Item& item, KeyBlock block) {
    if (const int warp = lane_index(); warp < Ring::kQueries / kWarpRows) {
      ring.visible_runs(cursor.next())[warp] = item.masker.visible_runs(params, block, warp);
    }
    sync_warp();
  }

  static DEVICE void stream_tiles(const Params& params, const Work& work, Ring& ring,
                                  Cursor& cursor, const typename Ring::Item& item) {
    if (lane_index() == 0) ring.blocks = {params, work, Ring::kQueries};
    sync_warp();
    const Feed feed(params, work, ring);

    // This warp shares a scheduler with consumers: each 30 instructions here cost a call 1%.
    KeyBlockWalk walk;
    KeyBlock last = KeyBlock::none(), block = walk.first(params, ring.blocks);
    NO_UNROLL while (any_lane(last.exists() || block.exists())) {
      const float k_scale = feed.k_scale(params, block);
      const KeyBlock next =
          any_lane(item.has_tripped) ? KeyBlock::none() : walk.next(params, ring.blocks);
      if (block.has(kHidesRuns)) post_runs(params, ring, cursor, item, block);
      ring.await_emptied(cursor);
      if (is_elected()) {
        ring.infos[cursor.stage] = {k_scale, next.exists() ? block : block.with(Ring::kIsLast)};
      }
      feed.fill(params, ring, cursor.stage, block, last);
      last = block, block = next, cursor = cursor.next();
    }
    sync_warp();
  }
};

}  // namespace sageattn
