// The kernels that read a mask once, so that most blocks of scores never read it: they find each
// row's peak bias, each entry's visibility, each block's flags, and the keys that anyone sees.
#pragma once
#include "common/base/reduce.h"
#include "common/schedule/mask_layout.h"
#include "common/schedule/sequences.h"

namespace sageattn {

// A mask of one row stands for every query.
DEVICE Span band_of_row(const Params& params, int query) {
  const Band band(params, 0);
  const int first = band.first(query), last_query = query + (1 << params.mask.row_shift) - 1;
  return {first, band.end(params.mask.rows == 1 ? band.last_query() : last_query) - first};
}

// The flag for a visible key in one of the words of KeyBits.
DEVICE uint32_t half_seen_by(int word) { return word < 2 ? kFirstHalfSeen : kSecondHalfSeen; }

// An exact call has no other kernel that could clear its work counter.
struct Clearer {
  static DEVICE void run(const Params& params) {
    const int i = block_index() * kQuantizerThreads + thread_index();
    if (i == 0) *params.items_claimed = 0;
    if (i < count_live_tiles(params)) params.mask.live[i] = {};
    if (params.mask.counts && i < count_mask_rows(params.mask)) params.mask.counts[i] = 0;
  }
};

// A thread block takes one row of an additive mask.
class PeakFinder {
 public:
  static DEVICE void run(const Params& params) {
    const int plane = block_index() / params.mask.rows, row = block_index() % params.mask.rows;
    const MaskPlane mask(params, plane / params.mask.heads, plane % params.mask.heads);
    const Span keys = band_of_row(params, row);
    float peak = minus_infinity();
    with_additive_entry(params.mask, [&](auto entry) {
      const auto* entries = mask.entries<decltype(entry)>(row);
      for (int first = thread_index(); first < keys.count; first += kHeld * kQuantizerThreads) {
        UNROLL for (int i = 0; i < kHeld; ++i) {
          const int key = keys.first + minimum(first + i * kQuantizerThreads, keys.count - 1);
          peak = maximum_or_nan(peak, entries[key].bias());
        }
      }
    });

    peak = across_warp(peak, MaximumOrNan());
    SHARED float of_warp[kQuantizerWarps];
    if (lane_index() == 0) of_warp[thread_index() / kWarpLanes] = peak;
    sync_block();
    UNROLL for (float other : of_warp) peak = maximum_or_nan(peak, other);
    if (thread_index() == 0) mask.peak(row) = peak;
  }

 private:
  static constexpr int kHeld = 16;  // loads in flight
};

// A warp takes one block of rows by one tile of keys, with a lane for every 32nd key.
class MaskClassifier {
 public:
  static DEVICE void run(const Params& params) {
    const int block = block_index() * kQuantizerWarps + thread_index() / kWarpLanes;
    if (block >= count_mask_blocks(params)) return;
    const int tile = block % params.key_tiles, stripe = block / params.key_tiles;
    const int stripes = count_stripes(params.mask.rows, params.mask.row_shift),
              plane = stripe / stripes;
    const MaskPlane mask(params, plane / params.mask.heads, plane % params.mask.heads);
    const auto classify_as = [&](auto entry) {
      classify<decltype(entry)>(params, mask, stripe % stripes * kMaskRows, tile);
    };
    params.mask.peaks ? with_additive_entry(params.mask, classify_as) : classify_as(BoolEntry());
  }

 private:
  static constexpr int kWords = kTileKeys / kWarpLanes;
  static constexpr int kHeldRows = 4;  // whose loads are in flight together

