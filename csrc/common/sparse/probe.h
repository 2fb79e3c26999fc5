// Measuring the error that each tier would leave, on sampled queries, called probes. A probe is
// computed against every key, but for only 8 channels of V. Each 16 probes take other channels.
#pragma once
#include "common/schedule/live_keys.h"
#include "common/sparse/scan.h"

namespace sageattn {

// Any 16 sampled probes, and the first 64, are spread over all of the queries.
DEVICE int place_of_probe(const Params& params, int in_round, int probe) {
  if (!is_suspect(params.selection, probe)) {
    return sampled_rank(probe % 16 * 16 + probe / 16 % 4 * 4 + probe / 64, params.q.rows);
  }
  const int offset = suspects_of(params, in_round)[probe / 2] & low_bits(kSuspectOffsetBits);
  return minimum(probe / 2 * ceil_div(params.q.rows, kSuspects) + offset, params.q.rows - 1);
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
          const int place = place_of_probe(params, part.in_round, work.first_query + row);
          return query_row(params, work.batch, work.head, place);
        });
    SHARED Values values[kScanWarps];
    const LiveKeys live(params, work.batch, work.kv_head % params.kv_heads);
    const auto row_in = [&](int tile) {
      static_assert(kScanThreads == kTileKeys);
      return live.row(minimum(tile, part.end_tile - 1) * kTileKeys + thread_index());
    };
    Chunk next[kScanWarps];
    load_values(next, params, work, row_in(part.first_tile));
    int next_row = row_in(part.first_tile + 1);
    scanner.for_each_tile(part.first_tile, part.end_tile, [&](int tile, const TileScores& scores) {
      share(values, next, params.v);
      load_values(next, params, work, next_row);
      next_row = row_in(tile + 2);
      const auto result_of = [&](int row) -> ProbedTile& {
        return tiles_of_probe(params, part.in_round, work.first_query + lane_row(row))[tile];
      };
      // A mean key's score is the mean of its keys' scores.
      float of_pools[kLaneRows][kTilePools] = {};
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        UNROLL for (int n = 0; n < kTileColumns; ++n) {
          of_pools[row][n / kPoolColumns] += scores[element(row, n)];
        }
        UNROLL for (float& sum : of_pools[row]) sum = row_sum(sum) * (1.0f / kPoolKeys);
      }
      const Values& own = values[thread_index() / kWarpLanes];
      attend(
          own, [&](int row, int n) { return scores[element(row, n)]; },
          [&](int row) -> PartialResult& { return result_of(row).of[0]; });
      attend(
          own, [&](int row, int n) { return of_pools[row][n / kPoolColumns]; },
          [&](int row) -> PartialResult& { return result_of(row).of[1]; });
    });
  }

 private:
  using Values = uint16_t[kChunkChannels][kTileKeys + 8];  // bfloat16. The 8 spread the banks.
  static constexpr int kPoolColumns = kTileColumns / kTilePools;

  // A thread loads one key's channels for all of the warps.
  static DEVICE void load_values(Chunk (&chunks)[kScanWarps], const Params& params,
                                 const Work& work, int row) {
    const uint32_t first_slab = work.first_query / kScannedQueries * kScanWarps;
    const uint32_t count = ceil_div(params.v.channels, kChunkChannels);
    key_rows(params, params.v, work.batch, work.kv_head % params.kv_heads)
        .load(chunks, [&](int warp) {
          const uint32_t chunk = (first_slab + warp) * (kDim > 128 ? 2 : 1) % count;
          return Position{row, int(chunk * kChunkChannels)};
        });
  }

  static DEVICE void share(Values (&values)[kScanWarps], const Chunk (&chunks)[kScanWarps],
                           const Tensor& v) {
    UNROLL for (int warp = 0; warp < kScanWarps; ++warp) {
      float x[kChunkChannels];
      unpack(v, {chunks[warp]}, x);
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        values[warp][c][thread_index()] = as_bits(x[c]) >> 16;
      }
    }
    sync_block();
  }

  // Attention over one tile. score_of() takes one of the lane's rows and columns.
  template <class ScoreOf, class ResultOf>
  static DEVICE void attend(const Values& values, ScoreOf score_of, ResultOf result_of) {
    end_scheduling_window();
    float top[kLaneRows], total[kLaneRows] = {}, sums[kProductResults] = {};
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      top[row] = kLowestFloat;
      UNROLL for (int n = 0; n < kTileColumns; ++n) top[row] = maximum(top[row], score_of(row, n));
      top[row] = row_maximum(top[row]);
    }
    constexpr int kPairs = 8 / kRowLanes;  // of a lane, in one row of a product of 16 keys
    const uint16_t* of_channel = values[Mma::own_b_row() % kChunkChannels] + first_column();
    UNROLL for (int first = 0; first < kTileColumns; first += 2 * kPairs) {
      uint32_t p[kLaneRows * kPairs], own[kPairs], a[Mma::kARegisters], b[Mma::kBRegisters];
      UNROLL for (int i = 0; i < kLaneRows * kPairs; ++i) {
        const int row = i % kLaneRows, n = first + i / kLaneRows * 2;
        const float low = power_of_two(score_of(row, n) - top[row]);
        const float high = power_of_two(score_of(row, n + 1) - top[row]);
        p[i] = pack_pair<Number::kBfloat16>(low, high), total[row] += low + high;
        own[i / kLaneRows] = *reinterpret_cast<const uint32_t*>(of_channel + column_after_first(n));
      }
      Mma::template from_results<2>(a, p), Mma::b_from_own(b, own);
      Mma::template multiply<Number::kBfloat16>(sums, a, b, sums);
    }
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float whole = row_sum(total[row]), weight = reciprocal(whole);
      PartialResult& result = result_of(row);
      if (lane_in_row() == 0) result.log2_mass = top[row] + binary_logarithm(whole);
      UNROLL for (int n = 0; n < kProductColumns / kRowLanes; n += 2) {
        const int channel = first_column() + column_after_first(n);
        if (channel >= kChunkChannels) continue;
        result.pairs[channel / 2] =
            pack_bfloat16(sums[element(row, n)] * weight, sums[element(row, n + 1)] * weight);
      }
    }
  }
};

