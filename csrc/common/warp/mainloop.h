// The warp-level mainloop: every recipe of every GPU but Hopper. A thread block keeps its queries
// in shared memory, and takes 32 to 128 keys a step: it copies V while it multiplies by K, and the
// next K while it multiplies by V. That is small enough for two blocks on a consumer card to hide
// each other's waits. The policy `Mma` supplies products and copies.
#pragma once
#include "common/quantize/queries.h"
#include "common/softmax/epilogue.h"
#include "common/softmax/mask.h"
#include "common/warp/feeds.h"
#include "common/warp/pv_float16.h"
#include "common/warp/pv_float16_sums.h"
#include "common/warp/pv_int8.h"

namespace sageattn {

// A slab's QueryScales, with one number in each lane: shared memory has no room to keep them.
struct HeldScales {
  DEVICE void load(const QueryScales& scales) {
    own = reinterpret_cast<const int*>(&scales)[lane_index()];
  }
  int own;
};
DEVICE float q_scale_of(HeldScales scales, int row) {
  return as_float(from_lane(scales.own, lane_row(row)));
}
DEVICE float lse_shift_of(HeldScales scales, int row) {
  return as_float(from_lane(scales.own, kWarpRows + lane_row(row)));
}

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
    Step<kKeys> step(walk.first(params, blocks));
    Feed feed(params, work, shared.feed);
    feed.start_keys(step);

    if (thread_index() == 0) {
      shared.work = work, shared.blocks = blocks;
      fill(shared.constants.initial.of, Sums::Encoding::kZero);
      shared.constants.dither_factor = kDitherFactor;
    }
    const int first_slab = from_first_lane(thread_index() / kWarpLanes) * kSlabs;
    NO_UNROLL for (int i = 0; i < kSlabs; ++i) prepare(shared, params, work, first_slab + i);
    const QueryReader queries(shared.queries[first_slab]);
    sync_block();
    HeldScales scales[kSlabs];
    if constexpr (!kIsExact<Recipe>) {
      if (test_noise(params, work, shared.excess_noise)) return feed.abandon();
      UNROLL for (int i = 0; i < kSlabs; ++i) scales[i].load(scales_of(shared, first_slab + i));
    }

    Sums sums[kSlabs];
    float k_scale = k_scale_of(params, feed, step);
    NO_UNROLL do {
      const auto values = feed.values(step);
      UNROLL for (int first = 0; first < kSlabs; first += kSlabsAtOnce) {
        NegScores neg_scores[kSlabsAtOnce];
        multiply(neg_scores, queries, first, shared.constants.initial, feed, step);
        ScoreMap maps[kSlabsAtOnce];
        UNROLL for (int i = 0; i < kSlabsAtOnce * kLaneRows; ++i) {
          const int slab = i / kLaneRows, row = i % kLaneRows;
          maps[slab].scale[row] =
              (kIsExact<Recipe> ? 1 : q_scale_of(scales[first + slab], row)) * k_scale;
        }
        if (any_lane(step.block.has(kNeedsMask))) {
          UNROLL for (int i = 0; i < kSlabsAtOnce; ++i) {
            mask(shared.maskers[first + i], neg_scores[i], maps[i], params, step);
          }
        }
        Sums::exponentiate(sums + first, neg_scores, maps, feed.v_row_scales(step),
                           shared.constants);
      }

      advance(step, walk, params, shared.blocks);
      k_scale = k_scale_of(params, feed, step);
      feed.await_values();
      // After the last step this copies tile 0 needlessly, which costs less than a branch in each.
      Sums::add_values(sums, values, shared.constants, [&] { feed.start_keys(step); });
    }
    while (any_lane(step.block.exists()));
    feed.abandon();

