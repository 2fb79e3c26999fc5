// The kernels of one code object, under the names that the host library asks for.
#pragma once
#include "common/pack.h"
#include "common/statistics.h"

#define SAGEATTN_KERNEL(name, threads, resident_blocks, ...)             \
  extern "C" __global__ void __launch_bounds__(threads, resident_blocks) \
      sageattn_##name(const __grid_constant__ Params params) {           \
    __VA_ARGS__::run(params);                                            \
  }

// `Attention` is a mainloop that takes a recipe.
#define SAGEATTN_RECIPE(name, Recipe, Attention, resident_blocks)                    \
  SAGEATTN_KERNEL(statistics_##name, kQuantizerThreads, 2, Statistics<kDim, Recipe>) \
  SAGEATTN_KERNEL(pack_##name, kQuantizerThreads, 2, Packer<kDim, Recipe>)           \
  SAGEATTN_KERNEL(attend_##name, Attention<Recipe>::kThreads, resident_blocks, Attention<Recipe>)

namespace sageattn {
constexpr int kDim = SAGEATTN_HEAD_DIM;
}
