// The arguments of the decode, merge and mend kernels. The host compiler reads this too.
#pragma once
#include "abi/params.h"

namespace sageattn {

constexpr int kMergeWarps = 4, kMendWarps = 4;
constexpr int kDecodeRows = 16;  // of a thread block: a KV head's query heads, token by token
constexpr int kSliceChannels = 128, kMaxDecodeDim = 4 * kSliceChannels;

// What a launch on NVIDIA asks for.
constexpr int decode_shared_bytes(int dim) {
  return (dim <= 64 ? 35 : dim <= 128 ? 67 : 83) * 1024;
}

enum class StateType : int32_t { kFloat16, kBfloat16, kFloat32 };

// Partial results of attention: [part, batch, head, row, channel] outputs, and the log-sum-exp of
// each row. Either may be null. Strides count elements.
struct States {
  void* outputs;
  float* lses;
  int64_t output_strides[5], lse_strides[4];
  StateType type;
};

struct MergeParams {
  States first, rest;  // part 0, which may be `merged` itself, and the parts after it
  States merged;
  int32_t parts, batch, heads, rows, channels;
};

struct MendParams {
  Tensor bias;  // [batch, head, query, key], with contiguous keys
  Tensor q, k, v, out;
  float* lse;            // [batch, head, query], or null
  int32_t rows;          // of `out`, over all heads
  int32_t heads, group;  // query heads in all, and for each KV head
};

struct DecodeParams {
  Tensor q, k, v;
  Pages pages;
  const int32_t* lengths;  // [batch]
  States results;          // a part for each split
  int32_t query_heads, kv_heads, row_blocks, splits;
  int32_t window_left, window_right;
  uint32_t query_flip;  // XORed into each pair of Q's channels, so that QK is a negated score
  float score_scale;    // |scale| * log2(e)
  int32_t prefetches;   // one more step, to L2
};

static_assert(sizeof(MergeParams) == 312 && sizeof(MendParams) == 304 &&
                  sizeof(DecodeParams) == 344,
              "host and device must agree");

}  // namespace sageattn
