// The two kernels that find how much each block of queries wants each tile.
#pragma once
#include "common/sparse/own_key.h"

namespace sageattn {

DEVICE Demand* demands_of(const Params& params, int in_round, int block) {
  const int64_t row = in_round * params.selection.query_blocks + block;
  return params.selection.demands + row * params.key_tiles;
}

// Runs each block's mean query against every key. Unlike a mean key, that finds one high score
// among low ones. Here the queries are the mean ones.
template <int kDim, class Recipe, class Mma>
struct Scorer {
  static DEVICE void run(const Params& params) {
    const ScanPart part(params, params.q.rows);
    const Work& work = part.work;
    if (is_diffuse(params, work.kv_head)) return;
    if (params.selection.probes == kProbes && work.first_query < kScannedQueries) {
      note_tiles_of_keys(params, part);
    }
    const Scanner<kDim, Recipe, Mma> scanner(params, work,
                                             query_rows(params, params.q, work.batch, work.head),
                                             [&](int row) { return work.first_query + row; });
    scanner.for_each_tile(part.first_tile, part.end_tile, [&](int tile, const TileScores& scores) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        Mass mass;
        mass.raise(Mass::highest(scores, row)), mass.add_lower(scores, row);
        const Demand demand = {mass.log2_of_row(), 0};
        const int block = work.first_query + lane_row(row);
        if (lane_in_row() == 0 && block < params.q.rows) {
          demands_of(params, part.in_round, block)[tile] = demand;
        }
      }
    });
  }
};

// In a launch with a thread block for each tile of each KV head.
DEVICE void clear_suspects(const Params& params) {
  if (block_index() % params.key_tiles != 0) return;
  const int64_t count = params.query_heads / params.kv_heads * int64_t(kSuspects);
  uint32_t* suspects = params.selection.suspects + block_index() / params.key_tiles * count;
  NO_UNROLL for (int64_t i = thread_index(); i < count; i += kQuantizerThreads) suspects[i] = 0;
}

// Runs every query against the pools, to find those that are unlike the rest of their block. The
// first pass names suspects for the prober. Without a plan, a second pass finds each pool's share
// of a query's total, so that the ranker knows the tiles that such a query needs.
template <int kDim, class Recipe, class Mma>
class Scout {
 public:
  static DEVICE void run(const Params& params) {
    const int groups = ceil_div(params.q.rows, kScannedQueries), in_round = block_index() / groups;
    const int group = block_index() % groups, warp = thread_index() / kWarpLanes;
    const Work work = work_in_round(params, in_round, group * kScannedQueries + warp * kWarpRows);
    if (is_diffuse(params, work.kv_head)) return;
    const Scanner<kDim, Recipe, Mma> scanner(
        params, work, query_rows(params, params.q, work.batch, work.head),
        [&](int row) { return query_row(params, work.batch, work.head, work.first_query + row); });
    const int first = first_tail_tile(params, work.kv_head), end = first + count_tail_tiles(params);

    const int block = group * kScannedQueries / params.selection.block_queries;
    Demand* demands = demands_of(params, in_round, block);
    const bool has_plan = params.selection.reuses_plan;

    Mass masses[kLaneRows];
    int best_pools[kLaneRows] = {};
    scanner.for_each_tile(first, end, [&](int tail_tile, const TileScores& scores) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        const float highest = Mass::highest(scores, row);
        int column = 0;
        UNROLL for (int n = 1; n < kTileColumns; ++n) {
          if (scores[element(row, n)] == highest) column = column_after_first(n);
        }
        if (highest > masses[row].top) best_pools[row] = (tail_tile - first) * kTileKeys + column;
        masses[row].raise(highest);
      }
      if (has_plan) return;
      UNROLL for (int row = 0; row < kLaneRows; ++row) masses[row].add_lower(scores, row);
    });

    float log2_total[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const bool has_best = masses[row].top == row_maximum(masses[row].top);
      const int pool = across_row(has_best ? best_pools[row] + first_column() : 0, Maximum());
      const int tile = minimum(pool / kTilePools, params.key_tiles - 1);
      const int place = work.first_query + lane_row(row);
      const float of_row = masses[row].log2_of_row();
      log2_total[row] = place < params.q.rows ? of_row : -minus_infinity();
      if (lane_in_row() != 0 || place >= params.q.rows) continue;
      nominate(params, in_round, place,
               has_plan ? tiers_of(params, work)[tile] : 256 - 2 * demands[tile].mass);
    }
    if (has_plan) return;

    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const auto [tile, score] =
          own_key<kDim>(params, work, in_round, work.first_query + lane_row(row));
      const float share = minimum(power_of_two(score - log2_total[row] - kLog2PoolKeys), 1.0f);
      if (lane_in_row() != 0 || tile >= uint32_t(params.key_tiles)) continue;
      atomic_maximum(&demands[tile].most_share, share);
    }
    scanner.for_each_tile(first, end, [&](int tail_tile, const TileScores& scores) {
      const float share = power_of_two(highest_of_own_tile(scores, log2_total));
      const int tile = (tail_tile - first) * kTailTiles + lane_index();
      if (tile < params.key_tiles) atomic_maximum(&demands[tile].most_share, share);
    });
  }

 private:
  static DEVICE void nominate(const Params& params, int in_round, uint32_t place, float oddness) {
    const uint32_t run = ceil_div(params.q.rows, kSuspects);
    const uint32_t rank = minimum(maximum(oddness, 0.0f), 511.0f);
    atomic_maximum(suspects_of(params, in_round) + place / run,
                   rank << kSuspectOffsetBits | (place % run & low_bits(kSuspectOffsetBits)));
  }

  // The pools of one tile that a lane has side by side.
  static constexpr int kRun = kProductColumns / kRowLanes < kTilePools ? 2 : kTilePools;

  // Lane i gets the highest log2 share that any of the warp's rows gives a pool of the i-th tile.
  static DEVICE float highest_of_own_tile(const TileScores& scores,
                                          const float (&log2_total)[kLaneRows]) {
    SHARED float of_warps[kScanWarps][kWarpRows / kLaneRows][kTileKeys / kRun + 4];  // 4 for banks
    auto& of_runs = of_warps[thread_index() / kWarpLanes];
    UNROLL for (int first = 0; first < kTileColumns; first += kRun) {
      float highest = kLowestFloat;
      UNROLL for (int i = 0; i < kLaneRows * kRun; ++i) {
        const int row = i / kRun;
        highest = maximum(highest, scores[element(row, first + i % kRun)] - log2_total[row]);
      }
      of_runs[lane_row(0)][first_column() / kRun + column_after_first(first) / kRun] = highest;
    }
    sync_warp();
    float highest = kLowestFloat;
    UNROLL for (const auto& of_row : of_runs) {
      UNROLL for (int i = 0; i < kTilePools / kRun; ++i) {
        highest = maximum(highest, of_row[lane_index() * (kTilePools / kRun) + i]);
      }
    }
    return highest;
  }
};

}  // namespace sageattn
