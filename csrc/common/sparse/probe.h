// Measuring the error that each tier would leave, on sampled queries, called probes. A probe is
// computed against every key, but for only 8 channels of V. Each 16 probes take other channels.
#pragma once
#include "common/sparse/scan.h"

namespace sageattn {

// Any 16 probes, and the first 64, are spread over all of the queries.
DEVICE int place_of_probe(const Params& params, int probe) {
  return sampled_rank(probe % 16 * 16 + probe / 16 % 4 * 4 + probe / 64, params.q.rows);
}

DEVICE ProbedTile* tiles_of_probe(const Params& params, int in_round, int probe) {
  const int64_t row = in_round * params.selection.probes + probe;
  return params.selection.probed_tiles + row * params.key_tiles;
}

// The kernel that finds each probe's attention over each tile alone, in full and by its pools.
template <int kDim, class Recipe, class Mma>
class Prober {
 public:
  static DEVICE void run(const Params& params) {
    const ScanPart part(params, params.selection.probes);
    const Work& work = part.work;
    if (is_diffuse(params, work.kv_head)) return;
    const Scanner<kDim, Recipe, Mma> scanner(
        params, work, query_rows(params, params.q, work.batch, work.head), [&](int row) {
          const int place = place_of_probe(params, work.first_query + row);
          return query_row(params, work.batch, work.head, place);
        });
    SHARED Values values[kScanWarps];
    Chunk next[kScanWarps];
    load_values(next, params, work, part.first_tile);
    scanner.for_each_tile(part.first_tile, part.end_tile, [&](int tile, const TileScores& scores) {
      float x[kScanWarps][kChunkChannels];
      unpack(params.v, next, &x[0][0]);
      UNROLL for (int i = 0; i < kScanWarps * kChunkChannels; ++i) {
        values[i / 8][thread_index()].of[i % 8] = x[i / 8][i % 8];
      }
      sync_block();
      load_values(next, params, work, minimum(tile + 1, part.end_tile - 1));

      Sums in_full[kLaneRows], by_pools[kLaneRows];
      attend(scores, values[thread_index() / kWarpLanes], in_full, by_pools);
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        const ProbedTile result = {in_full[row].of_row(params), by_pools[row].of_row(params)};
        const int probe = work.first_query + lane_row(row);
        if (lane_in_row() == 0) tiles_of_probe(params, part.in_round, probe)[tile] = result;
      }
    });
  }

 private:
  using Values = ChannelConstants[kTileKeys];
  static constexpr int kPoolColumns = kTileColumns / kTilePools;

  // A lane's part of a softmax over one tile. All lanes of a row have the same `top`.
  struct Sums {
    float top = kLowestFloat, total = 0, of[kChunkChannels] = {};

    // For `keys` keys with this score, whose values add up to `value`.
    DEVICE void add(float score, int keys, const ChannelConstants& value) {
      const float weight = power_of_two(score - top);
      total = multiply_add(weight, keys, total);
      UNROLL for (int c = 0; c < kChunkChannels; ++c) of[c] =
          multiply_add(weight, value.of[c], of[c]);
    }
    DEVICE PartialResult of_row(const Params& params) {
      total = row_sum(total);
      UNROLL for (float& each : of) each = row_sum(each) * reciprocal(total);
      Chunk chunk[1];
      pack(params.v, of, chunk);
      const uint32_t* pairs = chunk->pair;
      return {{pairs[0], pairs[1], pairs[2], pairs[3]}, top + binary_logarithm(total)};
    }
  };

  // A thread loads one key's channels for all of the warps.
  static DEVICE void load_values(Chunk (&chunks)[kScanWarps], const Params& params,
                                 const Work& work, int tile) {
    static_assert(kScanThreads == kTileKeys);
    const int head = work.kv_head % params.kv_heads;
    const int row = LiveKeys(params, work.batch, head).row(tile * kTileKeys + thread_index());
    const uint32_t first_slab = work.first_query / kScannedQueries * kScanWarps;
    const uint32_t count = ceil_div(params.v.channels, kChunkChannels);
    key_rows(params, params.v, work.batch, head).load(chunks, [&](int warp) {
      const uint32_t chunk = (first_slab + warp) * (kDim > 128 ? 2 : 1) % count;
      return Position{row, int(chunk * kChunkChannels)};
    });
  }

