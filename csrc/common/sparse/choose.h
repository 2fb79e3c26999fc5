// The kernel that picks the last tier that a head computes, and tells the mainloop which tiles that
// leaves out. A warp takes one block of queries, and a thread block keeps to one head.
#pragma once
#include "common/sparse/scan.h"

namespace sageattn {

class Chooser {
 public:
  static DEVICE void run(const Params& params) {
    const Selection& selection = params.selection;
    const int groups = ceil_div(selection.query_blocks, kQuantizerWarps);
    const int in_round = block_index() / groups;
    const int block = block_index() % groups * kQuantizerWarps + thread_index() / kWarpLanes;
    const Work work = work_in_round(params, in_round, block * selection.block_queries);
    const int last_tier = selection.probes ? pick_tier(params, work, in_round) : 0;
    if (block >= selection.query_blocks) return;

    const KeyBlocks blocks(params, work, selection.block_queries);
    const int64_t index = sparse_block_of(params, work, selection.block_queries);
    const uint8_t* tiers = tiers_of(params, work);
    const int tail_tiles = count_tail_tiles(params);
    NO_UNROLL for (int word = 0; word < tail_tiles; ++word) {
      const int tile = word * kTailTiles + lane_index();
      const KeyBlock seen = blocks.seen_at(params, tile);
      const bool is_estimated = seen.is_whole() && minimum(tiers[tile], kTiers - 1) > last_tier;
      const uint32_t estimated = lanes_where(is_estimated);
      if (lane_index() == 0) selection.estimated[index * tail_tiles + word] = estimated;
      const Choice choice = is_estimated    ? Choice::kEstimated
                            : seen.exists() ? Choice::kComputed
                                            : Choice::kHidden;
      if (tile < params.key_tiles) selection.chosen[index * params.key_tiles + tile] = choice;
    }
  }

 private:
  static DEVICE int pick_tier(const Params& params, const Work& work, int in_round) {
    const Selection& selection = params.selection;
    HeadPlan& plan = selection.head_plans[selection.first_head + in_round];
    const Errors errors =
        is_diffuse(params, work.kv_head) ? Errors{} : measure(selection, in_round);
    if (selection.reuses_plan) {
      const int last_tier = maximum(float(first_tier_within(errors, plan.limits)), plan.last_tier);
      return plan.block_queries == selection.block_queries ? last_tier : kTiers;
    }

    const float budget = selection.rules[work.head].max_error;
    const Errors of_budget = {budget, kRowBudgets * budget};
    const int last_tier = is_finite(budget) ? first_tier_within(errors, of_budget) : 0;
    if (work.first_query == 0 && lane_index() == 0) {
      // With no budget, a plan is stale once it does much worse than tier 0 does now.
      const Errors when_stale = {kStaleFactor * errors.of_head + kStaleError,
                                 kStaleFactor * errors.of_row + kStaleError * kRowBudgets};
      plan = {is_finite(budget) ? of_budget : when_stale, float(last_tier),
              float(selection.block_queries)};
    }
    return last_tier;
  }

  // All later ones are within them too. The very last is the truth itself.
  static DEVICE int first_tier_within(Errors errors, Errors limits) {
    const bool is_within = errors.of_head <= limits.of_head && errors.of_row <= limits.of_row;
    return warp_maximum(is_within || lane_index() == kTiers - 1 ? 0 : lane_index() + 1);
  }

  // If the lane's tier is the last.
  static DEVICE Errors measure(const Selection& selection, int in_round) {
    struct Findings {
      float error, most_error, log2_shown;

      DEVICE void add(Findings other) {
        error += other.error, log2_shown += other.log2_shown;
        most_error = maximum(most_error, other.most_error);
      }
    };
    const int warp = thread_index() / kWarpLanes;
    const Verdict* verdicts = selection.verdicts + in_round * selection.probes;
    constexpr int kHeld = kFewProbes / kQuantizerWarps;
    Findings own = {};
    NO_UNROLL for (int first = warp * kHeld; first < selection.probes; first += kFewProbes) {
      UNROLL for (int i = 0; i < kHeld; ++i) {
        const Verdict& verdict = verdicts[first + i];
        const float error = verdict.of[lane_index()];
        const float share = error * reciprocal(verdict.of[kTiers - 1]);
        const bool is_sampled = !is_suspect(selection, first + i);  // suspects would skew a mean
        own.add({is_sampled ? error : 0, share, is_sampled ? verdict.log2_shown : 0});
      }
    }
    SHARED Findings of_warps[kQuantizerWarps][kTiers];
    of_warps[warp][lane_index()] = own;
    sync_block();
    Findings all = {};
    UNROLL for (const auto& of_warp : of_warps) all.add(of_warp[lane_index()]);
    const float size = from_common_lane(all.error, kTiers - 1);
    const int sampled = selection.probes == kProbes ? kProbes - kSuspects : selection.probes;
    const float blindness = kShownShare * power_of_two(all.log2_shown * -reciprocal(sampled));
    return {all.error == 0 ? 0 : all.error * reciprocal(size),
            all.most_error == 0 ? 0 : all.most_error * maximum(blindness, 1.0f)};
  }
};

}  // namespace sageattn
