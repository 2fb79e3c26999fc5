// The kernels that merge partial results. A lane adds a channel's parts in their order, so a row's
// bits depend on nothing but its own numbers. reference.merge states the same arithmetic.
#pragma once
#include "common/base/reduce.h"
#include "common/decode/exp_log.h"
#include "common/decode/states.h"

namespace sageattn {

// kRowWarps warps share a row, and the loads of kBatch parts are in flight together. A pass takes
// kPassChannels of the row.
template <int kRowWarps, int kBatch, int kPassChannels = kSliceChannels>
class Merger {
 public:
  static DEVICE void run(const MergeParams& params) {
    constexpr int kRows = kMergeWarps / kRowWarps;
    const uint32_t rows = params.rows, heads = params.heads;
    const int warp = from_first_lane(thread_index() / kWarpLanes);
    uint32_t index = block_index() * kRows + warp / kRowWarps;
    NO_UNROLL for (; index < params.batch * heads * rows; index += block_count() * kRows) {
      const int batch = index / rows / heads, head = index / rows % heads, row = index % rows;
      Merger merger(params, batch, head, row);
      merger.store(StateRow(params.merged, batch, head, row), params.channels);
    }
  }

 private:
  static constexpr int kRowThreads = kRowWarps * kWarpLanes;
  static constexpr int kLaneChannels = kPassChannels / kRowThreads;
  static_assert(kBatch <= kWarpLanes && (kRowWarps == 1 || kRowWarps == kMergeWarps));
  using Channels = int[kLaneChannels];
  using Sums = float[kLaneChannels];

  DEVICE Merger(const MergeParams& params, int batch, int head, int row)
      : first_(params.first, batch, head, row),
        rest_(params.rest, batch, head, row),
        others_(params.parts - 1) {}

  DEVICE void store(const StateRow& merged, int count) {
    const int thread = thread_index() % kRowThreads;
    if (count == 0) weigh();
    NO_UNROLL for (int first = 0; first < count; first += kPassChannels) {
      const auto channel = [&](int i) { return first + i * kRowThreads + thread; };
      Channels to_load;
      UNROLL for (int i = 0; i < kLaneChannels; ++i) to_load[i] = minimum(channel(i), count - 1);
      Sums sums;
      add_parts(sums, to_load);
      sync_row();
      UNROLL for (int i = 0; i < kLaneChannels; ++i) {
        if (channel(i) < count) merged.store(0, channel(i), sums[i]);
      }
    }
    if (!merged.has_lse()) return;
    sync_row();
    if (thread == 0) *merged.lse(0) = is_finite(max_) ? max_ + reproducible_log(total_) : max_;
  }

  // In place, a store overwrites what other lanes read.
  static DEVICE void sync_row() { kRowWarps == 1 ? sync_warp() : sync_block(); }

  // The weights are found while the first loads are in flight.
  DEVICE void add_parts(Sums& sums, const Channels& channels) {
    uint32_t of_first[1][kLaneChannels], of_rest[kBatch][kLaneChannels];
    first_.load(of_first, 0, 1, channels);
    rest_.load(of_rest, 0, others_, channels);
    weigh();
    fill(sums, max_ == minus_infinity() ? 0.0f : -0.0f);  // only -0 + x is x for every x
    add(sums, first_, of_first, lse_of(first_, 0));
    NO_UNROLL for (int part = 0; part < others_; part += kBatch) {
      if (part > 0) rest_.load(of_rest, part, others_, channels);
      add(sums, rest_, of_rest, lse_of_lane(part));
    }
  }

  // `lse` is that of the lane's own part. An empty part is left out, whatever its output holds.
  template <int kParts>
  DEVICE void add(Sums& sums, const StateRow& row, const uint32_t (&bits)[kParts][kLaneChannels],
                  float lse) const {
    const uint32_t present = lanes_where(lse != minus_infinity());
    const float shares = weight_of(lse) / total_;
    row.with_decoder([&](auto value_of) {
      UNROLL for (int i = 0; i < kParts; ++i) {
        const float share = from_common_lane(shares, i);
        UNROLL for (int c = 0; c < kLaneChannels; ++c) {
          sums[c] += present >> i & 1 ? share * value_of(bits[i][c]) : -0.0f;
        }
      }
    });
  }

  DEVICE void weigh() {
    const float first = lse_of(first_, 0);
    max_ = first;
    NO_UNROLL for (int part = 0; part < others_; part += kWarpLanes) {
      max_ = maximum_or_nan(max_, lse_of_lane(part));
    }
    max_ = across_warp(max_, MaximumOrNan());
    total_ = weight_of(first);
    NO_UNROLL for (int part = 0; part < others_; part += kBatch) {
      const float weight = weight_of(lse_of_lane(part));
      UNROLL for (int i = 0; i < kBatch; ++i) total_ += from_common_lane(weight, i);
    }
  }

  // FlashAttention-2 marks a row that saw no key with +inf.
  static DEVICE float lse_of(const StateRow& row, int part) {
    const float lse = *row.lse(part);
    return lse == -minus_infinity() ? minus_infinity() : lse;
  }
  DEVICE float lse_of_lane(int first_part) const {
    const int part = first_part + lane_index();
    return part < others_ ? lse_of(rest_, part) : minus_infinity();
  }
  DEVICE float weight_of(float lse) const { return reproducible_exp(lse - max_); }

  StateRow first_, rest_;
  int others_;         // the parts after the first
  float max_, total_;  // the largest log-sum-exp, and the parts' weights relative to it
};

}  // namespace sageattn
