// The Hopper mainloop. One thread block stays on each multiprocessor. Each consumer warpgroup owns
// 64 queries of a work item. The last warpgroup serves them: a porter for each, and one producer.
#pragma once
#include "common/base/entry.h"
#include "common/quantize/queries.h"
#include "common/softmax/epilogue.h"
#include "cuda/sm90/porter.cuh"
#include "cuda/sm90/producer.cuh"

namespace sageattn {

template <int kDim, class Recipe, int kQueries = HopperTiling<kDim, Recipe>::kQueries>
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
  using NegScores = typename Shared::Masking::NegScores;
  using Cursor = typename Shared::Cursor;
  using Item = typename Shared::Item;
  using WarpState = typename Shared::WarpState;
  using OwnQueries = Queries<kDim, Recipe>;
  static constexpr bool kIsPipelined = Sums::kIsPipelined;
  static constexpr int kServerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  // All lanes take the same branches. The votes prove that to the compiler, which then keeps the
  // cursor and the descriptors in uniform registers.
  static DEVICE void consume(const Params& params, Shared& ring, int warp) {
    const int group = warp / kGroupWarps;
    const Operand<kDim> queries(ring.queries + group * kGroupRows * kDim);
    WarpState& state = ring.warp_states[warp];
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

      state.row_max.reset();
      OwnQueries::store(params, work, rows, gains, ring.queries + warp * kWarpRows * kDim,
                        state.scales);
      ring.await_filled(cursor);
      publish_to_async_units();
      Shared::within(group).wait();

      Sums sums;
      attend(params, ring, cursor, queries, item, state, sums);
      const auto* v_channel_scales = reinterpret_cast<const float*>(ring.stages[cursor.stage].keys);
      find_results<Recipe>(params, item.work_of(warp), sums, Sums::kLog2Gain, state.scales,
                           v_channel_scales, rows);
      ring.release(cursor);
    }
  }

  // Leaves the cursor at the item's last stage.
  // A taken branch costs about 30 cycles, so all that is rare happens between runs of plain steps.
  static DEVICE void attend(const Params& params, Shared& ring, Cursor& cursor,
                            Operand<kDim> queries, const Item& item, WarpState& state, Sums& sums) {
    const float* q_scales = state.scales.q_scale + lane_row(0);
    NegScores neg_scores;
    typename Shared::StageInfo info;
    ScoreMap map;
    const auto start_block = [&] {
      start_scores(neg_scores, queries, ring.stages[cursor.stage].keys);
      info = ring.infos[cursor.stage];
      map = {{q_scales[0] * info.k_scale, q_scales[8] * info.k_scale}};
      pin(map.scale);  // while the product runs
    };

    start_block();
    await_scores<0>(ring, cursor, neg_scores);
    NO_UNROLL for (;;) {
      if (kIsPipelined) sums.rescale_if_needed();
      if (any_lane(info.block.has(kTakesSlowPath))) {
        if (kIsPipelined) await_products<0>(), sums.add_product();  // for its registers
        item.masker.apply(neg_scores, map, params.mask, info.block, info.block.tile() * kTileKeys);
        sums.clear_product();
        if (any_lane(info.block.has(kMayBeFaint)) &&
            find_faint(params, item, state, neg_scores, map)) {
          if (kIsPipelined) ring.release(cursor);
          ring.await_filled(cursor);
          if (any_lane(info.block.has(Shared::kIsLast))) return;
          start_block();
          await_scores<0>(ring, cursor, neg_scores);
          continue;
        }
      }
      if (!kIsPipelined) ring.await_filled(cursor);
      bool is_plain;
      NO_UNROLL do {
        if constexpr (kIsPipelined) {
          sums.exponentiate(neg_scores, map);
          // Waiting for the next stage first stops ptxas from hoisting the wait for the product.
          ring.await_filled(cursor.next());
          await_products<0>();
          ring.release(cursor);
          sums.pack_p();
        } else {
          sums.start_tile(neg_scores, map, values_at(ring, cursor));
        }
        if (any_lane(info.block.has(Shared::kIsLast))) return finish(ring, cursor, sums);
        if (!kIsPipelined) await_products<0>();
        start_block();
        sums.add_product();
        if constexpr (kIsPipelined) sums.start_values(values_at(ring, cursor));
        is_plain = !any_lane(info.block.has(kTakesSlowPath) | sums.needs_rescale());
        if (!kIsPipelined) ring.await_filled(cursor.next());
        await_scores<kIsPipelined>(ring, cursor, neg_scores);
      }
      while (is_plain);
    }
  }

  template <int kLaterProducts>
  static DEVICE void await_scores(Shared& ring, Cursor& cursor, NegScores& neg_scores) {
    await_products<kLaterProducts>();
    pin(neg_scores);
    if (!kIsPipelined) ring.release(cursor);
  }

  // Adds the last block.
  static DEVICE void finish(const Shared& ring, const Cursor& cursor, Sums& sums) {
    if constexpr (kIsPipelined) {
      sums.add_product();
      sums.start_values(values_at(ring, cursor));
      sums.rescale_if_needed();
    }
    await_products<0>();
    sums.add_product();
  }

  static DEVICE Values<kDim, Recipe> values_at(const Shared& ring, const Cursor& cursor) {
    return {ring.stages[cursor.stage].values, ring.ones};
  }

  // A warpgroup's products are joint, so its warps must agree.
  static DEVICE bool find_faint(const Params& params, const Item& item, WarpState& state,
                                const NegScores& neg_scores, const ScoreMap& map) {
    const float depth = params.faint_depths[item.work.head];
    const bool is_faint =
        state.row_max.template find_faint<typename Sums::Encoding>(neg_scores, map, depth);
    return any_lane(Shared::within(thread_index() / kGroupThreads).all(is_faint));
  }

  static DEVICE void start_scores(NegScores& neg_scores, Operand<kDim> queries,
                                  const uint8_t* key_rows) {
    const Operand<kDim> keys(key_rows);
    begin_products();
    UNROLL for (int slice = 0; slice < keys.kSlices; ++slice) {
      wgmma(neg_scores, queries.descriptor(slice), keys.descriptor(slice), slice > 0);
    }
    commit_product();
    end_scheduling_window();  // or ptxas holds most of it back behind other work
  }
};

}  // namespace sageattn
