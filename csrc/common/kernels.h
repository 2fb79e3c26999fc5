// The kernels of one code object, under the names that the host library asks for. The
// platform's `Mma` must be declared first.
#pragma once
#include "abi/variants.h"
#include "common/base/entry.h"
#include "common/quantize/pack.h"
#include "common/quantize/statistics.h"
#include "common/schedule/mask_scan.h"
#include "common/sparse/choose.h"
#include "common/sparse/judge.h"
#include "common/sparse/pool.h"
#include "common/sparse/rank.h"
#include "common/sparse/split.h"
#include "common/warp/mainloop.h"

#define SAGEATTN_KERNEL(name, ...) SAGEATTN_ENTRY(name, Params, __VA_ARGS__)
#define SAGEATTN_QUANTIZER(name, ...) \
  SAGEATTN_KERNEL(name, kQuantizerThreads, kDim > 128 ? 1 : 2, __VA_ARGS__)

// These two take a row of variants.h. A quantized recipe also packs.
#define SAGEATTN_ATTENTION(number, name, Recipe, Loop)                            \
  using attend_##name = Attention<LoopAt<kDim, Recipe, Loop>, Recipe>;            \
  SAGEATTN_ENTRY(attend_##name, attend_##name::Argument, attend_##name::kThreads, \
                 attend_##name::kResidentBlocks, attend_##name)
#define SAGEATTN_QUANTIZED_ATTENTION(number, name, Recipe, Loop) \
  SAGEATTN_ATTENTION(number, name, Recipe, Loop)                 \
  SAGEATTN_QUANTIZER(pack_##name, PackerAndPooler<Recipe>)
// These touch no values, so they serve all recipes that share the type of their keys.
#define SAGEATTN_OF_KEYS(name, Recipe)                                      \
  SAGEATTN_QUANTIZER(queries_##name, Queries<kDim, Recipe>)                 \
  SAGEATTN_KERNEL(score_##name, kScanThreads, 2, Scorer<kDim, Recipe, Mma>) \
  SAGEATTN_KERNEL(scout_##name, kScanThreads, 2, Scout<kDim, Recipe, Mma>)  \
  SAGEATTN_KERNEL(probe_##name, kScanThreads,                               \
                  kDim <= 128 && Recipe::kKeyType == Number::kInt8 ? 3 : 2, \
                  Prober<kDim, Recipe, Mma>)

namespace sageattn {

constexpr int kDim = SAGEATTN_HEAD_DIM;

// The class that implements each mainloop of tiling.h.
template <class Loop, class Recipe>
struct Attention;
template <class Recipe>
struct Attention<WarpLoop, Recipe> : WarpAttention<kDim, Recipe, Mma> {};

// A sparse call pools each tile as it packs it, and then packs the pools in a second launch.
template <class Recipe>
struct PackerAndPooler : StartsEarly {
  static DEVICE void run(const Params& params) {
    if (params.packs_pools) await_earlier_kernels(), clear_suspects(params);
    Packer<kDim, Recipe>::run(params);
    if (params.selection.estimated && !params.packs_pools) Pooler<kDim>::pool_tile(params);
  }
};

// What every target has.
SAGEATTN_KERNEL(find_sequences, kWarpLanes, 1, SequenceFinder)
SAGEATTN_KERNEL(clear, kQuantizerThreads, 1, Clearer)
SAGEATTN_KERNEL(find_mask_peaks, kQuantizerThreads, 4, PeakFinder)
SAGEATTN_KERNEL(classify_mask, kQuantizerThreads, 2, MaskClassifier)
SAGEATTN_QUANTIZER(classify_blocks, BlockMaskClassifier)
SAGEATTN_QUANTIZER(statistics, Statistics<kDim>)
SAGEATTN_KERNEL(project, kQuantizerThreads, 1, Projector<kDim>)
SAGEATTN_QUANTIZER(sketch, Sketcher<kDim, Mma>)
SAGEATTN_KERNEL(split, kQuantizerThreads, 2, Splitter)
SAGEATTN_QUANTIZER(pool, Pooler<kDim>)
SAGEATTN_OF_KEYS(int8, Accurate)
SAGEATTN_IF_E4M3(SAGEATTN_OF_KEYS(e4m3, Fp8))
SAGEATTN_QUANTIZER(rank, Ranker)
SAGEATTN_QUANTIZER(judge, Judge)
SAGEATTN_QUANTIZER(choose, Chooser)

}  // namespace sageattn
