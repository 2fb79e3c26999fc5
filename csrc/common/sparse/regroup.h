// Putting similar queries, and similar keys, into the same blocks. One kernel makes an int8 sketch
// of every row. Another runs once for each level of a binary tree, and halves every segment of the
// order at the median along its main direction. It is all integers, so every GPU agrees.
#pragma once
#include "common/sparse/direction.h"

namespace sageattn {

// A launch takes Q's heads and then K's, with the same number of blocks for each head of a side.
struct Side {
  const Grouping& grouping;
  const Tensor& tensor;
  int heads, head, block;  // `head` runs over the batch too

  static DEVICE Side of_block(const Params& params, int query_blocks, int key_blocks) {
    const int block = block_index(),
              later = block - params.batch * params.query_heads * query_blocks;
    const Grouping* sides = params.groupings;
    if (later >= 0)
      return {sides[1], params.k, params.kv_heads, later / key_blocks, later % key_blocks};
    return {sides[0], params.q, params.query_heads, block / query_blocks, block % query_blocks};
  }
  DEVICE int64_t first_row() const { return int64_t(head) * tensor.rows; }
};

template <int kDim>
class Sketcher {
 public:
  static DEVICE void run(const Params& params) {
    const Side side = Side::of_block(params, ceil_div(params.q.rows, kSketchRows),
                                     ceil_div(params.k.rows, kSketchRows));
    const Rows rows(side.tensor, side.head / side.heads, side.head % side.heads,
                    {0, side.tensor.rows});
    const int channel = thread_index() % kRowThreads * kChunkChannels;
    const auto row = [&](int i) {
      return int(side.block * kSketchRows + i * kRowGroups + thread_index() / kRowThreads);
    };
    Chunk chunks[kSketchRows / kRowGroups];
    rows.load(chunks, [&](int i) { return Position{row(i), channel}; });

    float centre[kChunkChannels] = {}, gain[kChunkChannels] = {};
    UNROLL for (int c = 0; c < kChunkChannels; ++c) {
      if (channel + c >= side.tensor.channels) continue;
      const int64_t at = int64_t(side.head) * side.tensor.channels + channel + c;
      centre[c] = side.grouping.centre[at], gain[c] = side.grouping.gain[at];
    }
    UNROLL for (int i = 0; i < kSketchRows / kRowGroups; ++i) {
      float x[kChunkChannels];
      rows.unpack({chunks[i]}, x);
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        const float scaled = ((is_finite(x[c]) ? x[c] : 0) - centre[c]) * gain[c];
        x[c] = scaled == scaled ? minimum(maximum(scaled, -127.0f), 127.0f) : 0;
      }
      if (row(i) >= rows.count()) continue;
      uint8_t* sketch = side.grouping.sketches + (side.first_row() + row(i)) * kDim + channel;
      *reinterpret_cast<uint64_t*>(sketch) =
          pack_bytes<Number::kInt8>(x, 1) | uint64_t(pack_bytes<Number::kInt8>(x + 4, 1)) << 32;
    }
  }

 private:
  static constexpr int kRowThreads = kDim / kChunkChannels;
  static constexpr int kRowGroups = kQuantizerThreads / kRowThreads;
};

// A thread block splits one segment. Each warp takes a share of its places.
template <int kDim>
class Splitter {
 public:
  static DEVICE void run(const Params& params) {
    const Side side = Side::of_block(params, 1 << params.level, 1 << params.level);
    const auto [places, left_rows] = segment_of(side, params.level);
    if (left_rows == places.count) return;
    const Sketches<kDim> sketches = {side.grouping.sketches + side.first_row() * kDim,
                                     side.grouping.order + side.first_row(), side.tensor.rows};
    uint32_t* labels = side.grouping.labels + side.first_row();
    const int warp = from_first_lane(thread_index() / kWarpLanes);
    const int share = ceil_div(places.count, kQuantizerThreads) * kWarpLanes;
    const int first = places.first + warp * share;
    const int end = minimum(first + share, places.first + places.count);

    // Row w + 1 counts warp w's bins, and then those of all warps up to w.
    SHARED int counts[kQuantizerWarps + 1][kBins];
    UNROLL for (auto& row : counts) row[thread_index()] = 0;
    sync_block();
    label(sketches, Direction<kDim>(sketches, places), first, end, labels, counts[warp + 1]);
    sync_block();
    UNROLL for (int w = 1; w < kQuantizerWarps; ++w) counts[w + 1][thread_index()] +=
        counts[w][thread_index()];
    sync_block();

    // Rows of the median's own bin go left in their order, until the left is full.
    int median = 0;
    UNROLL for (int bit = kBins / 2; bit > 0; bit /= 2) {
      if (count_below(counts[kQuantizerWarps], median + bit) < left_rows) median += bit;
    }
    const int room = left_rows - count_below(counts[kQuantizerWarps], median);
    int ties = counts[warp][median],
        lefts = count_below(counts[warp], median) + minimum(ties, room);
    NO_UNROLL for (Run run = {first, end}; run.exists(); run = run.next()) {
      uint32_t held[Run::kHeld];
      UNROLL for (int i = 0; i < Run::kHeld; ++i) held[i] = run.has(i) ? labels[run.place(i)] : 0;
      UNROLL for (int i = 0; i < Run::kHeld; ++i) {
        const int bin = run.has(i) ? held[i] % kBins : kBins;
        const int tie = rank_among_lanes(bin == median, ties);
        const bool is_left = bin < median || (bin == median && tie < room);
        const int left = rank_among_lanes(is_left, lefts);
        const int to = is_left ? places.first + left : left_rows + run.place(i) - left;
        if (run.has(i)) sketches.order[to] = held[i] / kBins;
      }
    }
  }

