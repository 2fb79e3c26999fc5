// Declares a kernel: its name for the host library, its one argument, and the class that it runs.
#pragma once
#include <type_traits>

#include "platform.h"

namespace sageattn {
// The base of a kernel that calls await_earlier_kernels() itself, after work that need not wait.
struct StartsEarly {};
}  // namespace sageattn

#define SAGEATTN_ENTRY(name, Argument, threads, resident_blocks, ...)                         \
  KERNEL_ENTRY(threads, (resident_blocks)) sageattn_##name(KERNEL_ARGUMENT Argument params) { \
    if (!std::is_base_of_v<StartsEarly, __VA_ARGS__>) await_earlier_kernels();                \
    __VA_ARGS__::run(params);                                                                 \
  }
