// The warp-level mainloop, for every GPU but Hopper. A thread block keeps its queries in shared
// memory, and takes 64 keys a step: it copies V while it multiplies by K, and the next K while it
// multiplies by V. That is small enough for two blocks on a consumer card to hide each other's
// waits.
#pragma once
#include "common/accumulators.h"
#include "common/epilogue.h"
#include "common/mask.h"

namespace sageattn {

template <int kDim, class Recipe, class Mma>
class WarpAttention {
 public:
  static constexpr int kThreads = kWarpLoopQueries / kWarpRows / kWarpSlabs * kWarpLanes;

  static DEVICE void run(const Params& params) {
    SHARED Shared shared;
    const int first_slab = from_first_lane(thread_index() / kWarpLanes) * kWarpSlabs;
    Slab* slabs = shared.slabs + first_slab;
    const Work work = work_at<kWarpLoopQueries>(params, block_index());
    const KeyBlocks blocks(params, work.first_query, kWarpLoopQueries);
    const int first_tile = work.kv_head * params.key_tiles;
    const auto step_at = [&](int step) {
      const int64_t tile = first_tile + blocks.tile(step / kTileSteps);
      return Step{params.tiles + tile * Layout::kBytes, step % kTileSteps};
    };
    load_keys(shared, step_at(0));
    NO_UNROLL for (int i = 0; i < kWarpSlabs; ++i) prepare(slabs[i], params, work, first_slab + i);

    Sums sums[kWarpSlabs];
    const int steps = blocks.count() * kTileSteps;
    NO_UNROLL for (int step = 0; step < steps; ++step) {
      const int block = step / kTileSteps;
      const float key_step = params.key_steps[first_tile + blocks.tile(block)];
      Mma::await_copies();
      sync_block();
      copy<sizeof(shared.values)>(shared.values, step_at(step).values());

      StepCosts costs[kWarpSlabs];
      multiply(costs, slabs, shared.keys);
      if (blocks.needs_mask(block)) {
        const int first_key = blocks.tile(block) * kTileKeys + step % kTileSteps * kStepKeys;
        UNROLL for (int i = 0; i < kWarpSlabs; ++i) {
          mask_costs(costs[i], kCostBias + kHiddenCost, params, slabs[i].work.first_query,
                     first_key);
        }
      }
      UNROLL for (int i = 0; i < kWarpSlabs; ++i) {
        const float* query_step = slabs[i].query_step + lane_row(0);
        sums[i].exponentiate(costs[i], {query_step[0] * key_step, query_step[8] * key_step},
                             shared.key_scales);
      }

      Mma::await_copies();
      sync_block();
      if (step + 1 < steps) load_keys(shared, step_at(step + 1));
      Sums::add_values(sums, shared.values);
    }

    UNROLL for (int i = 0; i < kWarpSlabs; ++i) {
      sums[i].finish();
      store_results(params, slabs[i].work, sums[i], kExponentialGain, slabs[i].lse_shift);
    }
  }

 private:
  using Layout = Tile<kDim, Recipe>;
  using Sums = WarpAccumulator<kDim, Recipe, Mma>;
  static constexpr int kTileSteps = kTileKeys / kStepKeys;

  // All that is known of 16 queries. The loop has no registers to spare for it.
  struct alignas(128) Slab {
    uint8_t queries[kWarpRows * kDim];
    float query_step[kWarpRows], lse_shift[kWarpRows];
    Work work;
  };
  struct Shared {
    uint8_t keys[kStepKeys * kDim];
    uint8_t values[kDim * Layout::kValueRowBytes];
    float key_scales[kStepKeys];  // of int8 V
    Slab slabs[kWarpLoopQueries / kWarpRows];
  };

  // Where a step's operands lie in their tile.
  struct Step {
    const uint8_t* tile;
    int part;
    DEVICE const uint8_t* keys() const { return tile + part * sizeof(Shared::keys); }
    DEVICE const uint8_t* values() const {
      return tile + Layout::kKeyBytes + part * Layout::kValuePartBytes;
    }
  };

  static DEVICE void prepare(Slab& slab, const Params& params, Work work, int index) {
    work.first_query += index * kWarpRows;
    if (lane_index() == 0) slab.work = work;
    float step[kLaneRows];
    quantize_queries<kDim, Recipe>(params, work, slab.queries, step, slab.lse_shift);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      if (lane_in_row() == 0) slab.query_step[lane_row(row)] = step[row];
    }
  }

  static DEVICE void multiply(StepCosts (&costs)[kWarpSlabs], const Slab* slabs,
                              const uint8_t* keys) {
    UNROLL for (int i = 0; i < kWarpSlabs; ++i) fill(costs[i], kCostBias);
    UNROLL for (int byte = 0; byte < kDim; byte += 64) {
      uint32_t queries[kWarpSlabs][2][4];
      UNROLL for (int i = 0; i < 2 * kWarpSlabs; ++i) {
        Mma::load_a(queries[i / 2][i % 2], slabs[i / 2].queries, kDim, byte + i % 2 * 32);
      }
      UNROLL for (int key = 0; key < kStepKeys; key += 8) {
        with_rows<Mma, kDim>(keys, key, byte, [&](int slab, int step, const uint32_t* b) {
          Mma::int8(costs[slab] + key / 2, queries[slab][step], b);
        });
      }
    }
  }

  static DEVICE void load_keys(Shared& shared, Step step) {
    copy<sizeof(shared.keys)>(shared.keys, step.keys());
    copy<kStepKeys * Layout::kScaleBytes>(shared.key_scales, step.values() + sizeof(shared.values));
  }

  template <int kBytes>
  static DEVICE void copy(void* destination, const uint8_t* from) {
    uint8_t* to = static_cast<uint8_t*>(destination);
    UNROLL for (int first = 0; first < kBytes; first += 16 * kThreads) {
      const int byte = first + 16 * thread_index();
      if (first + 16 * kThreads <= kBytes || byte < kBytes) Mma::start_copy(to + byte, from + byte);
    }
  }
};

}  // namespace sageattn
