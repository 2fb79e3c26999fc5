// Hiding and biasing single scores, in the blocks whose flags ask for it.
#pragma once
#include "common/schedule/blocks.h"
#include "common/softmax/scores.h"

namespace sageattn {

// Masks a warp's 16 queries, kKeys keys at a time. It lives in shared memory, and its code keeps
// few values at once: the mainloops have no registers to spare for what is rare.
// kHeld biases are in flight at a time. It serves all warps, whose queries lie kWarpQueries apart.
template <class Encoding, int kKeys, int kHeld, int kWarpQueries = kWarpRows>
class Masker {
  using NegScore = typename Encoding::Type;
  static constexpr int kColumns = kKeys / kRowLanes, kCount = kLaneRows * kColumns;

 public:
  using NegScores = NegScore[kCount];

  Masker() = default;
  // `queries` are those of the work item, of which `work` may be a part.
  DEVICE Masker(const Params& params, const Work& work, int queries)
      : band_(params, work.batch), first_query_(work.first_query) {
    const MaskPlane mask(params, work.batch, work.head);
    visible_ = &mask.visible(0, 0), peaks_ = &mask.peak(0), entries_ = mask.address(0);
    const uint32_t* estimated = estimated_of(params, work, queries);
    runs_ = estimated ? estimated - first_tail_tile(params, work.kv_head) : mask.runs(0);
  }

  // For kHidesRuns: a bit for each run of 4 keys that a warp sees.
  DEVICE uint32_t visible_runs(const Params& params, KeyBlock block, int warp) const {
    const int row = block.has(kIsTail) ? 0 : mask_row(params.mask, first_query(warp));
    return runs_[row * params.key_tiles + block.tile()];
  }
  // A tail tile shows the pools of the tiles that were left out, with the weight of all their keys.
  // This takes so few registers that a product may be in flight.
  DEVICE void hide_runs(NegScores& neg_scores, ScoreMap& map, KeyBlock block, uint32_t runs,
                        uint32_t first_key) const {
    const uint32_t visible = runs >> (first_key % kTileKeys + first_column()) / kTilePools;
    UNROLL for (int n = 0; n < kColumns; ++n) {
      if (visible >> column_after_first(n) / kTilePools & 1) continue;
      UNROLL for (int i = 0; i < kLaneRows; ++i) neg_scores[element(i, n)] = Encoding::hidden();
    }
    fill(map.base, block.has(kIsTail) ? kLog2PoolKeys : 0);
  }

  // For kNeedsFullMask.
  //
  // Between add_bias() and encode_again(), `neg_scores` holds the bits of biased float scores. They
  // are in natural units, as SDPA's are, so a huge bias rounds them alike and cannot overflow.
  DEVICE void apply(NegScores& neg_scores, ScoreMap& map, const Mask& mask, KeyBlock block,
                    uint32_t first_key) const {
    const bool has_bias = is_biased(mask, block);
    if (has_bias) add_bias(neg_scores, map, mask, first_key);
    hide_keys(neg_scores, has_bias, mask, block, first_key);
    if (has_bias) encode_again(neg_scores, map, mask);
  }

  // The parts of apply(), for a PV policy that takes the float scores as they are.
  //
  // Flags lie in scratch memory, which is not trusted to say that there are biases to read.
  static DEVICE bool is_biased(const Mask& mask, KeyBlock block) {
    return any_lane(block.has(kBiased) && mask.peaks);
  }

  DEVICE void add_bias(NegScores& neg_scores, const ScoreMap& map, const Mask& mask,
                       int first_key) const {
    prefetch_bias(mask, first_key + kTileKeys);
    UNROLL for (int first = 0; first < kColumns; first += kHeld) {
      float bias[kHeld];
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        // A mask with one row, however it is expanded, gives all of a lane's rows the same biases.
        if (row == 0 || mask.row_stride != 0) load_bias(bias, mask, row, first_key, first);
        UNROLL for (int i = 0; i < kHeld; ++i) {
          NegScore& x = neg_scores[element(row, first + i)];
          x = same_bits<NegScore>(
              multiply_add(Encoding::value(x), map.scale[row] * -kLn2, bias[i]));
          pin(x);
        }
      }
    }
  }

