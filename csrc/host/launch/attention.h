// The launches of one attention call. No torch in here.
#pragma once
#include "host/launch/scratch.h"

namespace sageattn {

// What a call launches. These combine by OR.
enum Tasks { kPrepareKeys = 1, kPackQueries = 2, kAttend = 4, kAttendFewKeys = 8 };

// Such a call attends with its inputs at hand, and so can redo the blocks that trip the guard.
constexpr bool is_whole_call(int tasks) {
  return (tasks & kPrepareKeys) && (tasks & (kAttend | kAttendFewKeys));
}

// `params` describes the call: its tensors, mask, offsets and band. The rest is filled in here,
// except `items_claimed` when K is not packed now: that must point to a zero.
void launch_attention(int gpu_index, Variant variant, const Sizes& sizes, int tasks, double scale,
                      Params params, uint8_t* scratch);

}  // namespace sageattn
