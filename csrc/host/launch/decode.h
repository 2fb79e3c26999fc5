// The launches of decoding, merging and mending. No torch in here.
#pragma once
#include "abi/byte_cache.h"
#include "host/launch/variant.h"

namespace sageattn {

constexpr int kMaxSplits = 1024;

// `params` describes the call: q, its heads, splits and window, and an 8-bit cache or else pages.
// Several splits leave their results in `scratch`, which holds decode_floats(), and are then
// merged.
void launch_decode(int gpu_index, int target, int batch, double scale, ByteDecodeParams params,
                   float* scratch);
int decoded_columns(const ByteDecodeParams& params);
int64_t decode_floats(int batch, const ByteDecodeParams& params);

void launch_merge(int gpu_index, int target, const MergeParams& params);
void launch_mend(int gpu_index, int target, const MendParams& params);

}  // namespace sageattn
