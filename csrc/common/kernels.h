// The kernels of one code object, under the names that the host library asks for. The
// platform's `Mma` must be declared first.
#pragma once
#include "abi/variants.h"
#include "common/base/entry.h"
#include "common/quantize/pack.h"
#include "common/quantize/statistics.h"
#include "common/schedule/mask_scan.h"
#include "common/sparse/pool.h"
#include "common/sparse/regroup.h"
#include "common/sparse/score.h"
#include "common/sparse/select.h"
#include "common/warp/mainloop.h"

#define SAGEATTN_KERNEL(name, ...) SAGEATTN_ENTRY(name, Params, __VA_ARGS__)
#define SAGEATTN_QUANTIZER(name, ...) \
  SAGEATTN_KERNEL(name, kQuantizerThreads, kDim > 128 ? 1 : 2, __VA_ARGS__)

// These two take a row of variants.h. A quantized recipe also packs, and chooses blocks.
#define SAGEATTN_ATTENTION(number, name, Recipe, Loop)                            \
  using attend_##name = Attention<LoopAt<kDim, Recipe, Loop>, Recipe>;            \
  SAGEATTN_ENTRY(attend_##name, attend_##name::Argument, attend_##name::kThreads, \
                 attend_##name::kResidentBlocks, attend_##name)
#define SAGEATTN_QUANTIZED_ATTENTION(number, name, Recipe, Loop) \
  SAGEATTN_ATTENTION(number, name, Recipe, Loop)                 \
  SAGEATTN_QUANTIZER(pack_##name, Packer<kDim, Recipe>)          \
  SAGEATTN_QUANTIZER(queries_##name, Queries<kDim, Recipe>)      \
  SAGEATTN_KERNEL(score_##name, kScorerThreads, 2, Scorer<kDim, Recipe, Mma>)

namespace sageattn {

constexpr int kDim = SAGEATTN_HEAD_DIM;

// The class that implements each mainloop of tiling.h.
template <class Loop, class Recipe>
struct Attention;
template <class Recipe>
struct Attention<WarpLoop, Recipe> : WarpAttention<kDim, Recipe, Mma> {};

// What every target has.
SAGEATTN_KERNEL(find_sequences, kWarpLanes, 1, SequenceFinder)
SAGEATTN_KERNEL(clear, kQuantizerThreads, 1, Clearer)
SAGEATTN_KERNEL(find_mask_peaks, kQuantizerThreads, 4, PeakFinder)
SAGEATTN_KERNEL(classify_mask, kQuantizerThreads, 2, MaskClassifier)
SAGEATTN_QUANTIZER(statistics, Statistics<kDim>)
SAGEATTN_QUANTIZER(sketch, Sketcher<kDim>)
SAGEATTN_QUANTIZER(split, Splitter<kDim>)
SAGEATTN_QUANTIZER(pool, Pooler<kDim>)
SAGEATTN_KERNEL(select, kQuantizerThreads, kDim > 128 ? 2 : 3, Selector<kDim>)

}  // namespace sageattn
