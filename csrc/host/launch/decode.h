// The launches of decoding, merging and mending. No torch in here.
#pragma once
#include "abi/decode_params.h"
#include "host/launch/variant.h"

namespace sageattn {

constexpr int kMaxSplits = 1024;

// `params` describes the call: its tensors, pages, lengths, heads, splits and window. Several
// splits leave their results in `scratch`, which holds decode_floats(), and are then merged.
void launch_decode(int gpu_index, int target, int batch, double scale, DecodeParams params,
                   float* scratch);
int64_t decode_floats(int batch, const DecodeParams& params);

void launch_merge(int gpu_index, int target, const MergeParams& params);
void launch_mend(int gpu_index, int target, const MendParams& params);

}  // namespace sageattn
