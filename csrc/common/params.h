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

struct Params {
  Tensor q, k, v, out;
  float* lse;  // [batch, head, query], or null

  // Scratch memory, laid out in tiles.h. A "KV head" index runs over batch and heads together.
  int32_t* items_claimed;
  void* statistics;  // [KV head]
  float* key_steps;  // [KV head, tile]
  uint8_t* tiles;    // [KV head, tile]

  int32_t batch, query_heads, kv_heads;
  int32_t key_tiles;        // at least one, even with no keys
  int32_t scan_parts;       // thread blocks that share the scan of one head's K, or V
  int32_t heads_per_round;  // heads whose query blocks are scheduled together
  int32_t is_causal;
  float scale;        // the caller's
  float score_scale;  // |scale| * log2(e), over the gain of the two rotations
};

static_assert(sizeof(Tensor) == 56 && sizeof(Params) == 304, "host and device must agree");

}  // namespace sageattn