  // A mean key's score is the mean of its keys' scores.
  static DEVICE void attend(const TileScores& scores, const Values& values,
                            Sums (&in_full)[kLaneRows], Sums (&by_pools)[kLaneRows]) {
    float of_pools[kLaneRows][kTilePools];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      in_full[row].top = row_maximum(Mass::highest(scores, row));
      UNROLL for (int pool = 0; pool < kTilePools; ++pool) {
        float sum = 0;
        UNROLL for (int n = 0; n < kPoolColumns; ++n) {
          sum += scores[element(row, pool * kPoolColumns + n)];
        }
        of_pools[row][pool] = row_sum(sum) * (1.0f / kPoolKeys);
        by_pools[row].top = maximum(by_pools[row].top, of_pools[row][pool]);
      }
    }
    UNROLL for (int pool = 0; pool < kTilePools; ++pool) {
      ChannelConstants of_pool = {};
      UNROLL for (int n = pool * kPoolColumns; n < (pool + 1) * kPoolColumns; ++n) {
        const ChannelConstants value = values[first_column() + column_after_first(n)];
        UNROLL for (int c = 0; c < kChunkChannels; ++c) of_pool.of[c] += value.of[c];
        UNROLL for (int row = 0; row < kLaneRows; ++row) {
          in_full[row].add(scores[element(row, n)], 1, value);
          pin_if_eager(in_full[row].of);
        }
        pin_if_eager(of_pool.of);
      }
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        by_pools[row].add(of_pools[row][pool], kPoolColumns, of_pool);
      }
      end_scheduling_window();
    }
  }
};

// The kernel that adds up a probe's tiles. A warp takes one probe, and lane i finds its output if
// tiers up to i are computed. The last lane computes them all, and so has the true output.
//
// A tile that a mask cuts into is always computed, and the prober knows no masks, so it is left
// out.
struct Judge {
  static DEVICE void run(const Params& params) {
    static_assert(kTiers == kWarpLanes);
    const Selection& selection = params.selection;
    const int index = block_index() * kQuantizerWarps + thread_index() / kWarpLanes;
    const int in_round = index / selection.probes, probe = index % selection.probes;
    const int block = place_of_probe(params, probe) / selection.block_queries;
    const Work work = work_in_round(params, in_round, block * selection.block_queries);
    if (is_diffuse(params, work.kv_head)) return;
    const KeyBlocks blocks(params, work, selection.block_queries);
    const uint8_t* tiers = tiers_of(params, work);
    const ProbedTile* tiles = tiles_of_probe(params, in_round, probe);

    constexpr int kHeld = 8, kAbsent = -1;
    float top = kLowestFloat, total = 0, sum[kChunkChannels] = {};
    NO_UNROLL for (int first = 0; first < params.key_tiles; first += kWarpLanes) {
      const int own = first + lane_index();
      const bool is_whole = blocks.seen_at(params, own).is_whole();
      const int own_tier = is_whole ? minimum(tiers[own], kTiers - 1) : kAbsent;
      NO_UNROLL for (int lane = 0; lane < kWarpLanes; lane += kHeld) {
        Chunk chunks[kHeld];
        float log2_mass[kHeld], raised = top;
        UNROLL for (int i = 0; i < kHeld; ++i) {
          const int tier = from_lane(own_tier, lane + i);
          PartialResult part = {{}, minus_infinity()};
          if (tier != kAbsent) part = tiles[first + lane + i].of[tier > int(lane_index())];
          chunks[i] = {{part.pairs[0], part.pairs[1], part.pairs[2], part.pairs[3]}};
          log2_mass[i] = part.log2_mass, raised = maximum(raised, part.log2_mass);
        }
        const float factor = power_of_two(top - raised);
        top = raised, total *= factor;
        UNROLL for (float& each : sum) each *= factor;
        float x[kHeld][kChunkChannels];
        unpack(params.v, chunks, &x[0][0]);
        UNROLL for (int i = 0; i < kHeld; ++i) {
          const float weight = power_of_two(log2_mass[i] - top);
          total += weight;
          UNROLL for (int c = 0; c < kChunkChannels; ++c) sum[c] =
              multiply_add(weight, x[i][c], sum[c]);
        }
      }
    }

    float error = 0, size = 0;
    UNROLL for (float each : sum) {
      const float out = total == 0 ? 0 : each * reciprocal(total);
      error += absolute(out - from_common_lane(out, kTiers - 1)), size += absolute(out);
    }
    selection.verdicts[index].of[lane_index()] = lane_index() == kTiers - 1 ? size : error;
  }
};

}  // namespace sageattn
