// The warp-level mainloop: every recipe of every GPU but Hopper, and Hopper's exact one. A thread
// block keeps its queries in shared memory, and takes 64 keys a step: it copies V while it
// multiplies by K, and the next K while it multiplies by V. That is small enough for two blocks on
// a consumer card to hide each other's waits.
#pragma once
#include "common/accumulators.h"
#include "common/epilogue.h"
#include "common/mask.h"
#include "common/queries.h"

namespace sageattn {

template <int kDim, class Recipe, class Mma>
class WarpAttention {
  using Tiling = WarpTiling<kDim, Recipe>;

 public:
  static constexpr int kThreads = Tiling::kWarps * kWarpLanes;
  static constexpr int kResidentBlocks = 256 / kThreads;  // each thread takes all its registers

  static DEVICE void run(const Params& params) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
    const Work work = work_at<Tiling::kQueries>(params, block_index());
    if (any_lane(is_idle(params, work))) return;
    const Blocks blocks(params, work);
    Step step = {blocks.first(params), 0};
    const int first_tile = from_first_lane(first_tile_of(params, work.batch, work.kv_head));
    load_keys(shared, params, first_tile, step);

    if (thread_index() == 0) shared.blocks = blocks, fill(shared.zeros.of, Sums::Format::kZero);
    const int first_slab = from_first_lane(thread_index() / kWarpLanes) * kSlabs;
    NO_UNROLL for (int i = 0; i < kSlabs; ++i) prepare(shared, params, work, first_slab + i);
    const Slab* slabs = shared.slabs + first_slab;
    const Masking* maskers = shared.maskers + first_slab;

    const QueryReader queries(slabs->operand);
    const KeyReader keys(shared.keys);
    const typename Mma::template Reader<Layout::kValueRowBytes, 8> values(shared.values);

    Sums sums[kSlabs];
    NO_UNROLL do {
      const float key_step = params.key_steps[first_tile + step.block.tile()];
      Mma::await_copies();
      sync_block();
      copy<sizeof(shared.values)>(shared.values, step.values(params, first_tile));

      Costs costs[kSlabs];
      multiply(costs, queries, keys, shared.zeros);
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
      UNROLL for (int i = 0; i < kSlabs; ++i) {
        sums[i].exponentiate(costs[i], maps[i], shared.key_scales);
      }

      Mma::await_copies();
      sync_block();
      step.advance(params, shared.blocks);
      if (any_lane(step.block.exists())) load_keys(shared, params, first_tile, step);
      Sums::add_values(sums, values, shared.zeros);
    }
    while (any_lane(step.block.exists()));

    UNROLL for (int i = 0; i < kSlabs; ++i) {
      sums[i].finish();
      store_results<Recipe>(params, shared.works[first_slab + i], sums[i], Sums::kLog2Gain,
                            slabs[i].scales);
    }
  }

 private:
  static constexpr int kSlabs = Tiling::kSlabs;
  using Layout = Tile<kDim, Recipe>;
  using Slab = QuerySlab<kDim, Recipe>;
  using Blocks = KeyBlocks<Tiling::kQueries>;
  using Sums = WarpAccumulator<kDim, Recipe, Mma>;
  using Masking = Masker<typename Sums::Format, kStepKeys>;
  using Costs = typename Masking::Costs;
  using QueryReader = typename Mma::template Reader<Layout::kKeyRowBytes, kWarpRows>;
  using KeyReader = typename Mma::template Reader<Layout::kKeyRowBytes, 8>;

  struct Shared {
    uint8_t keys[kStepKeys * Layout::kKeyRowBytes];
    uint8_t values[kDim * Layout::kValueRowBytes];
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
    DEVICE const uint8_t* tile(const Params& params, int first_tile) const {
      return params.tiles + int64_t(first_tile + block.tile()) * Layout::kBytes;
    }
    DEVICE const uint8_t* values(const Params& params, int first_tile) const {
      return tile(params, first_tile) + Layout::kKeyBytes + part * Layout::kValuePartBytes;
    }
    DEVICE void advance(const Params& params, const Blocks& blocks) {
      part = (part + 1) % (kTileKeys / kStepKeys);
      if (part == 0) block = blocks.after(params, block);
    }
  };

  static DEVICE void prepare(Shared& shared, const Params& params, Work work, int index) {
    work.first_query += index * kWarpRows;
    if (lane_index() == 0) shared.works[index] = work, shared.maskers[index] = {params, work};
    Slab& slab = shared.slabs[index];
    Queries<kDim, Recipe>::load(params, work, slab.operand, slab.scales);
  }

  static DEVICE void multiply(Costs (&costs)[kSlabs], QueryReader queries, KeyReader keys,
                              const Zeros& zeros) {
    typename Sums::Format::Type zero[4] = {};
    if (Sums::Format::kZero != 0) UNROLL for (int i = 0; i < 4; ++i) zero[i] = zeros.of[i];
    uint32_t a[2 * kSlabs][4];
    for_each_b<kStepKeys>(keys, [&](int key, int byte, const uint32_t* b) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        const int step = i / kSlabs, slab = i % kSlabs;
        if (key == 0) queries.load(a[i], slab * sizeof(Slab), byte + 32 * step);
        auto* d = costs[slab] + key / 2;
        Mma::template multiply<Recipe::kKeyType>(d, a[i], b + 2 * step, byte || step ? d : zero);
      }
    });
  }

  static DEVICE void load_keys(Shared& shared, const Params& params, int first_tile, Step step) {
    copy<sizeof(shared.keys)>(shared.keys,
                              step.tile(params, first_tile) + step.part * sizeof(shared.keys));
    copy<Layout::kScaleBytes>(&shared.key_scales,
                              step.values(params, first_tile) + sizeof(shared.values));
  }

  // Each warp copies one run, so that its pieces differ by offsets that fit an instruction.
  template <int kBytes>
  static DEVICE void copy(void* to, const uint8_t* from) {
    constexpr int kWarpBytes = 16 * kWarpLanes;
    constexpr int kRunBytes = kBytes == kWarpBytes ? kBytes : kBytes / Tiling::kWarps;
    const uint32_t warp = thread_index() / kWarpLanes, own = warp * kRunBytes + 16 * lane_index();
    if (kBytes == kWarpBytes && warp != 0) return;
    UNROLL for (int byte = 0; byte < kRunBytes; byte += kWarpBytes) {
      Mma::start_copy(static_cast<uint8_t*>(to) + own + byte, from + own + byte);
    }
  }
};

}  // namespace sageattn
