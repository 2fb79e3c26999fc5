// The launches of the 8-bit cache, but for its decoding. No torch in here.
#pragma once
#include "abi/byte_cache.h"

namespace sageattn {

// It then stores k and v, if they have rows.
void launch_edit(int gpu_index, int target, const CacheParams& params);
void launch_widening(int gpu_index, int target, const CacheParams& params);
void launch_survey(int gpu_index, int target, const VouchParams& params);
void launch_vouching(int gpu_index, int target, const VouchParams& params);

}  // namespace sageattn
