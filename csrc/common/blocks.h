// What there is to compute: work items, the key blocks of each, and which of those need masking.
#pragma once
#include "common/mask_layout.h"
#include "common/sequences.h"

namespace sageattn {

// One block of one head's queries.
struct alignas(16) Work {
  int batch, head, kv_head, first_query;
};

// Items go through a few heads at a time, whose tiles stay in L2, and through the last queries
// first: under a causal mask those take longest, and short items should end the kernel.
template <int kQueries>
DEVICE Work work_at(const Params& params, int item) {
  const uint32_t from_end = count_work(params, kQueries) - 1 - item;
  const uint32_t round_items =
      params.heads_per_round * count_blocks(params, params.q.rows, kQueries);
  const uint32_t first_head = from_end / round_items * params.heads_per_round;
  const uint32_t heads =
      minimum(params.heads_per_round, tensor_batch(params) * params.query_heads - int(first_head));
  const uint32_t in_round = from_end % round_items, index = first_head + in_round % heads;
  const uint32_t query_heads = params.query_heads, group = query_heads / params.kv_heads;
  const uint32_t head = index % query_heads;
  const BlockStart start =
      locate_block<kQueries>(params, &Sequence::queries, index / query_heads, in_round / heads);
  return {start.batch, int(head), int(start.batch * params.kv_heads + head / group), start.row};
}

DEVICE bool is_idle(const Params& params, const Work& work) {
  return work.first_query >= sequence_of(params, work.batch).queries.count;
}

// A tile of a sample's keys, and its BlockFlags, in one register.
class KeyBlock {
 public:
  KeyBlock() = default;
  DEVICE KeyBlock(int tile, uint32_t flags) : bits_(tile << 8 | flags) {}
  static DEVICE KeyBlock none() { return {0, 0}; }

  DEVICE bool exists() const { return bits_ != 0; }
  DEVICE int tile() const { return bits_ >> 8; }
  DEVICE bool has(uint32_t flags) const { return bits_ & flags; }
  DEVICE KeyBlock with(uint32_t flags) const { return {0, bits_ | flags}; }
  DEVICE KeyBlock uniform() const { return {0, uint32_t(from_first_lane(bits_))}; }

 private:
  uint32_t bits_;
};

// The tiles that a block of queries visits. A whole warp asks at once.
template <int kQueries>
class KeyBlocks {
 public:
  KeyBlocks() = default;
  DEVICE KeyBlocks(const Params& params, const Work& work) {
    const Band band(params, work.batch);
    const int top = work.first_query, bottom = top + kQueries - 1;
    first_ = band.first(top) / kTileKeys, end_ = ceil_div(band.end(bottom), kTileKeys);
    first_whole_ = ceil_div(band.first(bottom), kTileKeys), end_whole_ = band.end(top) / kTileKeys;
    stripes_ = 0;
    if (params.mask.type == MaskType::kNone) return;
    flags_ = MaskPlane(params, work.batch, work.head).flags(top);
    stripes_ = maximum(ceil_div(params.mask.rows - top, kMaskRows), 1);
  }

  // There is always one, even if all of it is hidden.
  DEVICE KeyBlock first(const Params& params) const {
    const KeyBlock block = from(params, first_);
    return block.exists() ? block : KeyBlock(0, stripes_ ? kEdge | kHides : kEdge);
  }
  DEVICE KeyBlock after(const Params& params, KeyBlock block) const {
    return from(params, block.tile() + 1);
  }

 private:
  DEVICE KeyBlock from(const Params& params, int tile) const {
    uint32_t flags = kSeen;
    if (any_lane(stripes_)) skip_hidden(params, tile, flags);
    if (tile < first_whole_ || tile >= end_whole_) flags |= kEdge;
    return (tile < end_ ? KeyBlock(tile, flags) : KeyBlock::none()).uniform();
  }

  DEVICE void skip_hidden(const Params& params, int& tile, uint32_t& flags) const {
    NO_UNROLL for (; any_lane(tile < end_); tile += kWarpLanes) {
      const int own = tile + lane_index();
      flags = 0;
      UNROLL for (int stripe = 0; stripe < kQueries / kMaskRows; ++stripe) {
        if (stripe < stripes_ && own < end_) flags |= flags_[stripe * params.key_tiles + own];
      }
      if (const uint32_t seen = lanes_where(flags & kSeen)) {
        tile += lowest_bit(seen);
        flags = from_lane(flags, lowest_bit(seen)) & (kSeen | kHides | kBiased);
        return;
      }
    }
  }

  const uint8_t* flags_;
  int stripes_;  // of the mask's flags, from the first of these queries on; 0 with no mask
  int first_, end_, first_whole_, end_whole_;
};

}  // namespace sageattn
