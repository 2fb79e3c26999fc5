// The Hopper mainloop. One thread block stays on each multiprocessor. Its producer warp claims
// work and streams tiles through a ring of stages; each consumer warpgroup owns 64 queries.
//
// A work item of n key blocks takes n + 1 stages: stage i holds K of block i and V of block i - 1,
// the operands of two products that start together. Consumers learn all else from a stage's note,
// so only the producer knows how key blocks are chosen.
#pragma once
#include "common/epilogue.h"
#include "common/mask.h"
#include "recipes_sm90.cuh"

namespace sageattn {

template <int kDim, class Recipe>
class HopperAttention {
  using Sums = Accumulator<kDim, Recipe>;
  using Layout = Tile<kDim, Recipe>;
  // Something must run on the tensor cores while a consumer exponentiates: its own last product,
  // which takes the registers of a whole consumer, or the products of two others.
  static constexpr int kConsumers = Sums::kIsPipelined ? 2 : 3;

 public:
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;

  static DEVICE void run(const Params& params) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
    initialize(shared);
    const int warp = from_first_lane(thread_index() / kWarpLanes);
    if (warp >= kConsumers * kGroupWarps) {
      shrink_registers<kProducerRegisters>();
      if (warp == kConsumers * kGroupWarps) produce(params, shared);
    } else {
      grow_registers<kConsumerRegisters>();
      consume(params, shared, warp);
    }
  }

 private:
  static constexpr int kQueries = kConsumers * kGroupRows;
  static constexpr int kStages = Sums::kIsPipelined ? 6 : 4;  // a pipelined consumer holds two
  static constexpr int kProducerRegisters = kConsumers == 2 ? 24 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 240 : 160;
  static constexpr int kUnmasked = -1;

  struct alignas(8) BlockNote {
    float key_step;
    int first_masked_key;  // the tile's first key, or kUnmasked
  };
  struct Stage {
    uint8_t keys[Layout::kKeyBytes];
    uint8_t values[Layout::kValueBytes];
    uint32_t ones[8 * Layout::kValueRowBytes / 4];  // V's last 8 rows, which no copy touches
  };
  // What a warp needs again after its loop, which has no registers to spare.
  struct Parked {
    Work work;
    float lse_shift[kWarpRows];
  };
  struct Shared {
    Stage stages[kStages];
    uint8_t queries[kQueries * kDim];
    Parked parked[kConsumers * kGroupWarps];
    Barrier filled[kStages], emptied[kStages];
    BlockNote block[kStages];
    // Written for an item's first stage. No blocks means no more work.
    Work work[kStages];
    int block_count[kStages];
  };
  static_assert(sizeof(Stage) % 1024 == 0 && sizeof(Shared) <= 227 * 1024);

  struct Cursor {
    uint32_t turn = 0;  // counts two laps of the ring
    DEVICE uint32_t stage() const { return turn < kStages ? turn : turn - kStages; }
    DEVICE int parity() const { return turn >= kStages; }
    DEVICE Cursor next() const { return {turn + 1 < 2 * kStages ? turn + 1 : 0}; }
  };

  static DEVICE void initialize(Shared& shared) {
    UNROLL for (Stage& stage : shared.stages) {
      for (int i = thread_index(); i < sizeof(stage.ones) / 4; i += kThreads) {
        stage.ones[i] = Sums::kOnes;
      }
    }
    if (thread_index() < kStages) {
      shared.filled[thread_index()].initialize(1);
      shared.emptied[thread_index()].initialize(kConsumers * kGroupWarps);
    }
    publish_to_async_units();
    sync_block();
  }

  static DEVICE void produce(const Params& params, Shared& shared) {
    Cursor cursor;
    for (int item = block_index(); any_lane(item < count_work<kQueries>(params));
         item = claim(params)) {
      const Work work = work_at<kQueries>(params, item);
      prefetch_queries(params, work);
      stream_tiles(params, work, shared, cursor);
    }
    const int stage = await_empty(shared, cursor);
    if (is_elected()) {
      shared.block_count[stage] = 0;
      shared.filled[stage].arrive();
    }
  }

  static DEVICE int claim(const Params& params) {
    const int claimed = lane_index() == 0 ? atomicAdd(params.items_claimed, 1) : 0;
    return block_count() + from_first_lane(claimed);
  }

  static DEVICE void prefetch_queries(const Params& params, const Work& work) {
    const Rows queries(params.q, work.batch, work.head);
    NO_UNROLL for (int row = 0; row < kQueries; row += kWarpLanes) {
      UNROLL for (int channel = 0; channel < kDim; channel += 64) {
        queries.prefetch({work.first_query + row + int(lane_index()), channel});
      }
    }
  }

  static DEVICE int await_empty(Shared& shared, const Cursor& cursor) {
    shared.emptied[cursor.stage()].wait(cursor.parity() ^ 1);
    return cursor.stage();
  }

