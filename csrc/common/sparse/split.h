// The kernel that puts similar queries, and similar keys, into the same blocks. It runs once for
// each level of a binary tree, and halves every segment of the order at the median of its sketches,
// along their main direction. Two more launches halve each tile of keys down to pools.
#pragma once
#include "common/sparse/sketch.h"

namespace sageattn {

DEVICE Sketch unpack(const PackedSketch& packed) {
  Sketch sketch;
  UNROLL for (int i = 0; i < kSketchDim; ++i) {
    sketch.of[i] = float16_to_float(packed.pairs[i / 2] >> i % 2 * 16);
  }
  return sketch;
}

// The direction along which a segment spreads most, from a warp's sample of it: a few rounds of
// cutting it at its mean, and then pointing from one side to the other.
class Direction {
 public:
  static constexpr int kBins = 256;

  DEVICE Direction(const Side& side, const PackedSketch* sketches, Span places) {
    Sketch sample[kHeld];
    UNROLL for (int i = 0; i < kHeld; ++i) {
      const int stratum = (i * kWarpLanes + lane_index()) * (kSampleRows / kSampled);
      sample[i] = unpack(sketches[side.sampled_row(stratum, places)]);
    }
    float weights[kHeld];
    fill(weights, 1.0f / kSampled);
    const float mean = scattered_sum(weighted(sample, weights));
    const Sketch centre = gathered(mean);
    UNROLL for (int i = 0; i < kHeld; ++i) {
      UNROLL for (int c = 0; c < kSketchDim; ++c) sample[i].of[c] -= centre.of[c];
      weights[i] = i == kHeld / 2 && lane_index() == 0;
    }
    float apart, unit;
    NO_UNROLL for (int round = 0; round < kRounds; ++round) {
      apart = scattered_sum(weighted(sample, weights));
      unit = apart * reciprocal(maximum(across_entries(absolute(apart), Maximum()), kTiny));
      unit_ = gathered(unit);
      UNROLL for (int i = 0; i < kHeld; ++i) {
        weights[i] = along(sample[i]) > 0 ? 1.0f / kSampled : -1.0f / kSampled;
      }
    }
    // The bins cover twice the mean distance on each side of the mean, which holds any cut.
    gain_ = kBins / 4 * reciprocal(across_entries(apart * unit, Add()));
    mean_ = across_entries(mean * unit, Add());
  }

  DEVICE int bin_of(const Sketch& sketch) const {
    const float bin = multiply_add(along(sketch) - mean_, gain_, kBins / 2);
    return minimum(maximum(bin, 0.0f), kBins - 1.0f);
  }

 private:
  static constexpr int kRounds = 4, kHeld = 4, kSampled = kHeld * kWarpLanes;

  static DEVICE Sketch weighted(const Sketch (&sample)[kHeld], const float (&weights)[kHeld]) {
    Sketch sum = {};
    UNROLL for (int i = 0; i < kHeld * kSketchDim; ++i) {
      const int row = i / kSketchDim, c = i % kSketchDim;
      sum.of[c] = multiply_add(sample[row].of[c], weights[row], sum.of[c]);
    }
    return sum;
  }
  // These two take a sketch of which each lane has one entry.
  static DEVICE Sketch gathered(float entry) {
    Sketch all;
    UNROLL for (int c = 0; c < kSketchDim; ++c) all.of[c] = from_common_lane(entry, c);
    return all;
  }
  template <class Combine>
  static DEVICE float across_entries(float entry, Combine combine) {
    return across_warp<1, kSketchDim>(entry, combine);
  }

  DEVICE float along(const Sketch& x) const {
    float dot = 0;
    UNROLL for (int i = 0; i < kSketchDim; ++i) dot = multiply_add(x.of[i], unit_.of[i], dot);
    return dot;
  }

