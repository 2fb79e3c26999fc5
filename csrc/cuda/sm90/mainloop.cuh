// The Hopper mainloop. One thread block stays on each multiprocessor. Each consumer warpgroup owns
// 64 queries of a work item. The last warpgroup serves them: a porter for each, and one producer.
#pragma once
#include "common/base/entry.h"
#include "common/quantize/queries.h"
#include "common/softmax/epilogue.h"
#include "cuda/sm90/porter.cuh"
#include "cuda/sm90/producer.cuh"

namespace sageattn {

template <int kDim, class Recipe, int kQueries = kHopperQueries<kDim, Recipe>>
class HopperAttention : StartsEarly {
  static constexpr int kConsumers = kQueries / kGroupRows;
  using Shared = Ring<kDim, Recipe, kConsumers>;

 public:
  static constexpr int kThreads = Shared::kThreads, kResidentBlocks = 1;

  static DEVICE void run(const Params& params) {
    Shared& ring = *reinterpret_cast<Shared*>(dynamic_shared_memory());
    ring.initialize();
    // Q is final once an earlier kernel of this call has started, so its first fetch need not wait.
    if (!params.follows_packing) await_earlier_kernels();
    const int warp = from_first_lane(thread_index() / kWarpLanes);
    if (warp >= kConsumers * kGroupWarps) {
      shrink_registers<kServerRegisters>();
      const int group = warp - kConsumers * kGroupWarps;
      if (group < kConsumers) Porter<kDim, Shared>::run(params, ring, group);
      if (group == kConsumers) Producer<kDim, Shared>::run(params, ring);
    } else {
      grow_registers<kConsumerRegisters>();
      await_earlier_kernels();
      consume(params, ring, warp);
    }
    Shared::all_done().wait();  // racecheck forgets the barriers of a warp that has ended
  }

 private:
  using Sums = typename Shared::Sums;
  using Costs = typename Shared::Masking::Costs;
  using Cursor = typename Shared::Cursor;
  using Item = typename Shared::Item;
  using Parked = typename Shared::Parked;
  using OwnQueries = Queries<kDim, Recipe>;
  static constexpr bool kIsPipelined = Sums::kIsPipelined;
  static constexpr int kServerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  // All lanes take the same branches. The votes prove that to the compiler, which then keeps the
  // cursor and the descriptors in uniform registers.
  static DEVICE void consume(const Params& params, Shared& ring, int warp) {
    const int group = warp / kGroupWarps;
    const Operand<kDim> queries(ring.queries + group * kGroupRows * kDim);
    Parked& parked = ring.parked[warp];
    typename RowSlices<kDim>::Raw rows;  // results on their way out, and then queries
    fill(rows, Chunk{});
    Cursor cursor;
    for (uint32_t turn = 0;; ++turn) {
      ring.await_filled(cursor);
      const Item& item = ring.item(turn);
      const Work work = item.work_of(warp);
      const auto gains = OwnQueries::gains_of(params, work);  // the swap hides their loads
      Shared::queries_fetched(group).wait();
      Porter<kDim, Shared>::swap(rows, ring.rows_at(cursor.stage, warp));
      Shared::results_left(group).arrive();
      ring.release(cursor, 1);
      if (any_lane(work.batch == Shared::kNoWork)) return;

      parked.tops.reset();
      OwnQueries::store(params, work, rows, gains, ring.queries + warp * kWarpRows * kDim,
                        parked.scales);
      ring.await_filled(cursor);
      publish_to_async_units();
      Shared::within(group).wait();

      Sums sums;
      attend(params, ring, cursor, queries, item, parked, sums);
      const auto* value_steps = reinterpret_cast<const float*>(ring.stages[cursor.stage].keys);
      find_results<Recipe>(params, item.work_of(warp), sums, Sums::kLog2Gain, parked.scales,
                           value_steps, rows);
      ring.release(cursor);
    }
  }

