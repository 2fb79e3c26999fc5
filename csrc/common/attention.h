// The warp-level mainloop: every recipe of every GPU but Hopper, and Hopper's exact one. A thread
// block keeps its queries in shared memory, and takes 64 keys a step: it copies V while it
// multiplies by K, and the next K while it multiplies by V. That is small enough for two blocks on
// a consumer card to hide each other's waits.
#pragma once
#include <cstddef>

#include "common/accumulators.h"
#include "common/epilogue.h"
#include "common/mask.h"
#include "common/queries.h"

namespace sageattn {

template <int kDim, class Recipe, class Mma>
class WarpAttention {
  using Tiling = WarpTiling<kDim, Recipe>;

  // Products that are made of several others take the registers of a slab.
  static constexpr int kSlabs = kDim > 64 && !Mma::is_native(Recipe::kKeyType) ? 1 : Tiling::kSlabs;
  static constexpr int kWarps = Tiling::kQueries / kWarpRows / kSlabs;

 public:
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kResidentBlocks = 256 / kThreads;  // each thread takes all its registers

  static DEVICE void run(const Params& params) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
    const Work work = work_at<Tiling::kQueries>(params, block_index());
    if (any_lane(is_idle(params, work))) return;
    const Blocks blocks(params, work);
    KeyBlockWalk walk;
    Step step = {walk.first(params, blocks), 0};
    const int first_tile = from_first_lane(first_tile_of(params, work.batch, work.kv_head));
    const Copier copier(&shared, params.tiles + int64_t(first_tile) * Layout::kBytes);
    load_keys(copier, step);

    if (thread_index() == 0) shared.blocks = blocks, fill(shared.zeros.of, Sums::Format::kZero);
    const int first_slab = from_first_lane(thread_index() / kWarpLanes) * kSlabs;
    NO_UNROLL for (int i = 0; i < kSlabs; ++i) prepare(shared, params, work, first_slab + i);
    const Slab* slabs = shared.slabs + first_slab;
    const Masking* maskers = shared.maskers + first_slab;

    const QueryReader queries(slabs->operand);
    const KeyReader keys(shared.keys);
    const typename Mma::template Reader<Layout::kValueRowBytes, 8> values(shared.values);

    sync_block();
    Sums sums[kSlabs];
    NO_UNROLL do {
      const float key_step = params.key_steps[first_tile + step.block.tile()];
      Costs costs[kSlabs];
      multiply(costs, queries, keys, shared.zeros, [&] { load_values(copier, step); });
      ScoreMap maps[kSlabs];
      UNROLL for (int i = 0; i < kSlabs * kLaneRows; ++i) {
        const int slab = i / kLaneRows, row = i % kLaneRows;
        maps[slab].step[row] = slabs[slab].scales.step[lane_row(row)] * key_step;
      }
      if (any_lane(step.block.has(kNeedsMask))) {
        UNROLL for (int i = 0; i < kSlabs; ++i) {
          maskers[i].apply(costs[i], maps[i], params.mask, step.block, step.first_key());
        }
      }
      Sums::exponentiate(sums, costs, maps, shared.key_scales);

      step.part = (step.part + 1) % (kTileKeys / kStepKeys);
      if (step.part == 0) step.block = walk.next(params, shared.blocks);
      await_operand();
      // After the last step this copies tile 0 for nothing, which costs less than a branch in each.
      Sums::add_values(sums, values, shared.zeros, [&] { load_keys(copier, step); });
    }
    while (any_lane(step.block.exists()));
    Mma::await_copies();

    UNROLL for (int i = 0; i < kSlabs; ++i) {
      sums[i].finish();
      store_results<Recipe>(params, shared.works[first_slab + i], sums[i], Sums::kLog2Gain,
                            slabs[i].scales);
    }
  }

