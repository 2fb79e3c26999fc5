// The warp of the Hopper mainloop that moves one consumer's queries from the caller's tensor into
// an exchange, and its results back out. A consumer would stall on that memory.
//
// In an exchange each consumer lane's chunks lie a warp's width apart, so no bank is met twice.
#pragma once
#include "common/quantize/quantize.h"
#include "cuda/copy.cuh"
#include "cuda/sm90/ring.cuh"

namespace sageattn {

template <int kDim, class Ring>
class Porter {
  using Slices = RowSlices<kDim>;

 public:
  static DEVICE void run(const Params& params, Ring& ring, int group) {
    const int warp = group * kGroupWarps;
    NO_UNROLL for (uint32_t turn = 0;; ++turn) {
      Ring::item_posted().wait();
      const int stage = from_first_lane(ring.item(turn).exchange);
      const Work work = ring.item(turn).work_of(warp);
      const bool is_over = any_lane(work.batch == Ring::kNoWork);
      if (!is_over && !params.slabs) fetch_queries(params, work, ring.rows_at(stage, warp));
      Ring::queries_fetched(group).arrive();
      Ring::results_left(group).wait();
      publish_to_async_units();  // before the stores, which it would wait for
      if (turn > 0 && any_lane(ring.item(turn - 1).partial < 0)) {
        deliver_results(params, ring.item(turn - 1).work_of(warp), ring.rows_at(stage, warp));
      }
      if (is_over) return;
      // A share for each of four consumer threads.
      if (Ring::kExchangesInStage) ring.emptied[stage].arrive(kGroupWarps);
    }
  }

  // The other side: a consumer warp leaves its results, and takes its next queries.
  static DEVICE void swap(typename Slices::Raw& rows, Chunk* chunks) {
    Chunk* own = chunks + lane_index();
    typename Slices::Raw queries;
    UNROLL for (int i = 0; i < kLaneRows * kChunks; ++i) queries[i] = own[i * kWarpLanes];
    UNROLL for (int i = 0; i < kLaneRows * kChunks; ++i) {
      own[i * kWarpLanes] = rows[i];
      rows[i] = queries[i];
    }
  }

 private:
  static constexpr int kChunks = Slices::kChunks, kRowsAtOnce = kWarpLanes / kRowLanes;
  using RowPattern = RunPattern<1, kRowLanes * kChunkChannels>;

  static DEVICE void fetch_queries(const Params& params, const Work& work, Chunk* chunks) {
    const Rows queries = query_rows(params, params.q, work.batch, work.head);
    for_each_row(params, work, chunks, [&](const RowPattern& pattern, Chunk* own) {
      if (params.q.is_chunked) {
        queries.for_each_run<kChunks>(pattern, [&](int i, Position at, const uint16_t* address) {
          start_copy_or_clear(queries.holds(at), own + i * kWarpLanes, address);
        });
      } else {
        NO_UNROLL for (int i = 0; i < kChunks; ++i) {
          own[i * kWarpLanes] = queries.gather({pattern.rows[0], lane_channel(i)});
        }
      }
    });
    finish_copies();
  }

  static DEVICE void deliver_results(const Params& params, const Work& work, Chunk* chunks) {
    const Rows out = query_rows(params, params.out, work.batch, work.head);
    for_each_row(params, work, chunks, [&](const RowPattern& pattern, const Chunk* own) {
      out.store<kChunks>(pattern, [&](int i) { return own[i * kWarpLanes]; });
    });
  }

  // Calls visit(the lane's share of a row, its first chunk in the exchange) for 64 rows.
  template <class Visit>
  static DEVICE void for_each_row(const Params& params, const Work& work, Chunk* chunks,
                                  Visit visit) {
    int channel = lane_channel(0);
    pin(channel);  // so that a row's chunks share one address register
    const int lane = lane_index();
    NO_UNROLL for (int half = 0; half < kGroupRows; half += kWarpLanes) {
      const int rows = query_row(params, work.batch, work.head, work.first_query + half + lane);
      NO_UNROLL for (int first = 0; first < kWarpLanes; first += kRowsAtOnce) {
        visit(RowPattern{{from_lane(rows, first + lane / kRowLanes)}, channel},
              chunks + (half + first) * (kDim / kChunkChannels) + lane);
      }
    }
  }
};

}  // namespace sageattn