 private:
  static constexpr int kBins = Direction<kDim>::kBins;
  static_assert(kBins == kQuantizerThreads);

  struct Segment {
    Span places;
    int left_rows;  // all of them, if it lies in one block
  };

  // Segments are halved at the edges of blocks. The bits of the thread block's index pick a half.
  static DEVICE Segment segment_of(const Side& side, int level) {
    const Span span = side.grouping.spans[side.head];
    const int first = minimum(maximum(span.first, 0), side.tensor.rows);
    const int end = first + minimum(maximum(span.count, 0), side.tensor.rows - first);
    const int block_rows = side.grouping.block_rows;
    int low = first / block_rows, high = ceil_div(end, block_rows);
    while (level-- > 0) {
      const int middle = (low + high + 1) / 2;
      side.block >> level& 1 ? low = middle : high = middle;
    }
    const auto place = [&](int block) { return minimum(maximum(block * block_rows, first), end); };
    return {{place(low), place(high) - place(low)}, place((low + high + 1) / 2) - place(low)};
  }

  // The places that a warp loads at a time.
  struct Run {
    static constexpr int kHeld = 8;
    int first, end;

    DEVICE bool exists() const { return any_lane(first < end); }
    DEVICE Run next() const { return {first + kHeld * kWarpLanes, end}; }
    DEVICE int place(int i) const { return first + i * kWarpLanes + lane_index(); }
    DEVICE bool has(int i) const { return place(i) < end; }
  };

  // A place's label is its row and that row's bin. The top of the tree has few thread blocks, so
  // each warp keeps many loads in flight.
  static DEVICE void label(const Sketches<kDim>& sketches, const Direction<kDim>& direction,
                           int first, int end, uint32_t* labels, int (&counts)[kBins]) {
    int rows[Run::kHeld], next_rows[Run::kHeld];
    const auto load_rows = [&](Run run) {
      UNROLL for (int i = 0; i < Run::kHeld; ++i) {
        next_rows[i] = run.has(i) ? sketches.row_at(run.place(i)) : 0;
      }
    };
    load_rows({first, end});
    NO_UNROLL for (Run run = {first, end}; run.exists(); run = run.next()) {
      UNROLL for (int i = 0; i < Run::kHeld; ++i) rows[i] = next_rows[i];
      load_rows(run.next());
      UNROLL for (int pair = 0; pair < Run::kHeld; pair += 2) {
        if (!any_lane(run.has(pair))) break;
        typename Sketches<kDim>::Pieces pieces[2];
        UNROLL for (int i = 0; i < 2; ++i) sketches.load(pieces[i], rows[pair + i]);
        UNROLL for (int i = pair; i < pair + 2; ++i) {
          const int bin = direction.bin_of(pieces[i - pair]);
          sketches.prefetch(next_rows[i]);
          if (!run.has(i)) continue;
          labels[run.place(i)] = uint32_t(rows[i]) * kBins + bin;
          atomic_increment(&counts[bin]);
        }
      }
    }
  }

  static DEVICE int count_below(const int (&counts)[kBins], int end) {
    int sum = 0;
    UNROLL for (int first = 0; first < kBins; first += kWarpLanes) {
      if (const int bin = first + lane_index(); bin < end) sum += counts[bin];
    }
    return warp_sum(sum);
  }
};

}  // namespace sageattn
