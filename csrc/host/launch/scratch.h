// The sizes of a call, their limits, and where each part of its scratch memory lies.
#pragma once
#include <cstdint>
#include <initializer_list>

#include "abi/tiles.h"
#include "host/launch/variant.h"

namespace sageattn {

constexpr int64_t kMaxCount = 1 << 30;  // of rows, heads and thread blocks, so sums fit in 32 bits
constexpr int kScratchAlignment = 128;

struct Sizes {
  int64_t batch, heads, queries, head_dim, kv_heads, keys;
  int64_t mask_batch, mask_heads, mask_rows;  // 0 with no mask
  int64_t offsets;                            // of a packed batch, whose `batch` is 1; else 0
  bool keeps_queries;
  bool has_tails = false;

  // Offsets cut the rows into one more piece than there are offsets.
  int64_t samples() const { return offsets ? offsets + 1 : batch; }
  int64_t mean_keys() const { return offsets > 1 ? keys / (offsets - 1) : keys; }
  // A mask has a row for all queries, for each, or for each kMaskRows.
  int mask_row_shift() const { return mask_rows > 1 && mask_rows != queries ? kMaskRowShift : 0; }
  int64_t key_tiles() const;  // of one head of k
};

// Throws std::invalid_argument unless the kernels can count all that these sizes imply.
void check_sizes(const Sizes& sizes);
void require(bool holds, const char* what);
// Whether none is negative, and neither one nor their product is above kMaxCount.
bool is_countable(std::initializer_list<int64_t> factors);

// Hands out aligned parts of scratch memory, as offsets in bytes.
struct Parts {
  int64_t take(int64_t bytes) {
    const int64_t start = end;
    end += bytes + (-bytes & (kScratchAlignment - 1));
    return start;
  }
  int64_t end = 0;
};
template <class T>
void point(T*& pointer, uint8_t* scratch, int64_t offset) {
  pointer = static_cast<T*>(static_cast<void*>(scratch + offset));
}

// The counters come first. Unless a mask has rows, only the last two parts have sizes that depend
// on the queries, so keys that are packed once serve any number of them.
struct ScratchLayout : Parts {
  ScratchLayout(const Format& format, const Sizes& sizes);
  int64_t sequences, mask_peaks, mask_counts, mask_flags, mask_visible, mask_live;
  int64_t statistics, k_scales, tiles, slabs, guard_blocks;
};

}  // namespace sageattn