  // Leaves the cursor at the item's last stage.
  // A taken branch costs about 30 cycles, so all that is rare happens between runs of plain steps.
  static DEVICE void attend(const Params& params, Shared& ring, Cursor& cursor,
                            Operand<kDim> queries, const Item& item, Parked& parked, Sums& sums) {
    const float* query_steps = parked.scales.step + lane_row(0);
    Costs costs;
    typename Shared::Note note;
    ScoreMap map;
    const auto start_block = [&] {
      start_costs(costs, queries, ring.stages[cursor.stage].keys);
      note = ring.notes[cursor.stage];
      map = {{query_steps[0] * note.key_step, query_steps[8] * note.key_step}};
      pin(map.step);  // while the product runs
    };

    start_block();
    await_costs<0>(ring, cursor, costs);
    NO_UNROLL for (;;) {
      if (kIsPipelined) sums.make_room();
      if (any_lane(note.block.has(kNeedsCare))) {
        if (kIsPipelined) await_products<0>(), sums.collect();  // for its registers
        item.masker.apply(costs, map, params.mask, note.block, note.block.tile() * kTileKeys);
        sums.clear_tile();
        if (any_lane(note.block.has(kMayBeFaint)) && find_faint(params, item, parked, costs, map)) {
          if (kIsPipelined) ring.release(cursor);
          ring.await_filled(cursor);
          if (any_lane(note.block.has(Shared::kIsLast))) return;
          start_block();
          await_costs<0>(ring, cursor, costs);
          continue;
        }
      }
      if (!kIsPipelined) ring.await_filled(cursor);
      bool is_plain;
      NO_UNROLL do {
        if constexpr (kIsPipelined) {
          sums.exponentiate(costs, map);
          // Waiting for the next stage first stops ptxas from hoisting the wait for the product.
          ring.await_filled(cursor.next());
          await_products<0>();
          ring.release(cursor);
          sums.encode();
        } else {
          sums.start_tile(costs, map, values_at(ring, cursor));
        }
        if (any_lane(note.block.has(Shared::kIsLast))) return finish(ring, cursor, sums);
        if (!kIsPipelined) await_products<0>();
        start_block();
        sums.collect();
        if constexpr (kIsPipelined) sums.start_values(values_at(ring, cursor));
        is_plain = !any_lane(note.block.has(kNeedsCare) | sums.needs_room());
        if (!kIsPipelined) ring.await_filled(cursor.next());
        await_costs<kIsPipelined>(ring, cursor, costs);
      }
      while (is_plain);
    }
  }

  template <int kLaterProducts>
  static DEVICE void await_costs(Shared& ring, Cursor& cursor, Costs& costs) {
    await_products<kLaterProducts>();
    pin(costs);
    if (!kIsPipelined) ring.release(cursor);
  }

  // Adds the last block.
  static DEVICE void finish(const Shared& ring, const Cursor& cursor, Sums& sums) {
    if constexpr (kIsPipelined) {
      sums.collect();
      sums.start_values(values_at(ring, cursor));
      sums.make_room();
    }
    await_products<0>();
    sums.collect();
  }

  static DEVICE Values<kDim, Recipe> values_at(const Shared& ring, const Cursor& cursor) {
    return {ring.stages[cursor.stage].values, ring.ones};
  }

  // A warpgroup's products are joint, so its warps must agree.
  static DEVICE bool find_faint(const Params& params, const Item& item, Parked& parked,
                                const Costs& costs, const ScoreMap& map) {
    const float depth = params.faint_depths[item.work.head];
    const bool is_faint = parked.tops.template find_faint<typename Sums::Format>(costs, map, depth);
    return any_lane(Shared::within(thread_index() / kGroupThreads).all(is_faint));
  }

  static DEVICE void start_costs(Costs& costs, Operand<kDim> queries, const uint8_t* key_rows) {
    const Operand<kDim> keys(key_rows);
    begin_products();
    UNROLL for (int step = 0; step < keys.kSteps; ++step) {
      wgmma(costs, queries.descriptor(step), keys.descriptor(step), step > 0);
    }
    commit_product();
    end_scheduling_window();  // or ptxas holds most of it back behind other work
  }
};

}  // namespace sageattn