 private:
  using Layout = Tile<kDim, Recipe>;
  using Slab = QuerySlab<kDim, Recipe>;
  using Blocks = KeyBlocks<Tiling::kQueries>;
  using Sums = WarpAccumulator<kDim, Recipe, Mma>;
  using Masking = Masker<typename Sums::Format, kStepKeys, 8>;
  using Costs = typename Masking::Costs;
  using QueryReader = typename Mma::template Reader<Layout::kKeyRowBytes, kWarpRows>;
  using KeyReader = typename Mma::template Reader<Layout::kKeyRowBytes, 8>;
  static constexpr int kKeyBytes = kStepKeys * Layout::kKeyRowBytes;  // of a step
  static constexpr int kValueBytes = kDim * Layout::kValueRowBytes;
  using Copier = typename Mma::template Copier < kWarps, kKeyBytes / kWarps<2048 ? 1024 : 2048>;

  struct Shared {
    uint8_t keys[kKeyBytes], values[kValueBytes];
    Slab slabs[Tiling::kQueries / kWarpRows];
    KeyScales key_scales;  // of int8 V
    Zeros zeros;
    // The loop has no registers to spare for these.
    Work works[Tiling::kQueries / kWarpRows];
    Masking maskers[Tiling::kQueries / kWarpRows];
    Blocks blocks;
  };
  static_assert(sizeof(Shared) <= Tiling::kSharedBytes);

  // One part of a key block, and where its operands lie.
  struct Step {
    KeyBlock block;
    uint32_t part;

    DEVICE int first_key() const { return block.tile() * kTileKeys + part * kStepKeys; }
    DEVICE int64_t at(int first_byte, int part_bytes) const {
      return int64_t(block.tile()) * Layout::kBytes + (first_byte + part * part_bytes);
    }
  };

  static DEVICE void prepare(Shared& shared, const Params& params, Work work, int index) {
    work.first_query += index * kWarpRows;
    if (lane_index() == 0) shared.works[index] = work, shared.maskers[index] = {params, work};
    Slab& slab = shared.slabs[index];
    Queries<kDim, Recipe>::load(params, work, slab.operand, slab.scales);
  }

  template <class Meanwhile>
  static DEVICE void multiply(Costs (&costs)[kSlabs], QueryReader queries, KeyReader keys,
                              const Zeros& zeros, Meanwhile meanwhile) {
    uint32_t a[2 * kSlabs][4];
    const auto load_queries = [&](int byte) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        queries.load(a[i], i % kSlabs * sizeof(Slab), byte + i / kSlabs * 32);
      }
    };
    load_queries(0);
    typename Sums::Format::Type zero[4] = {};
    if (Sums::Format::kZero != 0) UNROLL for (int i = 0; i < 4; ++i) zero[i] = zeros.of[i];
    await_operand();
    for_each_b<kStepKeys>(keys, meanwhile, [&](int key, int byte, const uint32_t* b) {
      if (key == 0 && byte > 0) load_queries(byte);
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        const int step = i / kSlabs;
        auto* d = costs[i % kSlabs] + key / 2;
        Mma::template multiply<Recipe::kKeyType>(d, a[i], b + 2 * step, byte || step ? d : zero);
      }
    });
  }

  // After this one operand is whole, and no warp reads the other.
  static DEVICE void await_operand() {
    Mma::await_copies();
    sync_block();
  }

  static DEVICE void load_keys(const Copier& copier, Step step) {
    copier.template start<kKeyBytes>(offsetof(Shared, keys), step.at(0, kKeyBytes));
    copier.template start<Layout::kScaleBytes>(
        offsetof(Shared, key_scales),
        step.at(Layout::kKeyBytes + kValueBytes, Layout::kValuePartBytes));
  }
  static DEVICE void load_values(const Copier& copier, Step step) {
    copier.template start<kValueBytes>(offsetof(Shared, values),
                                       step.at(Layout::kKeyBytes, Layout::kValuePartBytes));
  }
};

}  // namespace sageattn
