// The warp-level mainloop: every recipe of every GPU but Hopper, and Hopper's exact one. A thread
// block keeps its queries in shared memory, and takes 64 keys a step: it copies V while it
// multiplies by K, and the next K while it multiplies by V. That is small enough for two blocks on
// a consumer card to hide each other's waits. The policy `Mma` supplies products and copies.
#pragma once
#include <cstddef>

#include "common/quantize/queries.h"
#include "common/softmax/epilogue.h"
#include "common/softmax/mask.h"
#include "common/warp/pv_float16.h"
#include "common/warp/pv_int8.h"

namespace sageattn {

template <int kDim, class Recipe, class Mma>
class WarpAttention {
  using Tiling = typename Mma::template Tiling<kDim, Recipe>;

  // Products that are made of several others take the registers of a slab.
  static constexpr int kSlabs = kDim > 64 && !Mma::is_native(Recipe::kKeyType) ? 1 : Tiling::kSlabs;
  static constexpr int kWarps = Tiling::kQueries / kWarpRows / kSlabs;

 public:
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kResidentBlocks = 256 / kThreads;  // each thread takes all its registers

  static DEVICE void run(const Params& params) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory<sizeof(Shared)>());
    const Work work = work_at<Tiling::kQueries>(params, block_index());
    if (any_lane(is_idle(params, work))) return;
    const KeyBlocks blocks(params, work, Tiling::kQueries);
    KeyBlockWalk walk;
    Step step = {walk.first(params, blocks), 0};
    const int first_tile = from_first_lane(first_tile_of(params, work.batch, work.kv_head));
    const uint8_t* tiles = params.tiles + int64_t(first_tile) * Layout::kBytes;
    Copier copier(&shared, tiles);
    load_keys(copier, step);

    if (thread_index() == 0) shared.blocks = blocks, fill(shared.initial.of, Sums::Encoding::kZero);
    if (thread_index() == 0) shared.first_tile = first_tile;
    const int first_slab = from_first_lane(thread_index() / kWarpLanes) * kSlabs;
    NO_UNROLL for (int i = 0; i < kSlabs; ++i) prepare(shared, params, work, first_slab + i);
    const Slab* slabs = shared.slabs + first_slab;

    const QueryReader queries(slabs->queries.operand);
    const Operands copies = {KeyReader(shared.keys), ValueReader(shared.values), shared.v_scales};

    sync_block();
    Sums sums[kSlabs];
    NO_UNROLL do {
      const float k_scale = params.k_scales[shared.first_tile + step.block.tile()];
      const Operands operands = operands_of(step, copies, tiles);
      NegScores neg_scores[kSlabs];
      multiply(neg_scores, queries, operands.keys, shared.initial, copier, step);
      ScoreMap maps[kSlabs];
      UNROLL for (int i = 0; i < kSlabs * kLaneRows; ++i) {
        const int slab = i / kLaneRows, row = i % kLaneRows;
        maps[slab].scale[row] = slabs[slab].queries.scales.q_scale[lane_row(row)] * k_scale;
      }
      if (any_lane(step.block.has(kNeedsMask))) {
        UNROLL for (int i = 0; i < kSlabs; ++i) {
          slabs[i].masker.apply(neg_scores[i], maps[i], params.mask, step.block, step.first_key());
        }
      }
      Sums::exponentiate(sums, neg_scores, maps, operands.v_row_scales);

      advance(step, walk, params, shared.blocks);
      await_operand(copier);
      // After the last step this copies tile 0 needlessly, which costs less than a branch in each.
      Sums::add_values(sums, operands.values, shared.initial, [&] { load_keys(copier, step); });
    }
    while (any_lane(step.block.exists()));
    copier.abandon();

