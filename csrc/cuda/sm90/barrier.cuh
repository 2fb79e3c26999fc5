// Hopper's shared-memory barriers, the bulk copies that complete them, and warpgroup controls.
#pragma once
#include "platform.h"

namespace sageattn {

constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = kGroupThreads / kWarpLanes;

// True in one lane of a whole warp, always the same one.
DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// A phase ends when all arrivals and all expected bytes are in. Phases alternate in parity.
class Barrier {
 public:
  DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  DEVICE void arrive(int arrivals = 1) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  // Starts a copy from global memory whose bytes count towards this barrier.
  DEVICE void copy(void* to, const void* from, int bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(address())
        : "memory");
  }
  // The same for a box of a mapped tensor. What lies outside the tensor arrives as zeros.
  DEVICE void copy_box(void* to, const void* map, int channel, int row, int head, int batch) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
        "l"(map), "r"(channel), "r"(row), "r"(head), "r"(batch), "r"(address())
        : "memory");
  }

 private:
  DEVICE uint32_t address() const { return shared_address(&state_); }
  uint64_t state_;
};

// Makes this thread's shared-memory writes visible to the tensor cores and the copy engine.
DEVICE void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// One of the hardware's 16 barriers, for kWarps warps. Number 0 is sync_block()'s.
template <int kWarps>
struct NamedBarrier {
  DEVICE void wait() const {
    asm volatile("barrier.sync %0, %1;" ::"r"(number), "n"(kWarps * kWarpLanes) : "memory");
  }
  DEVICE void arrive() const {
    asm volatile("barrier.arrive %0, %1;" ::"r"(number), "n"(kWarps * kWarpLanes) : "memory");
  }

  int number;
};

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace sageattn
