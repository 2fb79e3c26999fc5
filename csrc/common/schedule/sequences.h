// Where each sample's rows lie, in a plain batch or a packed one, and which keys a query may see.
#pragma once
#include "abi/tiles.h"
#include "common/base/rows.h"

namespace sageattn {

DEVICE Sequence sequence_of(const Params& params, int batch) {
  if (params.sequences) return params.sequences[batch];
  const int keys = params.key_counts ? maximum(params.key_counts[batch], 0) : params.k.rows;
  return {{0, params.q.rows}, {0, minimum(keys, params.k.rows)}};
}

// `tensor` is q or out.
DEVICE Rows query_rows(const Params& params, const Tensor& tensor, int batch, int head) {
  return {tensor, batch, head, sequence_of(params, batch).queries};
}
// `tensor` is k or v.
DEVICE Rows key_rows(const Params& params, const Tensor& tensor, int batch, int head) {
  return {tensor, batch, head, sequence_of(params, batch).keys};
}

// An order is the caller's, so it may hold anything: a row out of range reads as zeros.
DEVICE int query_row(const Params& params, int batch, int head, int place) {
  const int64_t first = int64_t(batch * params.query_heads + head) * params.q.rows;
  const bool is_ordered = params.query_order && place < params.q.rows;
  return is_ordered ? params.query_order[first + place] & kNoRow : place;
}

// A packed sample's blocks of rows start at this one of its tensor's. That leaves room for its
// ragged end with no prefix sum, and at most one block idle.
constexpr int first_block(Span rows, int sample, int block_rows) {
  return rows.first / block_rows + sample;
}

struct BlockStart {
  int batch, row;  // an idle block starts past its sample's rows
};
// Where a block of one head of a tensor starts. `side` picks queries or keys.
template <int kRows>
DEVICE BlockStart locate_block(const Params& params, Span Sequence::* side, int batch, int block) {
  if (!params.sequences) return {batch, block * kRows};
  const auto start = [&](int s) { return first_block(params.sequences[s].*side, s, kRows); };
  int sample = 0;
  NO_UNROLL for (int end = params.batch; end - sample > 1;) {
    const int middle = (sample + end) / 2;
    start(middle) <= block ? sample = middle : end = middle;
  }
  return {sample, (block - start(sample)) * kRows};
}

// The index of a sample's first tile, among those of all heads.
DEVICE int first_tile_of(const Params& params, int batch, int kv_head) {
  if (!params.sequences) return kv_head * params.key_tiles;
  return (kv_head - batch * params.kv_heads) * params.key_tiles +
         first_block(params.sequences[batch].keys, batch, kTileKeys);
}

// Query i may see keys first(i) to end(i) - 1. A causal mask starts at the top left, as SDPA's
// does, and a window at the bottom right, as FlashAttention's. Rows past the last act as the last.
class Band {
 public:
  Band() = default;
  DEVICE Band(int queries, int keys, int left, int right, bool is_causal) {
    last_query_ = queries - 1, last_key_ = keys - 1;
    lowest_ = keys - queries - minimum(left, keys);
    highest_ = keys - queries + minimum(right, queries);
    if (is_causal) highest_ = minimum(highest_, 0);
  }
  DEVICE Band(const Params& params, int batch) {
    const Sequence sequence = sequence_of(params, batch);
    *this = {sequence.queries.count, sequence.keys.count, params.window_left, params.window_right,
             params.is_causal != 0};
  }

  DEVICE int last_query() const { return last_query_; }
  DEVICE int last_key() const { return last_key_; }
  DEVICE int first(int query) const { return maximum(minimum(query, last_query_) + lowest_, 0); }
  DEVICE int end(int query) const {
    return maximum(minimum(minimum(query, last_query_) + highest_, last_key_) + 1, 0);
  }

 private:
  int last_query_, last_key_;
  int lowest_, highest_;  // of key - query
};

// The kernel that turns a packed batch's offsets into `sequences`, in one warp. Later kernels trust
// its result whatever the offsets were. Two more samples, with no keys, hold the queries before the
// first offset and after the last.
class SequenceFinder {
 public:
  static DEVICE void run(const Params& params) {
    int queries_reached = 0, keys_reached = 0;
    for (int first = 0; first < params.batch; first += kWarpLanes) {
      const int sample = first + lane_index();
      const bool is_last = sample >= params.batch - 1;
      const auto span = [&](const int32_t* offsets, int rows, int& reached) {
        return next_span(is_last ? rows : minimum(offsets[sample], rows), reached);
      };
      Sequence sequence = {span(params.query_offsets, params.q.rows, queries_reached),
                           span(params.key_offsets, params.k.rows, keys_reached)};
      if (sample == 0 || is_last) sequence.keys.count = 0;
      if (sample < params.batch) params.sequences[sample] = sequence;
    }
  }

 private:
  // Each lane's span ends at the running maximum of `end`.
  static DEVICE Span next_span(int end, int& reached) {
    const int lane = lane_index();
    end = maximum(end, reached);
    UNROLL for (int back = 1; back < kWarpLanes; back *= 2) {
      end = maximum(end, from_lane(end, maximum(lane - back, 0)));
    }
    const int before = from_lane(end, maximum(lane - 1, 0));
    const int first = lane == 0 ? reached : before;
    reached = from_lane(end, kWarpLanes - 1);
    return {first, end - first};
  }
};

}  // namespace sageattn