  static DEVICE void stream_tiles(const Params& params, const Work& work, Shared& shared,
                                  Cursor& cursor) {
    const KeyBlocks blocks(params, work.first_query, kQueries);
    const int first_tile = work.kv_head * params.key_tiles;
    const auto tile = [&](int i) {
      return params.tiles + int64_t(first_tile + blocks.tile(i)) * Layout::kBytes;
    };
    const int first_stage = await_empty(shared, cursor);
    if (is_elected()) {
      shared.work[first_stage] = work;
      shared.block_count[first_stage] = blocks.count();
    }

    NO_UNROLL for (int i = 0; any_lane(i <= blocks.count()); ++i, cursor = cursor.next()) {
      const int key_bytes = i < blocks.count() ? Layout::kKeyBytes : 0;
      const int value_bytes = i > 0 ? Layout::kValueBytes : 0;
      BlockNote note = {};
      if (key_bytes) {
        note = {params.key_steps[first_tile + blocks.tile(i)],
                blocks.needs_mask(i) ? blocks.tile(i) * kTileKeys : kUnmasked};
      }
      const int stage = await_empty(shared, cursor);
      if (is_elected()) {
        shared.block[stage] = note;
        Barrier& filled = shared.filled[stage];
        filled.arrive_expecting(key_bytes + value_bytes);
        if (key_bytes) filled.copy(shared.stages[stage].keys, tile(i), key_bytes);
        if (value_bytes) {
          filled.copy(shared.stages[stage].values, tile(i - 1) + Layout::kKeyBytes, value_bytes);
        }
      }
    }
  }

  // All lanes take the same branches. The votes prove that to the compiler, which then keeps the
  // cursor and the descriptors in uniform registers.
  static DEVICE void consume(const Params& params, Shared& shared, int warp) {
    const int group = warp / kGroupWarps;
    const Operand<kDim> queries(shared.queries + group * kGroupRows * kDim);
    for (Cursor cursor;;) {
      await_filled(shared, cursor);
      const int blocks = from_first_lane(shared.block_count[cursor.stage()]);
      if (any_lane(blocks == 0)) return;
      Work work = shared.work[cursor.stage()];
      work.first_query += warp * kWarpRows;
      Parked& parked = shared.parked[warp];
      if (lane_index() == 0) parked.work = work;

      float query_step[kLaneRows];
      quantize_queries<kDim, Recipe>(params, work, shared.queries + warp * kWarpRows * kDim,
                                     query_step, parked.lse_shift);
      publish_to_async_units();
      sync_group(group);

      Sums sums;
      attend(params, shared, cursor, blocks, queries, query_step, parked.work, sums);
      store_results(params, parked.work, sums, Sums::kLog2Gain, parked.lse_shift);
    }
  }

  static DEVICE void attend(const Params& params, Shared& shared, Cursor& cursor, int blocks,
                            Operand<kDim> queries, const float (&query_step)[kLaneRows],
                            const Work& work, Sums& sums) {
    using Values = Operand<Layout::kValueRowBytes>;
    Costs costs;
    BlockNote note = shared.block[cursor.stage()];
    start_costs(costs, queries, shared.stages[cursor.stage()]);
    await_products<0>();
    NO_UNROLL for (;;) {
      pin(costs);
      if (!Sums::kIsPipelined) release(shared, cursor);
      if (any_lane(note.first_masked_key != kUnmasked)) {
        mask_costs(costs, Sums::kHidden, params, work.first_query, note.first_masked_key);
      }
      sums.exponentiate(costs, {query_step[0] * note.key_step, query_step[1] * note.key_step});
      if (Sums::kIsPipelined) {
        // Waiting for the next stage first stops ptxas from hoisting the wait for the product.
        await_filled(shared, cursor.next());
        await_products<0>();
        release(shared, cursor);
        sums.encode();
      } else {
        sums.encode();
        await_filled(shared, cursor);
      }
      if (any_lane(--blocks == 0)) break;

      const Stage& stage = shared.stages[cursor.stage()];
      note = shared.block[cursor.stage()];
      if (Sums::kIsPipelined) {
        start_costs(costs, queries, stage);
        sums.collect();
        sums.start_values(Values(stage.values));
        await_products<1>();
      } else {
        sums.start_values(Values(stage.values));
        await_products<0>();
        start_costs(costs, queries, stage);
        sums.collect();
        await_products<0>();
      }
    }
    if (Sums::kIsPipelined) sums.collect();
    sums.start_values(Values(shared.stages[cursor.stage()].values));
    await_products<0>();
    sums.collect();
    release(shared, cursor);
  }

  static DEVICE void start_costs(Costs& costs, Operand<kDim> queries, const Stage& stage) {
    const Operand<kDim> keys(stage.keys);
    begin_products();
    UNROLL for (int step = 0; step < keys.kSteps; ++step) {
      wgmma_int8(costs, queries.descriptor(step), keys.descriptor(step), step > 0);
    }
    commit_product();
  }

  static DEVICE void await_filled(Shared& shared, const Cursor& cursor) {
    shared.filled[cursor.stage()].wait(cursor.parity());
  }
  static DEVICE void release(Shared& shared, Cursor& cursor) {
    if (is_elected()) shared.emptied[cursor.stage()].arrive();
    cursor = cursor.next();
  }
};

}  // namespace sageattn