  template <class Entry>
  static DEVICE void classify(const Params& params, const MaskPlane& mask, int first_query,
                              int tile) {
    const int shift = params.mask.row_shift, first_row = first_query >> shift;
    const int end_row = minimum(first_row + (kMaskRows >> shift), params.mask.rows);
    const int first_key = tile * kTileKeys + lane_index();
    KeyBits live = {};
    bool hides = false, is_biased = false;
    NO_UNROLL for (int rows = first_row; rows < end_row; rows += kHeldRows) {
      const auto query = [&](int i) { return minimum(rows + i, end_row - 1) << shift; };
      Entry entries[kHeldRows][kWords] = {};
      bool in_band[kHeldRows][kWords];
      UNROLL for (int i = 0; i < kHeldRows; ++i) {
        const Span band = band_of_row(params, query(i));
        UNROLL for (int word = 0; word < kWords; ++word) {
          const int key = first_key + word * kWarpLanes;
          in_band[i][word] = key >= band.first && key - band.first < band.count;
          if (in_band[i][word]) entries[i][word] = mask.entries<Entry>(query(i))[key];
        }
      }
      UNROLL for (int i = 0; i < kHeldRows; ++i) {
        const float peak = sizeof(Entry) == 1 ? 0 : mask.peak(query(i));
        KeyBits visible;
        int count = 0;
        UNROLL for (int word = 0; word < kWords; ++word) {
          const float bias = entries[i][word].bias();
          const bool is_hidden = bias == minus_infinity() || peak - bias >= kHidingDepth;
          const bool is_visible = in_band[i][word] && !is_hidden;
          hides |= in_band[i][word] && is_hidden;
          is_biased |= is_visible && (bias != peak || absolute(peak) > kLargestPlainPeak);
          live.word[word] |= visible.word[word] = lanes_where(is_visible);
          count += count_bits(visible.word[word]);
        }
        if (lane_index() == 0) mask.visible(query(i), tile) = visible;
        if (lane_index() == 0 && params.mask.counts && count > 0 && rows + i < end_row) {
          atomic_add(&mask.count(query(i)), count);
        }
      }
    }

    uint32_t flags = (any_lane(hides) ? kHides : 0) | (any_lane(is_biased) ? kBiased : 0);
    UNROLL for (int word = 0; word < kWords; ++word) {
      if (live.word[word] == 0) continue;
      flags |= half_seen_by(word);
      if (lane_index() == 0) atomic_or(&mask.live()[tile].word[word], live.word[word]);
    }
    if (lane_index() == 0) mask.flags(first_query)[tile] = flags;
  }
};

// For a mask of blocks. A warp takes some of its rows by 32 tiles, with a lane for each tile.
struct BlockMaskClassifier {
  static DEVICE void run(const Params& params) {
    const int scan = block_index() * kQuantizerWarps + thread_index() / kWarpLanes;
    if (scan >= count_block_mask_scans(params)) return;
    const int across = ceil_div(params.key_tiles, kWarpLanes);
    const int down = ceil_div(params.mask.rows, kBlockMaskRows), plane = scan / across / down;
    const MaskPlane mask(params, plane / params.mask.heads, plane % params.mask.heads);
    const int tile = scan % across * kWarpLanes + lane_index();
    const int first_row = scan / across % down * kBlockMaskRows;
    const bool exists = tile < params.key_tiles;

    KeyBits live = {};
    NO_UNROLL for (int row = first_row; row < minimum(first_row + kBlockMaskRows, params.mask.rows);
                   ++row) {
      const int query = row * kMaskRows;
      const Span band = band_of_row(params, query);
      uint32_t runs = 0, flags = 0;
      int count = 0;
      UNROLL for (int word = 0; word < 4; ++word) {
        const int key = tile * kTileKeys + 32 * word;
        if (key >= params.k.rows || !mask.entries<uint8_t>(query)[key / (kTileKeys / 2)]) continue;
        const uint32_t visible = bits_between(band.first - key, band.first + band.count - key);
        runs |= 0xffu << 8 * word, live.word[word] |= visible, count += count_bits(visible);
        if (visible) flags |= half_seen_by(word);
      }
      if (exists) {
        mask.runs(query)[tile] = runs;
        mask.flags(query)[tile] = flags | (~runs ? kHidesRuns : 0);
      }
      count = warp_sum(count);
      if (lane_index() == 0 && params.mask.counts) atomic_add(&mask.count(query), count);
    }
    UNROLL for (int word = 0; word < 4; ++word) {
      if (live.word[word]) atomic_or(&mask.live()[tile].word[word], live.word[word]);
    }
  }
};

}  // namespace sageattn
