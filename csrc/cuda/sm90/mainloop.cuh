// The Hopper mainloop. One thread block stays on each multiprocessor. Each consumer warpgroup owns
// 64 queries of a work item. The last warpgroup serves them: a porter for each, and one producer.
//
// Step j takes tile j of the keys. With m the lazy row max, O the sums and l their denominator:
//
//   S = q_scale * k_scale * Q K[j]^T    P = 2^(S - m)    [O, l] += P [V[j], 1]
//
// When S exceeds m by too much, m rises and O and l are rescaled. The output is O / l. In each
// schedule below, time runs to the right, and "add" is the PV policy's add_product().
//
//   Pipelined   tensor cores  | PV(j-1)       |        | QK(j+1)  | PV(j)           |
//               other units   | softmax(j)    | pack P | add(j-1) | softmax(j+1)    |
//
//   Serial      tensor cores  |               | PV(j)  | QK(j+1)  |                 |
//               other units   | softmax(j)    |        | add(j)   | softmax(j+1)    |
//
// A serial consumer leaves gaps on the tensor cores, which the other consumers' products fill. Its
// policy may start part of PV(j) during softmax(j), do add(j) before QK(j+1), or queue QK(j+1)
// behind PV(j) without waiting for it.
#pragma once
#include "common/base/entry.h"
#include "common/softmax/epilogue.h"
#include "cuda/sm90/porter.cuh"
#include "cuda/sm90/producer.cuh"
#include "cuda/sm90/queries.cuh"
#include "cuda/sm90/split.cuh"

namespace sageattn {

// A consumer's steps over the tiles of one work item. A taken branch costs about 30 cycles, so in
// both schedules the inner loop runs plain steps, and the outer one does all that is rare.
template <int kDim, class Recipe, class Ring>
struct Steps {
  using Sums = typename Ring::Sums;
  using NegScores = typename Ring::Masking::NegScores;

  // Leaves the cursor at the item's last stage.
  static DEVICE void run(const MappedParams& params, Ring& ring, typename Ring::Cursor& cursor,
                         const HopperQueries<kDim, Recipe>& queries,
                         const typename Ring::Item& item, int warp, Sums& sums) {
    NegScores neg_scores;
    typename Ring::StageInfo info;
    ScoreMap map;
    Steps steps = {params, ring, cursor, queries, item, warp, sums, neg_scores, info, map};
    if constexpr (Sums::kIsPipelined) {
      steps.run_pipelined();
    } else {
      steps.run_serial();
    }
  }

  DEVICE void run_pipelined() {
    start_scores(), await_scores<0>();
    NO_UNROLL for (;;) {
      sums.rescale_if_needed();
      if (is_biased()) {
        // Float scores need the registers of PV(j-1), so only the other consumer can keep the
        // tensor cores busy. The second starts its PV only after the first has ended its next QK.
        leave_stage(), sums.add_product();
        prepare_biased_tile();
        if (any_lane(warp >= kGroupWarps && !info.block.has(Ring::kIsLast))) {
          Ring::first_has_multiplied().wait();
        }
        sums.start_values(values());
        if (tile_has(Ring::kIsLast)) return sums.rescale_if_needed(), finish();
        await_products<0>();
        start_scores(), await_scores<0>();
        if (any_lane(warp < kGroupWarps)) Ring::first_has_multiplied().wait();
        continue;
      }
      if (tile_has(kHidesRuns)) {
        const uint32_t runs = visible_runs(cursor.next());
        if (!tile_has(Ring::kIsLast) && take_part_of_tile(runs)) continue;
        hide_runs(runs);
      }
      if (tile_has(kNeedsFullMask)) {
        await_products<0>(), sums.add_product();  // masking needs the registers of PV(j-1)
        mask_scores();
        sums.clear_product();
      }
      bool is_plain;
      NO_UNROLL do {
        sums.exponentiate(neg_scores, map);
        leave_stage();
        sums.pack_p();
        if (tile_has(Ring::kIsLast)) {
          sums.add_product();
          sums.start_values(values());
          return sums.rescale_if_needed(), finish();
        }
        start_scores();               // QK(j+1)
        sums.add_product();           // add(j-1)
        sums.start_values(values());  // PV(j)
        is_plain = !any_lane(info.block.has(kNeedsMask) | sums.needs_rescale());
        await_scores<1>();
      }
      while (is_plain);
    }
  }

  // The pipelined step of a tile of which this consumer sees nothing, or one plain half. Returns
  // false for any other.
  DEVICE bool take_part_of_tile(uint32_t runs) {
    if (any_lane(runs == 0)) return skip_tile(), true;
    if (tile_has(kIsTail | kNeedsFullMask)) return false;
    if (any_lane(runs == kFirstHalfRuns)) return take_keys<0, kTileKeys / 2>(), true;
    if (any_lane(runs == kSecondHalfRuns)) return take_keys<kTileKeys / 2, kTileKeys>(), true;
    return false;
  }

