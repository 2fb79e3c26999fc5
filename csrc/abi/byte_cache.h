// The 8-bit KV cache, and the arguments of its kernels. docs/contributing/cache.md explains them.
#pragma once
#include "abi/decode_params.h"

namespace sageattn {

constexpr int kCacheThreads = 256, kMaxStoredDim = 256;
constexpr int kShareChannels = 16;  // of a row, that one lane holds
constexpr int kWideningTurns = 8;   // the rows that one lane widens

// The cache's own limits. Those on a row's and a head's noise are the guard's.
constexpr float kMostKeyNoise = 1;  // of any one score, in decoding
// Of an output row, from the rounding of K and from that of V.
constexpr float kMostKeyError = 0.08f, kMostValueError = 0.03f;
constexpr float kNormOfZeros = 0x1p-90f;  // more than a row of zeros seems to have, by its scale

// A Gaussian row's integers have about this root mean square. Those of V never have a larger mean
// magnitude, so that a value's scale tells its norm.
constexpr float kValueSteps = 48;

// The bytes of a stored row. Each size is a Hadamard matrix's, or three times one.
constexpr int stored_width(int head_dim) {
  const int unit = head_dim <= 64 ? 16 : head_dim <= 128 ? 32 : 64;
  return (head_dim + unit - 1) / unit * unit;
}

// Which slots one sample fills. Its sinks have the first slots, and its other keys a ring of the
// rest.
struct alignas(16) Occupancy {
  int32_t length;
  int32_t oldest;       // the place in that ring of the first key after the sinks
  int32_t written;      // by the last edit, as the newest keys
  int32_t has_refused;  // an edit, and so lacks keys that the caller expects
};

struct ByteCache {
  uint8_t *keys, *values;  // [batch, head, slot, width]: integers plus 128
  uint16_t* scales;        // [batch, head, slot, 2]: bfloat16, of the key and of its value
  Occupancy* occupancy;    // [batch]
  int32_t batch, heads, capacity, sinks, width;
  int32_t row_lanes;  // that share a row: a power of two, so some may hold nothing

  constexpr int rotated_channels() const { return width & -width; }  // that one matrix mixes
  constexpr int block_rows() const { return kCacheThreads / row_lanes; }
};

// A roll is an append that first evicts as many keys as it must.
enum class Edit : int32_t { kAppend, kRoll, kOverwrite, kEvict, kDrop };

// k and v are the rows to store, or those to fill. Their last row is a sample's newest key.
struct CacheParams {
  ByteCache cache;
  Tensor k, v;
  const int32_t* counts;  // [batch]: the keys that an edit concerns, or null if all have `count`
  int32_t count;
  Edit edit;
};

// Bools, whose last column is a sample's newest key. Keys before their first column are hidden.
struct CacheMask {
  const uint8_t* data;
  int64_t batch_stride, head_stride, row_stride;
  int32_t columns;
};

// Decoding leaves a rotated row, and after it these means under the row's weights. The last is that
// of s * (score + log2 s), where s is a value's scale and the score is in log2 units.
enum Tally { kScoreVariance, kValueScale, kValueLog, kTallies };

struct ByteDecodeParams : DecodeParams {
  ByteCache cache;
  CacheMask mask;  // its data may be null
};

// What stands in for the tallies where a mainloop has attended. Each is [batch, head of q].
enum Finding {
  kMeanScoreVariance,  // over a sample of the queries, against the coarsest key
  kLargestKeyScale,
  kMeanValueScale,
  kNarrowValueNorm,  // 0, or the variation of one channel if V varies in few
  kFindings
};

struct VouchParams {
  ByteCache cache;
  Tensor q, out, v;       // v is widened, for a survey
  float* lse;             // [batch, head, query], or null with a survey
  const float* decoded;   // [batch, head, query, width + kTallies], or null
  float* survey;          // [finding, batch, head], in place of that
  const int32_t* counts;  // [batch, head, query]: the keys that a mask shows, or null
  uint8_t* unserved;      // [batch, head], or null
  int32_t query_heads, window_left, window_right;
  int32_t least_length, most_length;  // for which the call was set up
  float scale;                        // the caller's, without its sign
};

static_assert(sizeof(CacheParams) == 184 && sizeof(ByteDecodeParams) == 440 &&
                  sizeof(VouchParams) == 288,
              "host and device must agree");

}  // namespace sageattn
