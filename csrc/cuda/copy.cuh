// Asynchronous copies from the caller's tensors to shared memory, a chunk for each lane.
#pragma once
#include "common/base/rows.h"

namespace sageattn {

// 16 bytes from global to shared memory, or zeros with no read.
DEVICE void start_copy_or_clear(bool copies, void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(copies ? 16 : 0)
               : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Starts chunk i from position_of(i) to place_of(i). An odd view is copied before this returns.
template <int kCount, class Locate, class Place>
DEVICE void start_copies(const Rows& rows, Locate position_of, Place place_of) {
  if (rows.is_chunked()) {
    UNROLL for (int i = 0; i < kCount; ++i) {
      const Position at = position_of(i);
      start_copy_or_clear(rows.holds(at), place_of(i), rows.address(at));
    }
  } else {
    NO_UNROLL for (int i = 0; i < kCount; ++i) {
      *reinterpret_cast<Chunk*>(place_of(i)) = rows.gather(position_of(i));
    }
  }
}

}  // namespace sageattn
