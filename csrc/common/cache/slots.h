// Finding a sample's keys in the 8-bit cache, and the kernel that changes which keys it has.
#pragma once
#include "abi/byte_cache.h"
#include "platform.h"

namespace sageattn {

// An occupancy is the caller's, so it may hold anything.
DEVICE Occupancy occupancy_of(const ByteCache& cache, int batch) {
  Occupancy own = cache.occupancy[batch];
  own.length = minimum(maximum(own.length, 0), cache.capacity);
  own.oldest = minimum(maximum(own.oldest, 0), cache.capacity - cache.sinks - 1);
  return own;
}

// Those of one KV head.
class Slots {
 public:
  DEVICE Slots(const ByteCache& cache, int batch, int head)
      : occupancy(occupancy_of(cache, batch)), cache_(cache) {
    const int64_t first = int64_t(batch * cache.heads + head) * cache.capacity;
    keys_ = cache.keys + first * cache.width, values_ = cache.values + first * cache.width;
    scales_ = reinterpret_cast<uint32_t*>(cache.scales) + first;
  }

  // For a key from 0 to the length.
  DEVICE uint32_t of(int key) const {
    const int unwrapped = key < cache_.sinks ? key : key + occupancy.oldest;
    return unwrapped - (unwrapped < cache_.capacity ? 0 : cache_.capacity - cache_.sinks);
  }
  // `side` is 0 for K and 1 for V.
  DEVICE uint8_t* bytes(int side, uint32_t slot, uint32_t first) const {
    return (side ? values_ : keys_) + first + uint64_t(slot) * uint32_t(cache_.width);
  }
  // That of K in the low half, and that of V in the high one.
  DEVICE uint32_t& scales(uint32_t slot) const { return scales_[slot]; }

  const Occupancy occupancy;

 private:
  const ByteCache& cache_;
  uint8_t *keys_, *values_;
  uint32_t* scales_;
};

// A thread for each sample. One that the edit does not fit keeps its keys, and is marked.
class Editor {
 public:
  static DEVICE void run(const CacheParams& params) {
    const ByteCache& cache = params.cache;
    const int batch = block_index() * kCacheThreads + thread_index();
    if (batch >= cache.batch) return;
    Occupancy own = occupancy_of(cache, batch);
    const Edit edit = params.edit;
    const int asked = params.counts ? params.counts[batch] : params.count;
    const int count = minimum(maximum(asked, 0), cache.capacity);

    const int written = edit <= Edit::kOverwrite ? count : 0;
    const int dropped = edit == Edit::kOverwrite || edit == Edit::kDrop ? count : 0;
    const int excess = written - dropped - (cache.capacity - own.length);
    const int evicted = edit == Edit::kEvict ? count : edit == Edit::kRoll ? maximum(excess, 0) : 0;
    const bool fits = count == asked && written <= params.k.rows && dropped <= own.length &&
                      excess <= evicted && evicted <= maximum(own.length - cache.sinks, 0);
    if (fits) {
      own.length += written - dropped - evicted;
      own.oldest = uint32_t(own.oldest + evicted) % (cache.capacity - cache.sinks);
    }
    own.written = fits ? written : 0, own.has_refused |= !fits;
    cache.occupancy[batch] = own;
  }
};

}  // namespace sageattn
