// The one argument of every kernel. The host compiler reads this too, so types have fixed widths.
#pragma once
#include <cstdint>

namespace sageattn {

// A caller's 16-bit [batch, head, row, channel] tensor. Strides count elements.
struct Tensor {
  uint16_t* data;
  int64_t batch_stride, head_stride, row_stride, channel_stride;
  int32_t rows, channels;
  int32_t is_bfloat16;
  int32_t is_chunked;  // every run of 8 channels is contiguous and 16-byte aligned
};

struct Span {
  int32_t first, count;
};
// The rows of one sample.
struct alignas(16) Sequence {
  Span queries, keys;
};

// One bit for each key of a tile.
struct alignas(16) KeyBits {
  uint32_t word[4];
};

enum class MaskType : int32_t { kNone, kBool, kFloat16, kBfloat16, kFloat32 };

// A caller's [batch, head, row, key] mask. Each of the first three sizes is 1 or the call's own,
// and a "plane" index runs over the first two.
struct Mask {
  const void* data;
  int64_t batch_stride, head_stride, row_stride;  // keys are contiguous
  int32_t batch, heads, rows;
  MaskType type;
  int64_t entry_bytes;

  // What mask_scan.h finds in it.
  float* peaks;      // [plane, row]: the largest bias; null for a bool mask
  uint8_t* flags;    // [plane, block of rows, tile]
  KeyBits* visible;  // [plane, tile, row]
  KeyBits* live;     // [batch, KV head or 1, tile]: visible to any query
};

struct Params {
  Tensor q, k, v, out;
  Mask mask;
  float* lse;  // [batch, head, query], or null

  // A packed batch has these. Its samples share the rows of tensors whose batch stride is 0.
  const int32_t *query_offsets, *key_offsets;
  Sequence* sequences;  // [batch]

  // Scratch memory, laid out in tiles.h. A "KV head" index runs over batch and heads together.
  int32_t* items_claimed;
  void* statistics;  // [KV head]
  float* key_steps;  // [KV head, tile]
  uint8_t* tiles;    // [KV head, tile]
  void* slabs;       // [batch, head, 16 queries] if Q is quantized ahead, or null

  int32_t batch, query_heads, kv_heads;
  int32_t key_tiles;        // of one head of `k`; at least one, even with no keys
  int32_t scan_parts;       // thread blocks that share the scan of one head's K, or V
  int32_t heads_per_round;  // heads whose query blocks are scheduled together
  int32_t has_int8_values;
  int32_t is_causal;
  int32_t window_left, window_right;
  float scale;        // the caller's
  float score_scale;  // |scale| * log2(e), over the gain of the two rotations
};

static_assert(sizeof(Tensor) == 56 && sizeof(Mask) == 88 && sizeof(Params) == 432,
              "host and device must agree");

}  // namespace sageattn
