// The kernel that puts similar queries, and similar keys, into the same blocks. It runs once for
// each level of a binary tree, and halves every segment of the order at the median of its sketches,
// along their main direction. Two more launches halve each tile of keys down to pools.
#pragma once
#include "common/sparse/sketch.h"

namespace sageattn {

// The direction along which a segment spreads most, from a sample of one row a thread: a few rounds
// of cutting it at its mean, and then pointing from one side to the other.
class Direction {
 public:
  static constexpr int kBins = 256;

  DEVICE explicit Direction(const Sketch& sampled) {
    Sketch centred = sampled, apart;
    centre_over_block(centred);
    float side = thread_index() == kSampleRows / 2;
    NO_UNROLL for (int round = 0; round < kRounds; ++round) {
      apart = sum_over_block(centred, side);
      float peak = kTiny;
      UNROLL for (float x : apart.of) peak = maximum(peak, absolute(x));
      UNROLL for (int i = 0; i < kSketchDim; ++i) unit_.of[i] = apart.of[i] * reciprocal(peak);
      side = along(centred) > 0 ? 1.0f / kSampleRows : -1.0f / kSampleRows;
    }
    // The bins cover twice the mean distance on each side of the mean, which holds any cut.
    gain_ = kBins / 4 * reciprocal(along(apart));
    SHARED float mean;
    if (thread_index() == 0) mean = along(sampled) - along(centred);
    sync_block();
    mean_ = mean;
  }

  DEVICE int bin_of(const Sketch& sketch) const {
    const float bin = multiply_add(along(sketch) - mean_, gain_, kBins / 2);
    return minimum(maximum(bin, 0.0f), kBins - 1.0f);
  }

 private:
  static constexpr int kRounds = 4;

  DEVICE float along(const Sketch& x) const {
    float dot = 0;
    UNROLL for (int i = 0; i < kSketchDim; ++i) dot = multiply_add(x.of[i], unit_.of[i], dot);
    return dot;
  }

  Sketch unit_;
  float mean_, gain_;
};

// A thread block splits one segment. Each warp takes a share of its places.
class Splitter {
 public:
  static DEVICE void run(const Params& params) {
    const Side side = Side::of_block(params, count_segments(params, 0), count_segments(params, 1));
    const auto [places, left_rows] = segment_of(params, side);
    if (left_rows == 0 || left_rows == places.count) return;
    if (is_diffuse(params, side.kv_head(params))) return;
    const auto* sketches =
        reinterpret_cast<const Sketch*>(side.grouping.sketches) + side.first_row();
    uint32_t* labels = side.grouping.labels + side.first_row();
    const int warp = from_first_lane(thread_index() / kWarpLanes);
    const int share = ceil_div(places.count, kQuantizerThreads) * kWarpLanes;
    const int first = places.first + warp * share;
    const int end = minimum(first + share, places.first + places.count);

    // Row w + 1 counts warp w's bins, and then those of all warps up to w.
    SHARED int counts[kQuantizerWarps + 1][kBins];
    UNROLL for (auto& row : counts) row[thread_index()] = 0;
    const Direction direction(sketches[side.sampled_row(thread_index(), places)]);
    label(side, sketches, direction, {first, end}, labels, counts[warp + 1]);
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
        if (run.has(i)) side.grouping.order[side.first_row() + to] = held[i] / kBins;
      }
    }
  }

 private:
  static constexpr int kBins = Direction::kBins;
  static_assert(kBins == kQuantizerThreads);

  struct Segment {
    Span places;
    int left_rows;  // none or all of them, if there is nothing to split
  };

  // The tree's segments are halved at the edges of blocks. The bits of the thread block's index
  // pick a half.
  static DEVICE Segment segment_of(const Params& params, const Side& side) {
    const Span span = side.span();
    const int end = span.first + span.count;
    const int unit = params.cut_keys ? params.cut_keys : side.grouping.block_rows;
    int low = span.first / unit, high = ceil_div(end, unit);
    NO_UNROLL for (int level = params.level; level-- > 0;) {
      const int middle = (low + high + 1) / 2;
      side.block >> level& 1 ? low = middle : high = middle;
    }
    if (params.cut_keys) low = 2 * side.block, high = low + 2;
    const auto place = [&](int block) { return minimum(maximum(block * unit, span.first), end); };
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
  static DEVICE void label(const Side& side, const Sketch* sketches, const Direction& direction,
                           Run run, uint32_t* labels, int (&counts)[kBins]) {
    constexpr int kHeldSketches = 2;
    NO_UNROLL for (; run.exists(); run = run.next()) {
      int rows[Run::kHeld];
      UNROLL for (int i = 0; i < Run::kHeld; ++i) rows[i] =
          run.has(i) ? side.row_at(run.place(i)) : 0;
      UNROLL for (int first = 0; first < Run::kHeld; first += kHeldSketches) {
        if (!any_lane(run.has(first))) break;
        int bins[kHeldSketches];
        UNROLL for (int i = 0; i < kHeldSketches; ++i) bins[i] =
            direction.bin_of(sketches[rows[first + i]]);
        UNROLL for (int i = first; i < first + kHeldSketches; ++i) {
          if (!run.has(i)) continue;
          labels[run.place(i)] = uint32_t(rows[i]) * kBins + bins[i - first];
          atomic_increment(&counts[bins[i - first]]);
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
