// The kernel that sorts each query block's tiles into tiers. Tier 0 is what the rule asks for, and
// each later tier is wanted less. A warp takes one block of queries, and a lane every 32nd tile.
#pragma once
#include "common/sparse/score.h"

namespace sageattn {

class Ranker {
 public:
  static DEVICE void run(const Params& params) {
    const int query_blocks = params.selection.query_blocks;
    const int index = block_index() * kQuantizerWarps + thread_index() / kWarpLanes;
    if (index >= params.selection.round_heads * query_blocks) return;
    Ranker(params, index / query_blocks, index % query_blocks).rank();
  }

 private:
  static constexpr float kFixed =
      -1;  // in place of its share, for a tile that is not up for choice

  struct Amount {
    int count = 0;
    float share = 0;

    DEVICE void add(float of_tile) { ++count, share += of_tile; }
    DEVICE Amount of_warp() const { return {warp_sum(count), across_warp(share, Add())}; }
  };

  DEVICE Ranker(const Params& params, int in_round, int block)
      : params_(params),
        work_(work_in_round(params, in_round, block * params.selection.block_queries)),
        demands_(demands_of(params, in_round, block)),
        tiers_(tiers_of(params, work_)) {}

  DEVICE void rank() {
    if (is_diffuse(params_, work_.kv_head))
      return for_each_tile([&](int tile) { tiers_[tile] = 0; });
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
    write_tiers(as_float(bits), ties);
  }

  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    for (int tile = lane_index(); tile < params_.key_tiles; tile += kWarpLanes) visit(tile);
  }

  // Turns log2 masses into shares of the heaviest tile's. Only a tile that every row sees whole
  // has a mass that means something.
  DEVICE void find_shares() {
    const Selection& selection = params_.selection;
    const KeyBlocks blocks(params_, work_, selection.block_queries);
    const auto has_share = [&](KeyBlock block, int tile) {
      return block.is_whole() && is_finite(demands_[tile].mass);
    };
    float top = kLowestFloat;
    for_each_tile([&](int tile) {
      if (has_share(blocks.seen_at(params_, tile), tile)) top = maximum(top, demands_[tile].mass);
    });
    top = across_warp(top, Maximum());

    // Under a causal mask, the keys nearest to the block's first rows lie in the last whole tile.
    // The mean query underrates that tile, so it is always computed.
    const int first_row_end = Band(params_, work_.batch).end(work_.first_query);
    const int recent_tile = first_row_end < params_.k.rows ? first_row_end / kTileKeys - 1 : -1;
    const int index = sparse_block_of(params_, work_, selection.block_queries);
    const bool takes_all = selection.pinned_queries && selection.pinned_queries[index];
    for_each_tile([&](int tile) {
      const KeyBlock block = blocks.seen_at(params_, tile);
      const bool is_whole = has_share(block, tile);
      const float share = is_whole ? power_of_two(demands_[tile].mass - top) : 0;
      const bool is_pinned =
          selection.pinned_keys && selection.pinned_keys[work_.kv_head * params_.key_tiles + tile];
      const bool is_free = is_whole && !takes_all && !is_pinned && tile != recent_tile;
      seen_ += block.exists();
      if (is_whole) whole_.add(share);
      if (block.exists() && !is_free) forced_.add(share);
      demands_[tile].mass = is_free ? share : kFixed;
    });
    seen_ = warp_sum(seen_), whole_ = whole_.of_warp(), forced_ = forced_.of_warp();
  }

  DEVICE Amount at_least(float threshold) const {
    Amount amount;
    for_each_tile([&](int tile) {
      if (demands_[tile].mass >= threshold) amount.add(demands_[tile].mass);
    });
    return amount.of_warp();
  }

  // The rule takes the tiles above the threshold, and the first `ties` at it.
  DEVICE void write_tiers(float threshold, float ties) const {
    int ties_seen = 0;
    NO_UNROLL for (int first = 0; first < params_.key_tiles; first += kWarpLanes) {
      const int tile = first + lane_index();
      const auto [share, most_share] =
          tile < params_.key_tiles ? demands_[tile] : Demand{kFixed, 0};
      const bool is_early_tie =
          rank_among_lanes(share == threshold, ties_seen) < ties && share == threshold;
      const bool is_taken = share == kFixed || share > threshold || is_early_tie;
      const float demand = maximum(share * reciprocal(whole_.share), most_share * kStrayWeight);
      const float octaves = binary_logarithm(demand * whole_.count * (1 / kFirstTierDemand));
      const float tier = minimum(maximum(1 - kTiersInOctave * octaves, 1.0f), kTiers - 1.0f);
      if (tile < params_.key_tiles) tiers_[tile] = is_taken ? 0 : int(tier);
    }
  }

  const Params& params_;
  Work work_;
  Demand* demands_;
  uint8_t* tiers_;
  int seen_ = 0;
  Amount whole_, forced_;
};

}  // namespace sageattn
