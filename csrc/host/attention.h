// One quantized attention call: its scratch memory and its three launches. No torch in here.
#pragma once
#include <cstdint>

#include "common/params.h"

namespace sageattn {

enum class Precision : int64_t { kFast, kAccurate };  // as numbered in sageattn/_ops.py

// Which kernels to run. The target decides the mainloop, and with it the layout of the tiles.
struct Variant {
  static constexpr int kPtx = 0, kHopper = 90;
  int target;  // 80 for the code objects named sm80, and so on
  Precision precision;
};

constexpr int kMaxHeadDim = 128;
constexpr int kMaxCount = 1 << 30;  // of rows, heads and thread blocks, so sums fit in 32 bits
constexpr int kScratchAlignment = 128;

// Where each part of the scratch memory starts, in bytes. The work counter comes first.
struct ScratchLayout {
  ScratchLayout(Variant variant, int64_t kv_heads, int64_t keys, int head_dim);
  int64_t statistics, key_steps, tiles, end;
};

// `params` describes the call: its tensors, head counts and is_causal. The rest is filled in here.
void launch_attention(int gpu_index, Variant variant, double scale, Params params,
                      uint8_t* scratch);

}  // namespace sageattn