    UNROLL for (int i = 0; i < kSlabs; ++i) {
      sums[i].finish();
      store_results<Recipe>(params, slabs[i].work, sums[i], Sums::kLog2Gain,
                            slabs[i].queries.scales);
    }
  }

 private:
  using Layout = Tile<kDim, Recipe>;
  using Sums = WarpPv<kDim, Recipe, Mma>;
  using Masking = Masker<typename Sums::Encoding, kStepKeys, 8>;
  using NegScores = typename Masking::NegScores;
  using QueryReader = typename Mma::template Reader<Layout::kKeyRowBytes, true>;
  using KeyReader = typename Mma::template Reader<Layout::kKeyRowBytes, false>;
  using ValueReader = typename Mma::template Reader<Layout::kValueRowBytes, false>;
  static constexpr int kKeyBytes = kStepKeys * Layout::kKeyRowBytes;  // of a step
  static constexpr int kValueBytes = kDim * Layout::kValueRowBytes;
  using Copier = typename Mma::template Copier<kWarps, kKeyBytes>;
  static constexpr bool kCopies = Tiling::kCopiesTiles;

  // All that is known of 16 queries. The loop has no registers to spare for it.
  struct Slab {
    QuerySlab<kDim, Recipe> queries;
    Work work;
    Masking masker;
  };
  struct Shared {
    uint8_t keys[kCopies ? kKeyBytes : 1], values[kCopies ? kValueBytes : 1];
    Slab slabs[Tiling::kQueries / kWarpRows];
    ValueRowScales v_scales;  // of int8 V
    InitialSums initial;
    KeyBlocks blocks;
    int first_tile;  // in a register, it makes fast spill at head dim 128
  };
  static_assert(sizeof(Shared) <= Tiling::kSharedBytes);

  // One part of a key block, and where its operands lie.
  struct Step {
    KeyBlock block;
    uint32_t part;

    DEVICE int first_key() const { return block.tile() * kTileKeys + part * kStepKeys; }
    DEVICE int64_t keys() const { return at(0, kKeyBytes); }
    DEVICE int64_t values() const { return at(Layout::kKeyBytes, Layout::kValuePartBytes); }
    DEVICE int64_t v_row_scales() const {
      return at(Layout::kKeyBytes + kValueBytes, Layout::kValuePartBytes);
    }
    DEVICE int64_t at(int first_byte, int part_bytes) const {
      return int64_t(block.tile()) * Layout::kBytes + (first_byte + part * part_bytes);
    }
  };

  struct Operands {
    KeyReader keys;
    ValueReader values;
    const ValueRowScales& v_row_scales;
  };

  static DEVICE Operands operands_of(Step step, const Operands& copies, const uint8_t* tiles) {
    if constexpr (kCopies) {
      return copies;
    } else {
      return {KeyReader(tiles + step.keys()), ValueReader(tiles + step.values()),
              *reinterpret_cast<const ValueRowScales*>(tiles + step.v_row_scales())};
    }
  }

  static DEVICE void prepare(Shared& shared, const Params& params, Work work, int index) {
    work.first_query += index * kWarpRows;
    Slab& slab = shared.slabs[index];
    const Queries<kDim, Recipe> queries(params, work);
    if (lane_index() == 0) slab.work = work, slab.masker = {params, work};
    queries.store(params, work, slab.queries.operand, slab.queries.scales);
  }

  static DEVICE void multiply(NegScores (&neg_scores)[kSlabs], QueryReader queries, KeyReader keys,
                              const InitialSums& initial, Copier& copier, Step step) {
    uint32_t a[2 * kSlabs][Mma::kARegisters];
    const auto load_queries = [&](int byte) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        queries.load(a[i], i % kSlabs * sizeof(Slab), byte + i / kSlabs * 32);
      }
    };
    load_queries(0);
    typename Sums::Encoding::Type zero[kProductResults] = {};
    if (Sums::Encoding::kZero != 0) {
      UNROLL for (int i = 0; i < kProductResults; ++i) zero[i] = initial.of[i];
    }
    await_operand(copier);
    const auto meanwhile = [&] { load_values(copier, step); };
    for_each_b<Mma, kStepKeys>(keys, meanwhile, [&](int key, int byte, const uint32_t* b) {
      if (key == 0 && byte > 0) load_queries(byte);
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        const int half = i / kSlabs;
        auto* d = neg_scores[i % kSlabs] + key / 2;
        Mma::template multiply<Recipe::kKeyType>(d, a[i], b + half * Mma::kBRegisters,
                                                 byte || half ? d : zero);
      }
    });
  }

  static DEVICE void advance(Step& step, KeyBlockWalk& walk, const Params& params,
                             const KeyBlocks& blocks) {
    step.part = (step.part + 1) % (kTileKeys / kStepKeys);
    if (step.part == 0) step.block = walk.next(params, blocks);
  }

  // After this one operand is whole, and no warp reads the other.
  static DEVICE void await_operand(Copier& copier) {
    if constexpr (kCopies) copier.finish(), sync_block();
  }

  static DEVICE void load_keys(Copier& copier, Step step) {
    if constexpr (kCopies) {
      copier.template start<kKeyBytes>(offsetof(Shared, keys), step.keys());
      copier.template start<Layout::kScaleBytes>(offsetof(Shared, v_scales), step.v_row_scales());
    }
  }
  static DEVICE void load_values(Copier& copier, Step step) {
    if constexpr (kCopies)
      copier.template start<kValueBytes>(offsetof(Shared, values), step.values());
  }
};

}  // namespace sageattn
