// Reading the caller's mask, and finding what mask_scan.h has written about it.
#pragma once
#include "abi/tiles.h"
#include "common/base/bits.h"

namespace sageattn {

// What a block of scores needs. Those that come from the mask combine by OR.
enum BlockFlags : uint32_t {
  kFirstHalfSeen = 1,  // some entry of its first 64 keys is visible
  kHides = 2,          // some entry inside the band is not
  kBiased = 4,         // some visible entry's bias is not its row's peak
  kHidesRuns = 8,      // runs of 4 keys are hidden, from at least 64 queries at a time
  kEdge = 16,          // the band ends in it
  kIsTail = 32,        // its keys are pools
  kSecondHalfSeen = 64,
  kSeen = kFirstHalfSeen | kSecondHalfSeen,
  kOfMask = kSeen | kHides | kBiased | kHidesRuns,
  kNeedsFullMask = kHides | kBiased | kEdge,
  kNeedsMask = kNeedsFullMask | kHidesRuns,
};

// The runs of 4 keys in a tile's halves.
constexpr uint32_t kFirstHalfRuns = 0xffff, kSecondHalfRuns = ~kFirstHalfRuns;

// The keys from `first` to `end` - 1, among keys 0 to 31.
DEVICE uint32_t bits_between(int first, int end) { return low_bits(end) & ~low_bits(first); }

// Rows past the last act as the last.
DEVICE int mask_row(const Mask& mask, int query) {
  return minimum(query >> mask.row_shift, mask.rows - 1);
}

// The part of a mask that one head of one sample uses.
class MaskPlane {
 public:
  DEVICE MaskPlane(const Params& params, int batch, int head)
      : params_(params),
        mask_(params.mask),
        batch_(minimum(batch, mask_.batch - 1)),
        head_(minimum(head, mask_.heads - 1)) {}

  DEVICE float& peak(int query) const { return mask_.peaks[index() * mask_.rows + row(query)]; }
  DEVICE int& count(int query) const { return mask_.counts[index() * mask_.rows + row(query)]; }
  DEVICE uint8_t* flags(int query) const {
    const int64_t block = index() * count_stripes(mask_.rows, mask_.row_shift) +
                          (row(query) << mask_.row_shift) / kMaskRows;
    return mask_.flags + block * params_.key_tiles;
  }
  DEVICE KeyBits& visible(int query, int tile) const {
    return mask_.visible[(index() * params_.key_tiles + tile) * mask_.rows + row(query)];
  }
  DEVICE uint32_t* runs(int query) const {
    return mask_.runs + (index() * mask_.rows + row(query)) * params_.key_tiles;
  }
  // Shared by the heads of a group.
  DEVICE KeyBits* live() const {
    const int heads = live_heads(mask_.heads, params_.kv_heads);
    return mask_.live + int64_t(batch_ * heads + head_ / (mask_.heads / heads)) * params_.key_tiles;
  }

  DEVICE const void* address(int query) const {
    const int64_t entry =
        batch_ * mask_.batch_stride + head_ * mask_.head_stride + row(query) * mask_.row_stride;
    return static_cast<const uint8_t*>(mask_.data) + entry * mask_.entry_bytes;
  }
  template <class Entry>
  DEVICE const Entry* entries(int query) const {
    return static_cast<const Entry*>(address(query));
  }

 private:
  DEVICE int64_t index() const { return batch_ * mask_.heads + head_; }
  DEVICE int row(int query) const { return mask_row(mask_, query); }

  const Params& params_;
  const Mask& mask_;
  int batch_, head_;
};

// A mask's entries, each with the bias that it stands for.
struct BoolEntry {
  uint8_t bits;
  DEVICE float bias() const { return bits ? 0 : minus_infinity(); }
};
struct Float16Entry {
  uint16_t bits;
  DEVICE float bias() const { return float16_to_float(bits); }
};
struct Bfloat16Entry {
  uint16_t bits;
  DEVICE float bias() const { return bfloat16_to_float(bits); }
};
struct Float32Entry {
  float value;
  DEVICE float bias() const { return value; }
};

// Calls visit() with an entry of an additive mask's type, so that loops hold no test of it.
template <class Visit>
DEVICE void with_additive_entry(const Mask& mask, Visit visit) {
  if (mask.type == MaskType::kFloat16) {
    visit(Float16Entry());
  } else if (mask.type == MaskType::kBfloat16) {
    visit(Bfloat16Entry());
  } else {
    visit(Float32Entry());
  }
}

}  // namespace sageattn
