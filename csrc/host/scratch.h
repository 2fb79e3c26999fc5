// The sizes of a call, their limits, and where each part of its scratch memory lies.
#pragma once
#include <cstdint>

#include "host/variant.h"

namespace sageattn {

constexpr int64_t kMaxCount = 1 << 30;  // of rows, heads and thread blocks, so sums fit in 32 bits
constexpr int kScratchAlignment = 128;

struct Sizes {
  int64_t batch, heads, queries, head_dim, kv_heads, keys;
  int64_t mask_batch, mask_heads, mask_rows;  // 0 with no mask
  int64_t offsets;                            // of a packed batch, whose `batch` is 1; else 0
  bool keeps_queries;

  // Offsets cut the rows into one more piece than there are offsets.
  int64_t samples() const { return offsets ? offsets + 1 : batch; }
  int64_t key_tiles() const;  // of one head of k
};

// Throws std::invalid_argument unless the kernels can count all that these sizes imply.
void check_sizes(const Sizes& sizes);
void require(bool holds, const char* what);

// In bytes. The work counter comes first. Only `slabs` has a size that depends on the queries.
struct ScratchLayout {
  ScratchLayout(const Format& format, const Sizes& sizes);
  int64_t sequences, mask_peaks, mask_flags, mask_visible, mask_live;
  int64_t statistics, key_steps, tiles, slabs, end;
};

}  // namespace sageattn
