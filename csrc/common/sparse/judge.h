// The kernel that adds up a probe's tiles. A thread block takes one probe, and lane i finds its
// output if tiers up to i are computed. The last lane computes them all, which is the true output.
//
// The prober knows no masks. A tile that a mask cuts into is always computed, and takes no part.
#pragma once
#include "common/sparse/probe.h"

namespace sageattn {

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
    const float log2_of_pools = pools.log2_of_warp();
    if (lane_index() == 0) of_pools[warp] = log2_of_pools;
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