  DEVICE void skip_tile() {
    leave_stage();
    start_scores();
    sums.add_product(), sums.forget_product();
    await_scores<0>();
  }

  // PV(j) ends before QK(j+1) starts here: no registers are left to keep a second P in flight.
  template <int kFirst, int kEnd>
  DEVICE void take_keys() {
    sums.template exponentiate<kFirst, kEnd>(neg_scores, map);
    leave_stage();
    sums.add_product();
    sums.template pack_p<kFirst, kEnd>();
    sums.template start_values<kFirst, kEnd>(values());
    await_products<0>();
    start_scores(), await_scores<0>();
  }

  // Makes E4M3 P of a biased tile, and waits for its V.
  DEVICE void prepare_biased_tile() {
    if (StagedBias::comes_with(params, info.block)) {
      ring.await_filled(cursor);
      StagedBias::add(neg_scores, map, params, item.work, warp, ring.stages[cursor.stage].keys);
      ring.release(cursor);
    } else {
      item.masker.add_bias(neg_scores, map, params.mask, first_key());
    }
    item.masker.hide_keys(neg_scores, true, params.mask, info.block, first_key());
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      float base;
      const float row_max = item.masker.find_row_max(neg_scores, params.mask, row, base);
      sums.exponentiate_floats(neg_scores, row, row_max, base);
    }
    sums.pack_p();
    ring.await_filled(cursor);
  }

  DEVICE void leave_stage() {
    ring.await_filled(cursor.next());  // first, or ptxas hoists the wait for the product
    await_products<0>();               // PV(j-1), which reads the registers of P
    ring.release(cursor);
  }

  DEVICE void run_serial() {
    start_scores(), await_scores<0>(), ring.release(cursor);
    NO_UNROLL for (;;) {
      if constexpr (Ring::kStagesBiases) {
        if (is_biased()) {
          prepare_biased_tile(), sums.start_values(values());
          if (tile_has(Ring::kIsLast)) return finish();
          await_products<0>();
          start_scores(), sums.add_product();
          await_scores<0>(), ring.release(cursor);
          continue;
        }
      }
      if (tile_has(kHidesRuns)) hide_runs(visible_runs(cursor));
      if (tile_has(kNeedsFullMask)) mask_scores();
      ring.await_filled(cursor);
      bool is_plain;
      NO_UNROLL do {
        sums.start_tile(neg_scores, map, values());  // softmax(j), and PV(j)
        if (tile_has(Ring::kIsLast)) return finish();
        if (!Sums::kQueuesScores) await_products<0>();
        start_scores();                                // QK(j+1)
        if (!Sums::kQueuesScores) sums.add_product();  // add(j)
        is_plain = !tile_has(kNeedsMask);
        ring.await_filled(cursor.next());
        await_scores<0>(), ring.release(cursor);
        if (Sums::kQueuesScores) sums.add_product();
      }
      while (is_plain);
    }
  }

  DEVICE void finish() { await_products<0>(), sums.add_product(); }

  DEVICE bool tile_has(uint32_t flags) const { return any_lane(info.block.has(flags)); }
  DEVICE bool is_biased() const { return item.masker.is_biased(params.mask, info.block); }
  DEVICE int first_key() const { return info.block.tile() * kTileKeys; }
  DEVICE Values<kDim, Recipe> values() const {
    return {ring.stages[cursor.stage].values, ring.ones};
  }

  DEVICE void start_scores() {
    begin_products();
    queries.multiply(neg_scores, ring.stages[cursor.stage].keys);
    commit_product();
    end_scheduling_window();  // or ptxas holds most of it back behind other work
    info = ring.infos[cursor.stage];
    map = {{queries.scale(0) * info.k_scale, queries.scale(1) * info.k_scale}};
    pin(map.scale);  // while the product runs
  }
  template <int kLaterProducts>
  DEVICE void await_scores() {
    await_products<kLaterProducts>(), pin(neg_scores);
  }
  DEVICE uint32_t visible_runs(typename Ring::Cursor of_values) const {
    return ring.visible_runs(of_values)[warp];
  }
  DEVICE void hide_runs(uint32_t runs) {
    item.masker.hide_runs(neg_scores, map, info.block, runs, 0);
  }
  DEVICE void mask_scores() {
    if constexpr (Recipe::kValueType == Number::kE4m3) {
      item.masker.hide_keys(neg_scores, false, params.mask, info.block, first_key());
    } else {
      item.masker.apply(neg_scores, map, params.mask, info.block, first_key());
    }
  }

  const MappedParams& params;
  Ring& ring;
  typename Ring::Cursor& cursor;
  const HopperQueries<kDim, Recipe>& queries;
  const typename Ring::Item& item;
  int warp;
  Sums& sums;
  // Of the current tile. They are run()'s locals: as members they change ptxas's schedule.
  NegScores& neg_scores;
  typename Ring::StageInfo& info;
  ScoreMap& map;
};