  DEVICE void hide_keys(NegScores& neg_scores, bool has_bias, const Mask& mask, KeyBlock block,
                        uint32_t first_key) const {
    if (!any_lane(block.has(kHides | kEdge))) return;
    const auto hidden = has_bias ? same_bits<NegScore>(minus_infinity()) : Encoding::hidden();
    hide(neg_scores, hidden, mask, block, first_key);
  }

  // Returns a row's largest float score, or the lowest float. `base` is the same in log2 units, and
  // leaves out the row's peak bias.
  DEVICE float find_row_max(const NegScores& scores, const Mask& mask, int row, float& base) const {
    const float peak = maximum_or_nan(peaks_[row_in_mask(mask, row)], kLowestFloat);
    float row_max = minus_infinity();
    UNROLL for (int n = 0; n < kColumns; ++n) {
      row_max = maximum_or_nan(row_max, same_bits<float>(scores[element(row, n)]));
    }
    row_max = across_row(row_max, MaximumOrNan());
    base = (row_max - peak) * kLog2E;
    return maximum(row_max, kLowestFloat);
  }

 private:
  DEVICE int first_query(int warp = thread_index() / kWarpLanes) const {
    return first_query_ + warp * kWarpQueries;
  }
  DEVICE int row_in_mask(const Mask& mask, int row) const {
    return mask_row(mask, first_query() + lane_row(row));
  }

  DEVICE void hide(NegScores& neg_scores, NegScore hidden, const Mask& mask, KeyBlock block,
                   uint32_t first_key) const {
    struct alignas(kKeys / 8) Words {
      uint32_t of[kKeys / 32];
    } words[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const KeyBits* bits = visible_ + int64_t(block.tile()) * mask.rows + row_in_mask(mask, row);
      fill(words[row].of, ~0u);
      if (block.has(kHides))
        words[row] = reinterpret_cast<const Words*>(bits)[first_key % kTileKeys / kKeys];
    }
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const int query = first_query() + lane_row(row);
      const int first = band_.first(query) - first_key, end = band_.end(query) - first_key;
      UNROLL for (int word = 0; word < kKeys / 32; ++word) {
        uint32_t visible = words[row].of[word] & bits_between(first - 32 * word, end - 32 * word);
        visible >>= first_column();
        UNROLL for (int n = 0; n < 32 / kRowLanes; ++n) {
          NegScore& x = neg_scores[element(row, word * 32 / kRowLanes + n)];
          if (!(visible >> column_after_first(n) & 1)) x = hidden;
          pin_if_eager(x);
        }
      }
    }
  }

  // A large mask is not in L2. Two lanes take each row.
  DEVICE void prefetch_bias(const Mask& mask, int first_key) const {
    const int row = mask_row(mask, first_query() + lane_index() / 2);
    const int key = minimum(first_key + int(lane_index() % 2) * kKeys / 2, band_.last_key());
    prefetch_to_l2(static_cast<const uint8_t*>(entries_) +
                   (row * mask.row_stride + key) * mask.entry_bytes);
  }

  DEVICE void load_bias(float (&bias)[kHeld], const Mask& mask, int row, int first_key,
                        int first) const {
    const int key = first_key + first_column();
    with_additive_entry(mask, [&](auto zero) {
      const auto* entries = static_cast<const decltype(zero)*>(entries_) +
                            row_in_mask(mask, row) * mask.row_stride + key;
      UNROLL for (int i = 0; i < kHeld; ++i) {
        const int column = column_after_first(first + i);
        auto entry = zero;
        if (column <= band_.last_key() - key) entry = entries[column];
        bias[i] = entry.bias();
      }
    });
  }

  // Encodes each score as its depth below the row max.
  DEVICE void encode_again(NegScores& neg_scores, ScoreMap& map, const Mask& mask) const {
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float row_max = find_row_max(neg_scores, mask, row, map.base[row]);
      map.scale[row] = Encoding::kDepthScale;
      UNROLL for (int n = 0; n < kColumns; ++n) {
        const float score = same_bits<float>(neg_scores[element(row, n)]);
        neg_scores[element(row, n)] = Encoding::at_depth(row_max - score);
        pin_if_eager(neg_scores[element(row, n)]);
      }
    }
  }

  Band band_;
  const KeyBits* visible_;
  const uint32_t* runs_;
  const float* peaks_;
  const void* entries_;
  int first_query_;
};

}  // namespace sageattn