// The kernel that adds up a probe's tiles. A thread block takes one probe, and lane i finds its
// output if tiers up to i are computed. The last lane computes them all, and so has the true
// output.
//
// A tile that a mask cuts into is always computed, and the prober knows no masks, so it is left
// out.
class Judge {
 public:
  static DEVICE void run(const Params& params) {
    static_assert(kTiers == kWarpLanes);
    const Selection& selection = params.selection;
    const int in_round = block_index() / selection.probes, probe = block_index() % selection.probes;
    const int block = place_of_probe(params, in_round, probe) / selection.block_queries;
    const Work work = work_in_round(params, in_round, block * selection.block_queries);
    if (is_diffuse(params, work.kv_head)) return;

    SHARED Sums of_warps[kQuantizerWarps][kTiers];
    SHARED float of_pools[kQuantizerWarps];
    const int warp = from_first_lane(thread_index() / kWarpLanes);
    Mass pools;
    of_warps[warp][lane_index()] =
        add_tiles(params, work, tiles_of_probe(params, in_round, probe), warp, pools);
    of_pools[warp] = pools.log2_of_warp();
    sync_block();
    if (warp != 0) return;
    Sums all = Sums::none();
    pools = {};
    UNROLL for (int i = 0; i < kQuantizerWarps; ++i) {
      const Sums& of_warp = of_warps[i][lane_index()];
      all.raise(of_warp.top), all.add(of_warp), pools.add(of_pools[i]);
    }

    float error = 0, size = 0;
    UNROLL for (float each : all.of) {
      const float out = all.total == 0 ? 0 : each * reciprocal(all.total);
      error += absolute(out - from_common_lane(out, kTiers - 1)), size += absolute(out);
    }
    Verdict& verdict = selection.verdicts[block_index()];
    verdict.of[lane_index()] = lane_index() == kTiers - 1 ? size : error;
    if (lane_index() != kTiers - 1) return;
    const float share = pools.sum * reciprocal(all.total);
    verdict.log2_shown = all.total == 0 ? 0 : pools.top - all.top + binary_logarithm(share);
  }

 private:
  // Weights and weighted values, in units of 2^top.
  struct Sums {
    float top, total, of[kChunkChannels];

    static DEVICE Sums none() { return {kLowestFloat}; }
    static DEVICE Sums of_part(const PartialResult& part) {
      Sums sums = {part.log2_mass, 1};
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        sums.of[c] = bfloat16_to_float(part.pairs[c / 2] >> c % 2 * 16);
      }
      return sums;
    }
    DEVICE void raise(float to) {
      Sums raised = {maximum(top, to)};
      raised.add(*this), *this = raised;
    }
    DEVICE void add(const Sums& lower) {
      const float weight = power_of_two(lower.top - top);
      total = multiply_add(weight, lower.total, total);
      UNROLL for (int c = 0; c < kChunkChannels; ++c) of[c] =
          multiply_add(weight, lower.of[c], of[c]);
    }
  };

  // The warps take turns with runs of tiles. `pools` gets the mass of the lane's own tiles' pools.
  static DEVICE Sums add_tiles(const Params& params, const Work& work, const ProbedTile* tiles,
                               int warp, Mass& pools) {
    constexpr int kHeld = 8, kAbsent = -1;
    const KeyBlocks blocks(params, work, params.selection.block_queries);
    const uint8_t* tiers = tiers_of(params, work);
    Sums sums = Sums::none();
    NO_UNROLL for (int first = warp * kWarpLanes; first < params.key_tiles;
                   first += kQuantizerThreads) {
      const int own = first + lane_index();
      const bool is_whole = blocks.seen_at(params, own).is_whole();
      const int own_tier = is_whole ? minimum(tiers[own], kTiers - 1) : kAbsent;
      if (is_whole) pools.add(tiles[own].of[1].log2_mass);
      NO_UNROLL for (int lane = 0; lane < kWarpLanes; lane += kHeld) {
        PartialResult parts[kHeld];
        float top = kLowestFloat;
        UNROLL for (int i = 0; i < kHeld; ++i) {
          const int tier = from_lane(own_tier, lane + i);
          parts[i] = {{}, minus_infinity()};
          if (tier != kAbsent) parts[i] = tiles[first + lane + i].of[tier > int(lane_index())];
          top = maximum(top, parts[i].log2_mass);
        }
        sums.raise(top);
        UNROLL for (const PartialResult& part : parts) sums.add(Sums::of_part(part));
      }
    }
    return sums;
  }
};

}  // namespace sageattn
