// How each mainloop divides the queries among thread blocks and warps.
#pragma once
#include <type_traits>

#include "abi/tiles.h"

namespace sageattn {

// Of a work item of the Hopper loop, 64 for each consumer. Something must run on the tensor cores
// while a consumer exponentiates: its own last product, which takes the registers of a whole
// consumer, or the products of two others. Head dim 256 has room for two, whose products are long.
template <int kDim, class Recipe>
constexpr int kHopperQueries = kDim > (Recipe::kValueType == Number::kE4m3 ? 64 : 128) ? 128 : 192;

// With few keys, much of an item is the work around its loop, which three consumers hide best.
constexpr int kFewKeys = 1024, kFewKeysQueries = 192;
template <int kDim, class Recipe>
constexpr bool kHasFewKeysKernel = kDim == 128 && std::is_same_v<Recipe, Fast>;

// A thread block of the warp-level loop on NVIDIA. A warp's slabs fill its registers, and the block
// fits the 99 KB of a consumer card.
template <int kDim, class Recipe>
struct WarpTiling {
  static constexpr int kSlabs = kDim > 128 ? 1 : 2;
  static constexpr int kWarps = kDim > 128 && !kIsExact<Recipe> ? 8 : 4;
  static constexpr int kQueries = kWarps * kSlabs * kWarpRows;
  static constexpr int kSharedBytes = Tile<kDim, Recipe>::kBytes * kStepKeys / kTileKeys +
                                      kWarps * kSlabs * (sizeof(QuerySlab<kDim, Recipe>) + 128) +
                                      640;
  static_assert(kSharedBytes <= 99 * 1024);
  static constexpr bool kCopiesTiles = true;  // to shared memory
};

// The same on RDNA, which gives a block 64 KiB. At head dim 256 that holds only the queries, and
// warps read the tiles where they lie.
template <int kDim, class Recipe>
struct WaveTiling {
  static constexpr int kSlabs = 1;
  static constexpr int kWarps = kDim > 64 && kIsExact<Recipe> ? 4 : 8;
  static constexpr int kQueries = kWarps * kSlabs * kWarpRows;
  static constexpr int kSharedBytes = 64 * 1024;  // at most
  static constexpr bool kCopiesTiles = kDim <= 128;
};

}  // namespace sageattn
