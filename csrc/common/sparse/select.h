// The kernel that chooses each query block's tiles by their weights, and estimates the rest.
// A warp takes one block of queries, and a lane every 32nd tile.
#pragma once
#include "common/base/reduce.h"
#include "common/schedule/blocks.h"

namespace sageattn {

template <int kDim>
class Selector {
 public:
  static DEVICE void run(const Params& params) {
    const int query_blocks = params.selection.query_blocks;
    const int in_round = block_index() * kQuantizerWarps + thread_index() / kWarpLanes;
    if (in_round >= params.selection.round_heads * query_blocks) return;
    Selector(params, in_round, params.selection.first_head * query_blocks + in_round).select();
  }

 private:
  // In place of its share, for a tile that is not up for choice.
  static constexpr float kHidden = -1, kForced = -2;

  struct Amount {
    int count = 0;
    float share = 0;

    DEVICE void add(float of_tile) { ++count, share += of_tile; }
    DEVICE Amount of_warp() const { return {warp_sum(count), across_warp(share, Add())}; }
  };

  DEVICE Selector(const Params& params, int in_round, int block)
      : params_(params),
        block_(block),
        shares_(params.selection.weights + int64_t(in_round) * params.key_tiles) {
    const int query_blocks = params.selection.query_blocks, index = block / query_blocks;
    work_ = {index / params.query_heads, index % params.query_heads,
             index / (params.query_heads / params.kv_heads),
             block % query_blocks * params.selection.block_queries};
  }

  DEVICE void select() {
    find_shares();
    const Rule rule = params_.selection.rules[work_.head];
    const int count = maximum(int(rule.topk * seen_ + 0.5f), 1) - forced_.count;
    const float share = rule.cdf >= 1 ? -minus_infinity() : rule.cdf * whole_.share - forced_.share;

    // The highest threshold that is enough. Shares are at most 1, and order as their bits do.
    uint32_t bits = 0;
    NO_UNROLL for (uint32_t bit = 1 << 29; bit > 0; bit /= 2) {
      const Amount kept = at_least(as_float(bits | bit));
      if (kept.count >= count && kept.share >= share) bits |= bit;
    }
    const Amount above = at_least(as_float(bits + 1));
    const float ties = maximum(float(count - above.count), (share - above.share) / as_float(bits));
    choose(as_float(bits), ties, rule.floor * whole_.share / whole_.count);
  }

  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    for (int tile = lane_index(); tile < params_.key_tiles; tile += kWarpLanes) visit(tile);
  }

  // Turns log2 weights into shares of the heaviest tile's. Only a tile that every row sees whole
  // has a weight that means something.
  DEVICE void find_shares() {
    const Selection& selection = params_.selection;
    const KeyBlocks blocks(params_, work_, selection.block_queries);
    const auto is_whole = [&](KeyBlock block, float weight) {
      return block.exists() && !block.has(kNeedsMask) && is_finite(weight);
    };
    for_each_tile([&](int tile) {
      if (is_whole(blocks.seen_at(params_, tile), shares_[tile]))
        max_weight_ = maximum(max_weight_, shares_[tile]);
    });
    max_weight_ = across_warp(max_weight_, Maximum());

    // Under a causal mask, the keys nearest to the block's first rows lie in the last whole tile.
    // The mean query underrates that tile, so it is always computed.
    const int first_row_end = Band(params_, work_.batch).end(work_.first_query);
    const int recent_tile = first_row_end < params_.k.rows ? first_row_end / kTileKeys - 1 : -1;
    const bool takes_all = selection.pinned_queries && selection.pinned_queries[block_];
    for_each_tile([&](int tile) {
      const KeyBlock block = blocks.seen_at(params_, tile);
      const bool has_share = is_whole(block, shares_[tile]);
      const float share = has_share ? power_of_two(shares_[tile] - max_weight_) : 0;
      const bool is_pinned =
          selection.pinned_keys && selection.pinned_keys[work_.kv_head * params_.key_tiles + tile];
      const bool is_forced =
          block.exists() && (!has_share || takes_all || is_pinned || tile == recent_tile);
      seen_ += block.exists();
      if (has_share) whole_.add(share);
      if (is_forced) forced_.add(share);
      shares_[tile] = is_forced ? kForced : block.exists() ? share : kHidden;
    });
    seen_ = warp_sum(seen_), whole_ = whole_.of_warp(), forced_ = forced_.of_warp();
  }

  DEVICE Amount at_least(float threshold) const {
    Amount amount;
    for_each_tile([&](int tile) {
      if (shares_[tile] >= threshold) amount.add(shares_[tile]);
    });
    return amount.of_warp();
  }

  // Computes the tiles above the threshold, the first `ties` at it, and all that reach the floor.
  DEVICE void choose(float threshold, float ties, float floor) const {
    constexpr int kChannels = kDim / kWarpLanes, kHeld = 8;
    uint8_t* chosen = params_.selection.chosen + int64_t(block_) * params_.key_tiles;
    const auto* means = reinterpret_cast<const Constants<kChannels>*>(
        params_.selection.value_means + int64_t(work_.kv_head) * params_.key_tiles * kDim);
    const float unit = reciprocal(whole_.share);  // keeps the sums within the range of V
    float left_out = 0, sum[kChannels] = {};
    int ties_seen = 0;
    NO_UNROLL for (int first = 0; first < params_.key_tiles; first += kWarpLanes) {
      const int tile = first + lane_index();
      const float share = tile < params_.key_tiles ? shares_[tile] : kHidden;
      const bool is_early_tie =
          rank_among_lanes(share == threshold, ties_seen) < ties && share == threshold;
      const bool is_computed =
          share == kForced || share > threshold || is_early_tie || share >= floor;
      const Choice choice = share == kHidden ? Choice::kHidden
                            : is_computed    ? Choice::kComputed
                                             : Choice::kEstimated;
      if (tile < params_.key_tiles) chosen[tile] = uint8_t(choice);

      const float own = choice == Choice::kEstimated ? share : 0;
      left_out += own;
      const uint32_t estimated = lanes_where(choice == Choice::kEstimated);
      NO_UNROLL for (int lane = 0; lane < kWarpLanes; lane += kHeld) {
        Constants<kChannels> mean[kHeld] = {};
        UNROLL for (int i = 0; i < kHeld; ++i) {
          if (estimated >> (lane + i) & 1)
            mean[i] = means[int64_t(first + lane + i) * kWarpLanes + lane_index()];
        }
        UNROLL for (int i = 0; i < kHeld; ++i) {
          const float weight = as_float(from_lane(as_bits(own), lane + i)) * unit;
          UNROLL for (int c = 0; c < kChannels; ++c) sum[c] =
              multiply_add(mean[i].of[c], weight, sum[c]);
        }
      }
    }

    left_out = across_warp(left_out, Add());
    Estimate<kDim>& estimate = estimates_of<kDim>(params_)[block_];
    if (lane_index() == 0) estimate.log2_weight = max_weight_ + binary_logarithm(left_out);
    UNROLL for (int c = 0; c < kChannels; ++c) {
      estimate.value[lane_index() * kChannels + c] = sum[c] / (left_out * unit);
    }
  }

  const Params& params_;
  int block_;  // among those of all heads
  float* shares_;
  Work work_;
  float max_weight_ = kLowestFloat;
  int seen_ = 0;
  Amount whole_, forced_;
};

}  // namespace sageattn