template <int kDim, class Recipe, int kQueries = HopperTiling<kDim, Recipe>::kQueries>
class HopperAttention : StartsEarly {
  static constexpr int kConsumers = kQueries / kGroupRows;
  using Shared = Ring<kDim, Recipe, kConsumers>;

 public:
  using Argument = MappedParams;
  static constexpr int kThreads = Shared::kThreads, kResidentBlocks = 1;

  static DEVICE void run(const MappedParams& params) {
    Shared& ring = *reinterpret_cast<Shared*>(dynamic_shared_memory());
    ring.initialize();
    // Q is final once an earlier kernel of this call has started, so its first fetch need not wait.
    if (!params.follows_packing) await_earlier_kernels();
    if (kIsExact<Recipe> && any_lane(has_nothing_to_redo(params))) return;
    const int warp = from_first_lane(thread_index() / kWarpLanes);
    if (warp >= kConsumers * kGroupWarps) {
      shrink_registers<kServerRegisters>();
      const int group = warp - kConsumers * kGroupWarps;
      if (group < kConsumers) Porter<kDim, Shared>::run(params, ring, group);
      if (group == kConsumers) Producer<kDim, Recipe, Shared>::run(params, ring);
    } else {
      grow_registers<kConsumerRegisters>();
      await_earlier_kernels();
      consume(params, ring, warp);
    }
    Shared::all_done().wait();  // racecheck forgets the barriers of a warp that has ended
  }

 private:
  using Sums = typename Shared::Sums;
  // The producer needs more to find the caller's rows, and 16-bit consumers can spare them.
  static constexpr int kServerRegisters = kIsExact<Recipe> ? 56 : kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = (512 - kServerRegisters) / kConsumers / 8 * 8;

  // All lanes take the same branches. The votes prove that to the compiler, which then keeps the
  // cursor and the descriptors in uniform registers.
  static DEVICE void consume(const MappedParams& params, Shared& ring, int warp) {
    const int group = warp / kGroupWarps;
    QueryScales& scales = ring.query_scales[kIsExact<Recipe> ? 0 : warp];
    typename RowSlices<kDim>::Raw rows;  // results on their way out, and then queries
    fill(rows, Chunk{});
    typename Shared::Cursor cursor;
    for (uint32_t turn = 0;; ++turn) {
      ring.await_filled(cursor);
      auto& item = ring.item(turn);
      const Work work = item.work_of(warp);
      HopperQueries<kDim, Recipe> queries(params, work, ring.queries, scales, warp);
      Shared::queries_fetched(group).wait();
      Porter<kDim, Shared>::swap(rows, ring.rows_at(cursor.stage, warp));
      Shared::results_left(group).arrive();
      ring.release(cursor, Shared::kExchangesInStage ? 1 : 2);
      if (any_lane(work.batch == Shared::kNoWork)) return;

      const float excess_noise = queries.take(params, work, rows);
      ring.await_filled(cursor);
      if constexpr (!kIsExact<Recipe>) {
        if (lane_index() == 0) ring.excess_noise[group][warp % kGroupWarps] = excess_noise;
        publish_to_async_units();
        Shared::within(group).wait();
        if (test_noise(params, work, ring.excess_noise[group])) item.has_tripped = true;
      }

      Sums sums;
      Steps<kDim, Recipe, Shared>::run(params, ring, cursor, queries, item, warp, sums);
      if (any_lane(item.partial >= 0)) {
        ring.release(cursor);
        store_partial(params, item, warp, sums, scales);
        fill(rows, Chunk{});
      } else if constexpr (kIsExact<Recipe>) {
        ring.release(cursor);
        find_exact_results(params, item.work_of(warp), sums, Sums::kLog2Gain, rows);
      } else {
        const auto* values = reinterpret_cast<ValueScales<kDim>*>(ring.stages[cursor.stage].keys);
        find_results<Recipe>(params, item.work_of(warp), sums, Sums::kLog2Gain, scales, *values,
                             rows);
        ring.release(cursor);
      }
    }
  }

  // A part with no key to see was given the first tile, which belongs to another part.
  static DEVICE void store_partial(const Params& params, const typename Shared::Item& item,
                                   int warp, const WeightedSums<kDim>& sums,
                                   const QueryScales& scales) {
    const Partial<kDim, kQueries> partial(params, item.partial, warp);
    any_lane(item.sees_no_key) ? partial.store({}) : partial.store(sums);
    if (!kIsExact<Recipe> && params.lse && lane_index() < kWarpRows) {
      partial.scales().lse_shift[lane_index()] = scales.lse_shift[lane_index()];
    }
  }
};

}  // namespace sageattn