    UNROLL for (int i = 0; i < kSlabs; ++i) {
      sums[i].finish();
      typename RowSlices<kDim>::Raw out;
      Work own = shared.work;
      own.first_query += (thread_index() / kWarpLanes * kSlabs + i) * kWarpRows;
      if constexpr (kIsExact<Recipe>) {
        find_exact_results(params, own, sums[i], Sums::kLog2Gain, out);
      } else {
        find_results<Recipe>(params, own, sums[i], Sums::kLog2Gain, scales[i],
                             statistics_of<kDim>(params, own.kv_head).values, out);
      }
      store_results<kDim>(params, own, out);
    }
  }

 private:
  static constexpr int kKeys = kStepKeysOf<kDim, Recipe>, kBlockSlabs = kWarps * kSlabs;
  // Whose scores fit in the registers beside all the sums. They share each load of K.
  static constexpr int kSlabsAtOnce = kKeys == kTileKeys && kDim > 64 ? 1 : kSlabs;
  static constexpr int kRowBytes = Tile<kDim, Recipe>::kKeyRowBytes;
  using Feed = std::conditional_t<kIsExact<Recipe>, RowFeed<kDim, Recipe, Mma, kWarps>,
                                  TileFeed<kDim, Recipe, Mma, kWarps>>;
  using Sums = WarpPv<kDim, Recipe, Mma>;
  using Masking =
      Masker<typename Sums::Encoding, kKeys, kKeys == kTileKeys ? 4 : 8, kSlabs * kWarpRows>;
  using NegScores = typename Masking::NegScores;
  using QueryReader = typename Mma::template Reader<kRowBytes, true>;

  // The loop has no registers to spare for what follows the operands.
  struct Shared {
    uint8_t queries[kBlockSlabs][kWarpRows * kRowBytes];
    typename Feed::Shared feed;
    Work work;
    LoopConstants constants;
    Masking maskers[kSlabs];
    KeyBlocks blocks;
    float excess_noise[kBlockSlabs];
  };
  static_assert(sizeof(Shared) <= Tiling::kSharedBytes);

  static DEVICE QueryScales& scales_of(Shared& shared, int slab) {
    return reinterpret_cast<QueryScales*>(shared.feed.values)[slab];
  }

  static DEVICE void prepare(Shared& shared, const Params& params, Work work, int slab) {
    work.first_query += slab * kWarpRows;
    const Queries<kDim, Recipe> queries(params, work);
    if (thread_index() == 0) shared.maskers[slab] = {params, work, Tiling::kQueries};
    if constexpr (kIsExact<Recipe>) {
      queries.store_exact(params, shared.queries[slab]);
    } else {
      const float excess =
          queries.store(params, work, shared.queries[slab], scales_of(shared, slab));
      if (lane_index() == 0) shared.excess_noise[slab] = excess;
    }
  }

  // With a query's scale, it turns a product of Q and K into log2 units.
  static DEVICE float k_scale_of(const Params& params, const Feed& feed, Step<kKeys> step) {
    if constexpr (kIsExact<Recipe>) {
      return params.score_scale;
    } else {
      return feed.k_scale(step);
    }
  }

  // For the slabs from `first` on. The first of all waits for K, and starts to copy V.
  static DEVICE void multiply(NegScores (&neg_scores)[kSlabsAtOnce], QueryReader queries, int first,
                              const InitialSums& initial, Feed& feed, Step<kKeys> step) {
    uint32_t a[2][kSlabsAtOnce][Mma::kARegisters];  // for two runs of 32 bytes
    const auto offset_of = [&](int slab) { return (first + slab) * kWarpRows * kRowBytes; };
    UNROLL for (int i = 0; i < 2 * kSlabsAtOnce; ++i) {
      queries.load(a[i % 2][i / 2], offset_of(i / 2), i % 2 * 32);
    }
    typename Sums::Encoding::Type zero[kProductResults] = {};
    if (Sums::Encoding::kZero != 0) {
      UNROLL for (int i = 0; i < kProductResults; ++i) zero[i] = initial.of[i];
    }
    if (first == 0) feed.await_keys();
    const auto meanwhile = [&] {
      if (first == 0) feed.start_values(step);
    };
    for_each_b<Mma, kKeys, kKeys>(
        feed.keys(step), meanwhile, [&](int key, int byte, const uint32_t* b) {
          // Or ptxas converts many operands ahead, and spills.
          if (!Mma::is_native(Recipe::kKeyType) && key == 0) end_scheduling_window();
          UNROLL for (int i = 0; i < kSlabsAtOnce; ++i) {
            auto* d = neg_scores[i] + key / 2;
            uint32_t* own = a[byte / 32 % 2][i];
            Mma::template multiply<Recipe::kKeyType>(d, own, b, byte ? d : zero);
            if (key + kProductColumns == kKeys && byte + 64 < kRowBytes) {
              queries.template load<true>(own, offset_of(i), byte + 64);
            }
          }
        });
  }

  static DEVICE void mask(const Masking& masker, NegScores& neg_scores, ScoreMap& map,
                          const Params& params, Step<kKeys> step) {
    if (any_lane(step.block.has(kHidesRuns))) {
      masker.hide_runs(neg_scores, map, step.block,
                       masker.visible_runs(params, step.block, thread_index() / kWarpLanes),
                       step.first_key());
    }
    masker.apply(neg_scores, map, params.mask, step.block, step.first_key());
  }

  static DEVICE void advance(Step<kKeys>& step, KeyBlockWalk& walk, const Params& params,
                             const KeyBlocks& blocks) {
    if (step.is_last()) {
      step = Step<kKeys>(walk.next(params, blocks));
    } else {
      ++step.part;
    }
  }
};

}  // namespace sageattn
