// The warp of the Hopper mainloop that claims work and streams its tiles into the ring. Consumers
// learn all else from a StageInfo, so only this warp knows how key blocks are chosen.
#pragma once
#include "abi/tiling.h"
#include "common/quantize/guard.h"
#include "cuda/sm90/bias.cuh"
#include "cuda/sm90/feeds.cuh"

namespace sageattn {

template <int kDim, class Recipe, class Ring>
class Producer {
 public:
  static DEVICE void run(const MappedParams& params, Ring& ring) {
    Cursor cursor;
    uint32_t turn = 0;
    for (int index = block_index();; index = claim(params)) {
      const Split& split = params.split;
      const int whole_items = count_work(params, Ring::kQueries) - split.items;
      if (any_lane(uint32_t(index) >= uint32_t(whole_items + split.items * split.parts))) break;
      const int16_t partial = maximum(index - whole_items, -1);
      const Work work = work_at<Ring::kQueries>(
          params, partial < 0 ? index : whole_items + uint32_t(partial) % split.items);
      const bool has_queries =
          !any_lane(is_idle(params, work)) &&
          !(kIsExact<Recipe> && has_nothing_to_redo<Ring::kQueries>(params, work));
      if (has_queries) {
        if (params.k.rows <= kShortItemKeys && !params.slabs) prefetch_queries(params, work);
        post({work, {params, work, Ring::kQueries}, partial}, ring, cursor, turn++);
      }
      await_earlier_kernels();  // for the tiles, and for the counter that claim() uses
      if (has_queries) stream_tiles(params, work, ring, cursor, ring.item(turn - 1));
    }
    post({{Ring::kNoWork}}, ring, cursor, turn);
  }

 private:
  static constexpr int kShortItemKeys = 1024;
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

  static DEVICE void stream_tiles(const MappedParams& params, const Work& work, Ring& ring,
                                  Cursor& cursor, typename Ring::Item& item) {
    if (lane_index() == 0) {
      ring.blocks = {params, work, Ring::kQueries};
      if (item.partial >= 0) {
        ring.blocks.keep_part(uint32_t(item.partial) / params.split.items, params.split.parts);
      }
    }
    sync_warp();
    const Feed feed(params, work, ring);
    KeyBlock last = KeyBlock::none();
    const auto send = [&](KeyBlock block, float k_scale, bool is_last) {
      ring.await_emptied(cursor);
      if (is_elected()) {
        ring.infos[cursor.stage] = {k_scale, is_last ? block.with(Ring::kIsLast) : block};
      }
      feed.fill(params, ring, cursor.stage, block, last);
      last = block, cursor = cursor.next();
    };

    // This warp shares a scheduler with consumers: each 30 instructions of a step cost a call 1%.
    // So the plain steps have a loop of their own.
    int step = from_first_lane(ring.blocks.first_step());
    if constexpr (!kIsExact<Recipe>) {
      const int end = from_first_lane(ring.blocks.end_of_plain_steps());
      NO_UNROLL for (; any_lane(step < end && !item.has_tripped); ++step) {
        const KeyBlock block(step, kSeen);
        send(block, feed.k_scale(params, block), false);
      }
    }

    KeyBlockWalk walk;
    KeyBlock block = walk.first_from(params, ring.blocks, step);
    if (is_elected()) item.sees_no_key = !block.has(kSeen);
    NO_UNROLL while (any_lane(last.exists() || block.exists())) {
      const float k_scale = feed.k_scale(params, block);
      const KeyBlock next =
          any_lane(item.has_tripped) ? KeyBlock::none() : walk.next(params, ring.blocks);
      if (block.has(kHidesRuns)) post_runs(params, ring, cursor, item, block);
      send(block, k_scale, !next.exists());
      if (Ring::kStagesBiases && StagedBias::comes_with(params, block)) {
        ring.await_emptied(cursor);
        if (is_elected()) {
          StagedBias::start_copy(params, item.work, block, ring.stages[cursor.stage].keys,
                                 ring.filled[cursor.stage]);
        }
        cursor = cursor.next();
      }
      block = next;
    }
    sync_warp();
  }
};

}  // namespace sageattn
