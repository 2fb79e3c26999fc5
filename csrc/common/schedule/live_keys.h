// The keys of one KV head that some query sees. The rest read as zeros, whatever they hold.
#pragma once
#include "common/schedule/mask_layout.h"
#include "common/schedule/sequences.h"

namespace sageattn {

// One from each 256th of `count`, jittered so that the stride cannot match a video's frame size.
DEVICE int sampled_rank(int i, int count) {
  return int64_t(i * 256 + (i * 157 + 128) % 256) * count >> 16;
}

class LiveKeys {
 public:
  LiveKeys() = default;
  // `head` counts the sample's KV heads.
  DEVICE LiveKeys(const Params& params, int batch, int head) : words_(nullptr) {
    const Band band(params, batch);
    first_ = band.first(0), end_ = maximum(first_, band.end(band.last_query()));
    const int64_t kv_head = batch * params.kv_heads + head;
    order_ = params.key_order ? params.key_order + kv_head * params.k.rows : nullptr;
    if (params.mask.type == MaskType::kNone) return;
    const int query_head = head * (params.query_heads / params.kv_heads);
    words_ = MaskPlane(params, batch, query_head).live()->word;
  }

  DEVICE bool has(int key) const {
    return first_ <= key && key < end_ && (!words_ || words_[key / 32] >> key % 32 & 1);
  }
  // The row to load for a key.
  DEVICE int row(int key) const { return has(key) ? row_in(order_, key) : kNoRow; }

  // The same for the keys from `first` to the next multiple of 32, with one look at the mask.
  struct Run {
    uint32_t bits;
    int first;
    const int32_t* order;
    DEVICE int row(int i) const { return bits >> i & 1 ? row_in(order, first + i) : kNoRow; }
  };
  DEVICE Run run_from(int first) const {
    const uint32_t unmasked = words_ ? words_[first / 32] >> first % 32 : ~0u;
    return {unmasked & bits_between(first_ - first, end_ - first), first, order_};
  }

  // Calls visit(row_of) with the same, for a pass over all keys in any order. With no mask that is
  // memory's, which is faster.
  template <class Visit>
  DEVICE void in_any_order(Visit visit) const {
    if (words_) return visit([&](int key) { return row(key); });
    visit([&](int key) { return first_ <= key && key < end_ ? key : kNoRow; });
  }

  // The whole thread block fills `rows` with live keys, spread evenly. Returns their number.
  DEVICE int sample(int (&rows)[kSampleRows]) const {
    static_assert(kSampleRows == kQuantizerThreads);
    const int i = thread_index();
    int total = end_ - first_;
    rows[i] = row(words_ ? sampled_by_rank(i, total) : first_ + sampled_rank(i, total));
    sync_block();
    return total;
  }

 private:
  // An order is the caller's, so it may hold anything: a row out of range reads as zeros.
  static DEVICE int row_in(const int32_t* order, int key) {
    return order ? order[key] & kNoRow : key;
  }

  // Each thread counts the live keys in a run of words, and then looks for one key by its rank.
  DEVICE int sampled_by_rank(int i, int& total) const {
    const int words = ceil_div(end_, 32), run = ceil_div(words, kSampleRows);
    SHARED int counts[kSampleRows];
    int count = 0;
    for (int word = i * run; word < minimum((i + 1) * run, words); ++word) {
      count += count_bits(words_[word]);
    }
    counts[i] = count;
    sync_block();

    total = 0;
    for (int each : counts) total += each;
    if (total == 0) return kNoRow;
    int rank = sampled_rank(i, total), word = 0;
    for (int r = 0; rank >= counts[r]; ++r, word += run) rank -= counts[r];
    for (; rank >= count_bits(words_[word]); ++word) rank -= count_bits(words_[word]);
    uint32_t bits = words_[word];
    for (; rank > 0; --rank) bits &= bits - 1;
    return word * 32 + lowest_bit(bits);
  }

  const int32_t* order_;
  const uint32_t* words_;
  int first_, end_;
};

}  // namespace sageattn