  Sketch unit_;
  float mean_, gain_;
};

// A team of warps splits one segment. Each finds the same direction, and takes a share of the
// places.
class Splitter {
 public:
  static DEVICE void run(const Params& params) {
    const int warp = from_first_lane(thread_index() / kWarpLanes), team = params.segment_warps;
    const int index = block_index() * (kQuantizerWarps / team) + warp / team;
    const int last = count_all_segments(params) - 1;
    const Side side = Side::of_part(params, minimum(index, last), count_segments(params, 0),
                                    count_segments(params, 1));
    const auto [places, left_rows] = segment_of(params, side);
    const bool splits = any_lane(index <= last && left_rows != 0 && left_rows != places.count &&
                                 !is_diffuse(params, side.kv_head(params)));
    const int share = ceil_div(places.count, team * kWarpLanes) * kWarpLanes;
    const int first = places.first + warp % team * share;
    const Run own = {first, minimum(first + share, places.first + places.count)};

    SHARED int counts[kQuantizerWarps][kBins];
    UNROLL for (int i = 0; i < kLaneBins; ++i) counts[warp][own_bin(i)] = 0;
    sync_warp();
    if (splits) label(side, places, own, counts[warp]);
    sync_block();
    if (!splits) return;

    int of_team[kLaneBins] = {}, of_earlier_warps[kLaneBins] = {};
    NO_UNROLL for (int member = 0; member < team; ++member) {
      UNROLL for (int i = 0; i < kLaneBins; ++i) {
        const int count = counts[warp - warp % team + member][own_bin(i)];
        of_team[i] += count, of_earlier_warps[i] += member < warp % team ? count : 0;
      }
    }
    // Rows of the median's own bin go left in their order, until the left is full.
    int median = 0;
    UNROLL for (int bit = kBins / 2; bit > 0; bit /= 2) {
      if (count_below(of_team, median + bit) < left_rows) median += bit;
    }
    const int room = left_rows - count_below(of_team, median);
    const int below = count_below(of_earlier_warps, median);
    int ties = count_below(of_earlier_warps, median + 1) - below;
    int lefts = below + minimum(ties, room);
    const uint32_t* labels = side.grouping.labels + side.first_row();
    NO_UNROLL for (Run run = own; run.exists(); run = run.next()) {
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
  static constexpr int kBins = Direction::kBins, kLaneBins = kBins / kWarpLanes;
  static DEVICE int own_bin(int i) { return i * kWarpLanes + lane_index(); }

  struct Segment {
    Span places;
    int left_rows;  // none or all of them, if there is nothing to split
  };

  // The tree's segments are halved at the edges of blocks. The bits of a segment's number pick
  // a half.
  static DEVICE Segment segment_of(const Params& params, const Side& side) {
    const Span span = side.span();
    const int end = span.first + span.count;
    const int unit = params.cut_keys ? params.cut_keys : side.grouping.block_rows;
    int low = span.first / unit, high = ceil_div(end, unit);
    NO_UNROLL for (int level = params.level; level-- > 0;) {
      const int middle = (low + high + 1) / 2;
      const bool is_right = side.part >> level & 1;
      low = is_right ? middle : low, high = is_right ? high : middle;
    }
    if (params.cut_keys) low = 2 * side.part, high = low + 2;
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
  static DEVICE void label(const Side& side, Span places, Run run, int (&counts)[kBins]) {
    const PackedSketch* sketches = side.grouping.sketches + side.first_row();
    uint32_t* labels = side.grouping.labels + side.first_row();
    const Direction direction(side, sketches, places);
    NO_UNROLL for (; run.exists(); run = run.next()) {
      int rows[Run::kHeld];
      PackedSketch held[Run::kHeld];
      UNROLL for (int i = 0; i < Run::kHeld; ++i) rows[i] =
          run.has(i) ? side.row_at(run.place(i)) : 0;
      UNROLL for (int i = 0; i < Run::kHeld; ++i) held[i] = sketches[rows[i]];
      UNROLL for (int i = 0; i < Run::kHeld; ++i) {
        const int bin = direction.bin_of(unpack(held[i]));
        if (!run.has(i)) continue;
        labels[run.place(i)] = uint32_t(rows[i]) * kBins + bin;
        atomic_increment(&counts[bin]);
      }
    }
  }

  static DEVICE int count_below(const int (&counts)[kLaneBins], int end) {
    int sum = 0;
    UNROLL for (int i = 0; i < kLaneBins; ++i) sum += own_bin(i) < end ? counts[i] : 0;
    return warp_sum(sum);
  }
};

}  // namespace sageattn
