// Each mainloop's traits: how it divides the queries among thread blocks, and how it is launched.
#pragma once
#include <type_traits>

#include "abi/tiles.h"

namespace sageattn {

constexpr int kAllSharedBytes = -1;  // as many as the GPU gives one thread block

// With few keys, much of an item is the work around its loop, which three consumers hide best.
constexpr int kFewKeysQueries = 192;

// A work item of the Hopper loop has 64 queries for each consumer. Something must run on the tensor
// cores while a consumer exponentiates: its own last product, which takes the registers of a whole
// consumer, or the products of two others. Head dim 256 has room for two, whose products are long.
// So are those of 16-bit operands at 128.
template <int kDim, class Recipe>
struct HopperTiling {
  static constexpr int kQueries =
      kDim > (Recipe::kValueType == Number::kE4m3 || kIsExact<Recipe> ? 64 : 128) ? 128 : 192;
  static constexpr int kDynamicSharedBytes = kAllSharedBytes;
};

// A thread block of the warp-level loop on NVIDIA. A warp's slabs fill its registers. A consumer
// card's 100 KB hold two blocks of four warps or one of eight, and the driver takes 1 KB of each.
template <int kDim, class Recipe>
struct WarpTiling {
  static constexpr int kSlabs = kDim > 128 ? 1 : 2;
  static constexpr int kWarps = kDim > 128 ? 8 : 4;
  static constexpr int kQueries = kWarps * kSlabs * kWarpRows;
  static constexpr int kSharedBytes =
      Tile<kDim, Recipe>::kBytes * kStepKeysOf<kDim, Recipe> / kTileKeys +
      kQueries * Tile<kDim, Recipe>::kKeyRowBytes + (kIsExact<Recipe> ? 512 : 256);
  static_assert(kSharedBytes + 1024 <= 100 * 1024 * kWarps / 8);
  static constexpr int kDynamicSharedBytes = kSharedBytes;
  static constexpr bool kHoldsKeysAndValues = true;  // in shared memory, at the same time
};

// The same on RDNA, which gives a block 64 KiB. At head dim 256 the queries take half of that.
// Warps then read packed tiles where they lie, and 16-bit K and V take turns in one buffer.
template <int kDim, class Recipe>
struct WaveTiling {
  static constexpr int kSlabs = 1;
  static constexpr int kWarps = kDim > 128 && kIsExact<Recipe> ? 4 : 8;
  static constexpr int kQueries = kWarps * kSlabs * kWarpRows;
  static constexpr int kSharedBytes = 64 * 1024,
                       kDynamicSharedBytes = 0;  // at most, and all static
  static constexpr bool kHoldsKeysAndValues = kDim <= 128;
};

// The mainloops, as variants.h names them. A persistent one is launched with one thread block for
// each multiprocessor, which claims work items. Any other has a thread block for each item.
struct HopperLoop {
  static constexpr bool kIsPersistent = true;
  template <int kDim, class Recipe, bool kIsAmd>
  using Tiling = HopperTiling<kDim, Recipe>;
  template <int kDim, class Recipe>
  static constexpr bool kHasFewKeysKernel = kDim == 128 && std::is_same_v<Recipe, Fast>;
};

struct WarpLoop {
  static constexpr bool kIsPersistent = false;
  template <int kDim, class Recipe, bool kIsAmd>
  using Tiling = std::conditional_t<kIsAmd, WaveTiling<kDim, Recipe>, WarpTiling<kDim, Recipe>>;
  template <int kDim, class Recipe>
  static constexpr bool kHasFewKeysKernel = false;
};

// The loop that runs a variant. At head dim 256, Hopper's ring has room for one 16-bit tile only.
template <int kDim, class Recipe, class Loop>
using LoopAt = std::conditional_t<(kIsExact<Recipe> && kDim > 128), WarpLoop, Loop>;

}  // namespace sageattn
