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
    SHARED alignas(16) Values values[kScanWarps];
    SHARED LiveKeys live;  // to spare registers
    if (thread_index() == 0) live = {params, work.batch, work.kv_head % params.kv_heads};
    sync_block();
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

}  // namespace sageattn
