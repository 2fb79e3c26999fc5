// The warp-level mainloop: every recipe of every GPU but Hopper. A thread block keeps its queries
// in shared memory, and takes 32 or 64 keys a step: it copies V while it multiplies by K, and the
// next K while it multiplies by V. That is small enough for two blocks on a consumer card to hide
// each other's waits. The policy `Mma` supplies products and copies.
#pragma once
#include "common/quantize/queries.h"
#include "common/softmax/epilogue.h"
#include "common/softmax/mask.h"
#include "common/warp/feeds.h"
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
  using Argument = Params;
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kResidentBlocks = 256 / kThreads;  // each thread takes all its registers

  static DEVICE void run(const Params& params) {
    if (kIsExact<Recipe> && has_nothing_to_redo(params)) return;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory<sizeof(Shared)>());
    const Work work = work_at<Tiling::kQueries>(params, block_index());
    if (any_lane(is_idle(params, work))) return;
    if (kIsExact<Recipe> && has_nothing_to_redo<Tiling::kQueries>(params, work)) return;
    const KeyBlocks blocks(params, work, Tiling::kQueries);
    KeyBlockWalk walk;
    Step<kKeys> step = {walk.first(params, blocks), 0};
    Feed feed(params, work, shared.feed);
    feed.start_keys(step);

    if (thread_index() == 0) shared.blocks = blocks, fill(shared.initial.of, Sums::Encoding::kZero);
    const int first_slab = from_first_lane(thread_index() / kWarpLanes) * kSlabs;
    NO_UNROLL for (int i = 0; i < kSlabs; ++i) prepare(shared, params, work, first_slab + i);
    const Slab* slabs = shared.slabs + first_slab;
    const QueryReader queries(shared.queries[first_slab]);
    sync_block();
    if (!kIsExact<Recipe> && test_noise(params, work, shared.excess_noise)) return feed.abandon();

    Sums sums[kSlabs];
    NO_UNROLL do {
      const float k_scale = k_scale_of(params, feed, step);
      const auto values = feed.values(step);
      NegScores neg_scores[kSlabs];
      multiply(neg_scores, queries, shared.initial, feed, step);
      ScoreMap maps[kSlabs];
      UNROLL for (int i = 0; i < kSlabs * kLaneRows; ++i) {
        const int slab = i / kLaneRows, row = i % kLaneRows;
        maps[slab].scale[row] = q_scale_of(slabs[slab], row) * k_scale;
      }
      if (any_lane(step.block.has(kNeedsMask))) {
        UNROLL for (int i = 0; i < kSlabs; ++i) {
          const Masking& masker = slabs[i].masker;
          if (any_lane(step.block.has(kHidesRuns))) {
            masker.hide_runs(neg_scores[i], maps[i], step.block,
                             masker.visible_runs(params, step.block), step.first_key());
          }
          masker.apply(neg_scores[i], maps[i], params.mask, step.block, step.first_key());
        }
      }
      Sums::exponentiate(sums, neg_scores, maps, feed.v_row_scales(step));

      advance(step, walk, params, shared.blocks);
      feed.await_values();
      // After the last step this copies tile 0 needlessly, which costs less than a branch in each.
      Sums::add_values(sums, values, shared.initial, [&] { feed.start_keys(step); });
    }
    while (any_lane(step.block.exists()));
    feed.abandon();

    UNROLL for (int i = 0; i < kSlabs; ++i) {
      sums[i].finish();
      typename RowSlices<kDim>::Raw out;
      const Work own = slabs[i].work;
      if constexpr (kIsExact<Recipe>) {
        find_exact_results(params, own, sums[i], Sums::kLog2Gain, out);
      } else {
        find_results<Recipe>(params, own, sums[i], Sums::kLog2Gain, slabs[i],
                             statistics_of<kDim>(params, own.kv_head).values, out);
      }
      store_results<kDim>(params, own, out);
    }
  }

 private:
  static constexpr int kKeys = kStepKeysOf<kDim, Recipe>, kBlockSlabs = kWarps * kSlabs;
  static constexpr int kRowBytes = Tile<kDim, Recipe>::kKeyRowBytes;
  using Feed = std::conditional_t<kIsExact<Recipe>, RowFeed<kDim, Recipe, Mma, kWarps>,
                                  TileFeed<kDim, Recipe, Mma, kWarps>>;
  using Sums = WarpPv<kDim, Recipe, Mma>;
  using Masking = Masker<typename Sums::Encoding, kKeys, 8>;
  using NegScores = typename Masking::NegScores;
  using QueryReader = typename Mma::template Reader<kRowBytes, true>;

  // All else that is known of 16 queries. The loop has no registers to spare for it.
  struct NoScales {};
  struct Slab : std::conditional_t<kIsExact<Recipe>, NoScales, QueryScales> {
    Work work;
    Masking masker;
  };
  struct Shared {
    typename Feed::Shared feed;
    uint8_t queries[kBlockSlabs][kWarpRows * kRowBytes];
    Slab slabs[kBlockSlabs];
    InitialSums initial;
    KeyBlocks blocks;
    float excess_noise[kBlockSlabs];
  };
  static_assert(sizeof(Shared) <= Tiling::kSharedBytes);

  static DEVICE void prepare(Shared& shared, const Params& params, Work work, int index) {
    work.first_query += index * kWarpRows;
    Slab& slab = shared.slabs[index];
    const Queries<kDim, Recipe> queries(params, work);
    if (lane_index() == 0) slab.work = work, slab.masker = {params, work, Tiling::kQueries};
    if constexpr (kIsExact<Recipe>) {
      queries.store_exact(params, shared.queries[index]);
    } else {
      const float excess = queries.store(params, work, shared.queries[index], slab);
      if (lane_index() == 0) shared.excess_noise[index] = excess;
    }
  }

  // Their product turns a product of Q and K into log2 units.
  static DEVICE float q_scale_of(const Slab& slab, int row) {
    if constexpr (kIsExact<Recipe>) {
      return 1;
    } else {
      return slab.q_scale[lane_row(row)];
    }
  }
  static DEVICE float k_scale_of(const Params& params, const Feed& feed, Step<kKeys> step) {
    if constexpr (kIsExact<Recipe>) {
      return params.score_scale;
    } else {
      return feed.k_scale(step);
    }
  }

  static DEVICE void multiply(NegScores (&neg_scores)[kSlabs], QueryReader queries,
                              const InitialSums& initial, Feed& feed, Step<kKeys> step) {
    uint32_t a[2 * kSlabs][Mma::kARegisters];
    const auto load_queries = [&](int byte) {
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        queries.load(a[i], i % kSlabs * kWarpRows * kRowBytes, byte + i / kSlabs * 32);
      }
    };
    load_queries(0);
    typename Sums::Encoding::Type zero[kProductResults] = {};
    if (Sums::Encoding::kZero != 0) {
      UNROLL for (int i = 0; i < kProductResults; ++i) zero[i] = initial.of[i];
    }
    feed.await_keys();
    const auto meanwhile = [&] { feed.start_values(step); };
    for_each_b<Mma, kKeys>(feed.keys(step), meanwhile, [&](int key, int byte, const uint32_t* b) {
      if (key == 0 && byte > 0) load_queries(byte);
      UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
        const int half = i / kSlabs;
        auto* d = neg_scores[i % kSlabs] + key / 2;
        Mma::template multiply<Recipe::kKeyType>(d, a[i], b + half * Mma::kBRegisters,
                                                 byte || half ? d : zero);
      }
    });
  }

  static DEVICE void advance(Step<kKeys>& step, KeyBlockWalk& walk, const Params& params,
                             const KeyBlocks& blocks) {
    step.part = (step.part + 1) % (kTileKeys / kKeys);
    if (step.part == 0) step.block = walk.next(params, blocks);
  }
};

}  // namespace sageattn
