// Hiding and biasing single scores, in the blocks whose flags ask for it.
#pragma once
#include "common/blocks.h"
#include "common/costs.h"

namespace sageattn {

// Masks a warp's 16 queries, kKeys keys at a time. It lives in shared memory, and its code keeps
// few values at once: the mainloops have no registers to spare for what is rare.
template <class Format, int kKeys>
class Masker {
  using Cost = typename Format::Type;
  static constexpr int kColumns = kKeys / kRowLanes, kCount = kLaneRows * kColumns;

 public:
  using Costs = Cost[kCount];

  Masker() = default;
  DEVICE Masker(const Params& params, const Work& work)
      : band_(params, work.batch), first_query_(work.first_query) {
    const MaskPlane mask(params, work.batch, work.head);
    visible_ = &mask.visible(0, 0), peaks_ = &mask.peak(0), entries_ = mask.address(0);
  }

  DEVICE void hide(Costs& costs, const Mask& mask, KeyBlock block, uint32_t first_key) const {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      end_scheduling_window();
      const int query = first_query_ + lane_row(row);
      const int first = band_.first(query) - first_key, end = band_.end(query) - first_key;
      const KeyBits* bits = visible_ + int64_t(block.tile()) * mask.rows + row_in_mask(mask, row);
      UNROLL for (int word = 0; word < kKeys / 32; ++word) {
        uint32_t visible = bits_between(first - 32 * word, end - 32 * word);
        if (block.has(kHides)) visible &= bits->word[first_key % kTileKeys / 32 + word];
        visible >>= first_column();
        UNROLL for (int n = 0; n < 32 / kRowLanes; ++n) {
          if (visible >> column_after_first(n) & 1) continue;
          costs[element(row, word * 32 / kRowLanes + n)] = Format::hidden();
        }
      }
    }
  }

  // Follows hide(). Scores take their bias as floats, and become costs again under a new map. They
  // are in natural units, as SDPA's are: a huge bias swallows them alike, and cannot overflow.
  DEVICE void add_bias(Costs& costs, ScoreMap& map, const Mask& mask, int first_key) const {
    float scores[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      const float score = Format::value(costs[i]) * (map.step[row_of_element(i)] * -kLn2);
      scores[i] = costs[i] == Format::hidden() ? minus_infinity() : score;
    }
    NO_UNROLL for (int key = first_key; key < first_key + kKeys; key += kRunKeys) {
      add_to_first_run(scores, mask, key);
      end_scheduling_window();
      move_first_run_last(scores);
    }
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float peak = maximum_or_nan(peaks_[row_in_mask(mask, row)], kLowestFloat);
      float top = kLowestFloat;
      UNROLL for (int n = 0; n < kColumns; ++n) top = maximum_or_nan(top, scores[element(row, n)]);
      top = across_row(top, [](float a, float b) { return maximum_or_nan(a, b); });
      UNROLL for (int n = 0; n < kColumns; ++n) {
        costs[element(row, n)] = Format::at_depth(top - scores[element(row, n)]);
      }
      map.step[row] = Format::kDepthStep, map.base[row] = (top - peak) * kLog2E;
    }
  }

 private:
  static constexpr int kRunKeys = 16, kRunColumns = kRunKeys / kRowLanes;

  DEVICE int row_in_mask(const Mask& mask, int row) const {
    return mask_row(mask, first_query_ + lane_row(row));
  }

  DEVICE void add_to_first_run(float (&scores)[kCount], const Mask& mask, int first_key) const {
    with_additive_entry(mask, [&](auto zero) {
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        const auto* entries = static_cast<const decltype(zero)*>(entries_) +
                              row_in_mask(mask, row) * mask.row_stride + first_key + first_column();
        UNROLL for (int n = 0; n < kRunColumns; ++n) {
          float& score = scores[element(row, n)];
          auto entry = zero;
          if (score != minus_infinity()) entry = entries[column_after_first(n)];
          score += entry.bias();
        }
      }
    });
  }

  // Registers have no indices. This lets a loop that is not unrolled reach them all.
  static DEVICE void move_first_run_last(float (&scores)[kCount]) {
    constexpr int kRun = kLaneRows * kRunColumns;
    UNROLL for (int i = 0; i < kRun; ++i) {
      const float first = scores[i];
      UNROLL for (int j = i; j + kRun < kCount; j += kRun) scores[j] = scores[j + kRun];
      scores[kCount - kRun + i] = first;
    }
  }

  Band band_;
  const KeyBits* visible_;
  const float* peaks_;
  const void* entries_;
  int first_query_;
};

// Flags lie in scratch memory, which is not trusted to say that a mask has biases to read.
DEVICE bool is_biased(const Params& params, KeyBlock block) {
  return block.has(kBiased) && params.mask.peaks;
}

}  // namespace sageattn
