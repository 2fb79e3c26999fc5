// What there is to compute: work items, the key blocks of each, and which of those need masking.
#pragma once
#include "common/schedule/mask_layout.h"
#include "common/schedule/sequences.h"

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
  const uint32_t run_items =
      params.interleaved_heads * count_blocks(params, params.q.rows, kQueries);
  const uint32_t first_head = from_end / run_items * params.interleaved_heads;
  const uint32_t heads = minimum(params.interleaved_heads,
                                 tensor_batch(params) * params.query_heads - int(first_head));
  const uint32_t in_run = from_end % run_items, index = first_head + in_run % heads;
  const uint32_t query_heads = params.query_heads, group = query_heads / params.kv_heads;
  const uint32_t head = index % query_heads;
  const BlockStart start =
      locate_block<kQueries>(params, &Sequence::queries, index / query_heads, in_run / heads);
  return {start.batch, int(head), int(start.batch * params.kv_heads + head / group), start.row};
}

DEVICE bool is_idle(const Params& params, const Work& work) {
  return work.first_query >= sequence_of(params, work.batch).queries.count;
}

// The "block" index of Selection.
DEVICE int sparse_block_of(const Params& params, const Work& work, int queries) {
  const int head = work.batch * params.query_heads + work.head;
  return head * params.selection.query_blocks + work.first_query / queries;
}

DEVICE uint8_t* tiers_of(const Params& params, const Work& work) {
  const int64_t block = sparse_block_of(params, work, params.selection.block_queries);
  return params.selection.tiers + block * params.key_tiles;
}
// Null in a dense call.
DEVICE const uint32_t* estimated_of(const Params& params, const Work& work, int queries) {
  const int64_t block = sparse_block_of(params, work, queries);
  const uint32_t* words = params.selection.estimated;
  return words ? words + block * count_tail_tiles(params) : nullptr;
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
  DEVICE bool is_whole() const { return exists() && !has(kNeedsMask); }
  DEVICE KeyBlock with(uint32_t flags) const { return {0, bits_ | flags}; }
  DEVICE KeyBlock of_lane(int lane) const { return {0, from_common_lane(bits_, lane)}; }

 private:
  uint32_t bits_;
};

// The tiles that a block of queries visits: those that it computes, and then its tail.
class KeyBlocks {
 public:
  KeyBlocks() = default;
  DEVICE KeyBlocks(const Params& params, const Work& work, int queries) {
    const Band band(params, work.batch);
    const int first_query = work.first_query, last_query = first_query + queries - 1;
    first_ = band.first(first_query) / kTileKeys, end_ = ceil_div(band.end(last_query), kTileKeys);
    first_whole_ = ceil_div(band.first(last_query), kTileKeys),
    end_whole_ = band.end(first_query) / kTileKeys;
    estimated_ = estimated_of(params, work, queries);
    first_tail_ = first_tail_tile(params, work.kv_head);
    end_steps_ = end_ + (estimated_ ? count_tail_tiles(params) : 0);
    stripes_ = 0;
    if (params.mask.type == MaskType::kNone) return;
    flags_ = MaskPlane(params, work.batch, work.head).flags(first_query);
    stripes_ = count_stripes(params.mask.rows, params.mask.row_shift) - first_query / kMaskRows;
    stripes_ = minimum(maximum(stripes_, 1), queries / kMaskRows);
  }

  // Of a call that is not sparse.
  DEVICE void keep_part(int part, int parts) {
    const int tiles = maximum(end_ - first_, 0), share = ceil_div(tiles, parts);
    end_steps_ = end_ = first_ + minimum((part + 1) * share, tiles);
    first_ += minimum(part * share, tiles);
  }

  DEVICE int first_step() const { return first_; }
  // The steps before this one are whole tiles, and none of them is the last.
  DEVICE int end_of_plain_steps() const {
    return stripes_ || estimated_ || first_ < first_whole_ ? first_ : minimum(end_whole_, end_ - 1);
  }
  DEVICE int end_step() const { return end_steps_; }

  // A step is a tile, or after the last one a tail tile. None if there is nothing to compute.
  DEVICE KeyBlock at(const Params& params, int step) const {
    if (estimated_ && step < end_steps_) {
      const int tail = step - end_;
      const uint32_t word = estimated_[tail < 0 ? uint32_t(step) / kTailTiles : tail];
      if (tail >= 0 && word) return {first_tail_ + tail, kSeen | kHidesRuns | kIsTail};
      if (word >> step % kTailTiles & 1) return KeyBlock::none();
    }
    return seen_at(params, step);
  }

  // None if the queries see nothing of it.
  DEVICE KeyBlock seen_at(const Params& params, int tile) const {
    if (tile < first_ || tile >= end_) return KeyBlock::none();
    uint32_t flags = stripes_ ? 0 : kSeen;
    UNROLL for (int stripe = 0; stripe < kMostStripes; ++stripe) {
      if (stripe < stripes_) flags |= flags_[stripe * params.key_tiles + tile];
    }
    flags &= kOfMask;
    if (tile < first_whole_ || tile >= end_whole_) flags |= kEdge;
    return flags & kSeen ? KeyBlock(tile, flags) : KeyBlock::none();
  }

  // For queries that see no key: a mainloop needs one block, though all of it is hidden.
  DEVICE KeyBlock hidden_block(const Params& params) const {
    return {0, kEdge | (params.mask.is_of_blocks ? kHidesRuns : stripes_ ? kHides : 0)};
  }

 private:
  static constexpr int kMostStripes = 3;

  const uint8_t* flags_;
  const uint32_t* estimated_;
  int stripes_;  // of the mask's flags, that these queries span; 0 with no mask
  int first_, end_, first_whole_, end_whole_, first_tail_, end_steps_;
};

// A warp's iterator over KeyBlocks. Its lanes look at 32 tiles at a time.
class KeyBlockWalk {
 public:
  DEVICE KeyBlock first(const Params& params, const KeyBlocks& blocks) {
    return first_from(params, blocks, blocks.first_step());
  }
  DEVICE KeyBlock first_from(const Params& params, const KeyBlocks& blocks, int step) {
    next_step_ = from_first_lane(step);
    const KeyBlock block = next(params, blocks);
    return block.exists() ? block : blocks.hidden_block(params).of_lane(0);
  }

  DEVICE KeyBlock next(const Params& params, const KeyBlocks& blocks) {
    NO_UNROLL for (; pending_ == 0; next_step_ += kWarpLanes) {
      if (any_lane(next_step_ >= blocks.end_step())) return KeyBlock::none();
      own_ = blocks.at(params, next_step_ + lane_index());
      pending_ = lanes_where(own_.exists());
    }
    const int lane = lowest_bit(pending_);
    pending_ &= pending_ - 1;
    return own_.of_lane(lane);
  }

 private:
  KeyBlock own_;
  uint32_t pending_ = 0;  // the lanes whose own block is still to come
  int next_step_;
};

}  // namespace sageattn
