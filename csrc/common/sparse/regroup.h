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
        const float scaled = (x[c] - centre[c]) * gain[c];
        x[c] = is_finite(scaled) ? minimum(maximum(scaled, -127.0f), 127.0f) : 0;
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

// A thread block splits one segment. Each warp takes a run of its places.
template <int kDim>
class Splitter {
 public:
  static DEVICE void run(const Params& params) {
    const Side side = Side::of_block(params, 1 << params.level, 1 << params.level);
    const Span places = segment_of(side, params.level);
    const int left_rows = cut_of(places, side.grouping.block_rows) - places.first;
    if (left_rows == places.count) return;
    const Sketches<kDim> sketches = {side.grouping.sketches + side.first_row() * kDim,
                                     side.grouping.order + side.first_row(), side.tensor.rows};
    uint32_t* labels = side.grouping.labels + side.first_row();
    const int warp = thread_index() / kWarpLanes;
    const int run = ceil_div(places.count, kQuantizerThreads) * kWarpLanes;
    const int first = places.first + warp * run;
    const int end = minimum(first + run, places.first + places.count);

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
    for_each_place(
        first, end, [&](int place) { return labels[place]; },
        [&](int place, bool is_real, uint32_t label) {
          const int bin = is_real ? label % kBins : kBins;
          const int tie = count_off(bin == median, ties);
          const bool is_left = bin < median || (bin == median && tie < room);
          const int left = count_off(is_left, lefts);
          if (is_real)
            sketches.order[is_left ? places.first + left : left_rows + place - left] =
                label / kBins;
        });
  }

 private:
  static constexpr int kBins = Direction<kDim>::kBins;
  static_assert(kBins == kQuantizerThreads);

  // The place where a segment's right half starts: a block's edge, or its end if it is one block.
  static DEVICE int cut_of(Span places, int block_rows) {
    const int end = places.first + places.count;
    const int low = places.first / block_rows, high = ceil_div(end, block_rows);
    return high - low > 1 ? (low + high + 1) / 2 * block_rows : end;
  }

  // The bits of the block's index are its way down the tree.
  static DEVICE Span segment_of(const Side& side, int level) {
    Span places = side.grouping.spans[side.head];
    places.first = minimum(maximum(places.first, 0), side.tensor.rows);
    places.count = minimum(maximum(places.count, 0), side.tensor.rows - places.first);
    while (level-- > 0) {
      const int left = cut_of(places, side.grouping.block_rows) - places.first;
      places = side.block >> level & 1 ? Span{places.first + left, places.count - left}
                                       : Span{places.first, left};
    }
    return places;
  }

  // Calls visit(place, whether it is before `end`, load(place)), 32 places at a time.
  template <class Load, class Visit>
  static DEVICE void for_each_place(int first, int end, Load load, Visit visit) {
    constexpr int kHeld = 8;
    NO_UNROLL for (; first < end; first += kHeld * kWarpLanes) {
      uint32_t loaded[kHeld] = {};
      const auto place = [&](int i) { return int(first + i * kWarpLanes + lane_index()); };
      UNROLL for (int i = 0; i < kHeld; ++i) {
        if (place(i) < end) loaded[i] = load(place(i));
      }
      UNROLL for (int i = 0; i < kHeld; ++i) {
        if (i % 2 == 0 && first + i * kWarpLanes >= end) break;
        visit(place(i), place(i) < end, loaded[i]);
      }
    }
  }

  // A place's label is its row and that row's bin.
  static DEVICE void label(const Sketches<kDim>& sketches, const Direction<kDim>& direction,
                           int first, int end, uint32_t* labels, int (&counts)[kBins]) {
    const auto load = [&](int place) {
      const uint32_t row = sketches.row_at(place);
      UNROLL for (int byte = 0; byte < kDim; byte += 128) {
        prefetch_to_l2(sketches.bytes + int64_t(row) * kDim + byte);
      }
      return row;
    };
    for_each_place(first, end, load, [&](int place, bool is_real, uint32_t row) {
      typename Sketches<kDim>::Pieces pieces;
      sketches.load(pieces, row);
      const int bin = direction.bin_of(pieces);
      if (is_real) labels[place] = row * kBins + bin, atomic_increment(&counts[bin]);
    });
  }

  static DEVICE int count_below(const int (&counts)[kBins], int end) {
    int sum = 0;
    UNROLL for (int first = 0; first < kBins; first += kWarpLanes) {
      if (const int bin = first + lane_index(); bin < end) sum += counts[bin];
    }
    return across_warp(sum, Add());
  }
};

}  // namespace sageattn
