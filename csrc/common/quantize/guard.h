// The guard, which finds the queries that 8 bits cannot serve. A quantized mainloop tests its
// queries before it starts and its output rows at the end, and marks the block of any that fails.
// The exact mainloop then runs on the marked blocks. docs/recipes.md explains the tests.
#pragma once
#include "common/base/reduce.h"
#include "common/quantize/quantize.h"
#include "common/schedule/blocks.h"

namespace sageattn {

// The index in Guard::blocks of one of the sample's queries.
DEVICE int guard_block_of(const Params& params, const Work& work, int query) {
  const int rows = params.guard.block_queries;
  const int head = (params.sequences ? 0 : work.batch) * params.query_heads + work.head;
  const int first =
      params.sequences ? first_block(params.sequences[work.batch].queries, work.batch, rows) : 0;
  return head * count_blocks(params, params.q.rows, rows) + first + uint32_t(query) / rows;
}

// Marks the block that holds `work.first_query`.
DEVICE void trip_guard(const Params& params, const Work& work) {
  const Guard& guard = params.guard;
  if (lane_index() != 0) return;
  if (guard.heads) guard.heads[work.batch * params.query_heads + work.head] = 1;
  if (!guard.blocks) return;
  guard.blocks[guard_block_of(params, work, work.first_query)] = 1;
  *guard.any_block = 1;
}

// By a whole grid, before any block can trip.
DEVICE void clear_guard(const Params& params) {
  if (!params.guard.blocks) return;
  const int first = block_index() * kQuantizerThreads + thread_index();
  if (first == 0) *params.guard.any_block = 0;
  NO_UNROLL for (uint32_t i = first; i < uint32_t(count_guard_blocks(params));
                 i += minimum(int(block_count()), 1 << 20) * kQuantizerThreads) {
    params.guard.blocks[i] = 0;
  }
}

// Whether an exact kernel has nothing to do, and whether it has nothing for these kQueries.
DEVICE bool has_nothing_to_redo(const Params& params) {
  return params.guard.is_redoing && !*params.guard.any_block;
}
template <int kQueries>
DEVICE bool has_nothing_to_redo(const Params& params, const Work& work) {
  static_assert(kQueries <= 2 * 128, "its ends and its middle meet every block of 128 or more");
  if (!params.guard.is_redoing) return false;
  const int last = sequence_of(params, work.batch).queries.count - 1;
  const int query = work.first_query + minimum(int(lane_index()), 2) * (kQueries - 1) / 2;
  return !any_lane(params.guard.blocks[guard_block_of(params, work, minimum(query, last))]);
}

// The noise of a warp's 16 queries. Rounding gives each of a query's scores an error, whose
// variance follows from the norms and the scales of the query and of the head's coarsest keys.
template <int kDim, class Recipe>
class NoiseMeter {
 public:
  DEVICE explicit NoiseMeter(const KeyLimits& keys) : keys_(keys) {}

  // `norm` is that of the rounded row. Rows of zeros, which pad a block, take no part in the mean.
  DEVICE void add(float norm, float q_scale) {
    const float variance =
        variance_in_log2_units(norm, q_scale) * (keys_.variance_factor * (kLn2 * kLn2));
    if (norm > 0) excess_ += variance - kMostNoise * kMostNoise;
    if (!(variance <= kMostRowNoise * kMostRowNoise)) excess_ = -minus_infinity();  // or is NaN
  }
  // How far their variances exceed the limit, in all.
  DEVICE float excess() const { return across_warp(excess_, Add()); }

 private:
  DEVICE float variance_in_log2_units(float norm, float q_scale) const {
    const float of_q_step = q_scale * keys_.norm, of_k_step = q_scale * keys_.scale;
    if (Recipe::kKeyType == Number::kE4m3) {
      return (norm * of_q_step) * (norm * of_q_step) * (2 * kE4m3Noise * kE4m3Noise / kDim);
    }
    const float k_steps = norm * norm + Recipe::kDroppedSteps * Recipe::kDroppedSteps;
    return (of_q_step * of_q_step + k_steps * (of_k_step * of_k_step)) * (1.0f / 12);
  }

  KeyLimits keys_;
  float excess_ = 0;
};

// The test of whole groups of queries, given each slab's excess. Returns whether it tripped.
template <int kSlabs>
DEVICE bool test_noise(const Params& params, const Work& work, const float (&excess)[kSlabs]) {
  const float of_group =
      across_warp<1, kNoiseGroup / kWarpRows>(excess[lane_index() % kSlabs], Add());
  if (!any_lane(of_group > 0)) return false;
  trip_guard(params, work);
  return true;
}

// What a tile's thread block learns of each row of V. A size is a sum of magnitudes.
struct ValueRowSizes {
  float size[kTileKeys], least[kTileKeys];

  // For one warp. If a live row is too small for its tile, an output may be too.
  template <class Recipe, class IsLive>
  DEVICE void raise(OutputLimits& limits, IsLive is_live) const {
    float total = 0, missed = 0;
    UNROLL for (int key = 0; key < kTileKeys; key += kWarpLanes) total += size[key + lane_index()];
    const float of_tile = across_warp(Recipe::kLeastValueShare * total, Add());
    UNROLL for (int first = 0; first < kTileKeys; first += kWarpLanes) {
      const int key = first + lane_index();
      const float needed = maximum(least[key], of_tile);
      if (size[key] < needed && is_live(key)) missed = maximum(missed, needed);
    }
    // A head whose V is all zeros needs less than this, and is served exactly.
    if (missed > kTiny) atomic_maximum(&limits.of_range, missed);
  }
};

// The test of a warp's outputs. `sizes` are the lane's parts of each row's sum of magnitudes.
DEVICE void test_outputs(const Params& params, const Work& work, const OutputLimits& limits,
                         const float (&sizes)[kLaneRows], const bool (&saw_keys)[kLaneRows]) {
  int first_small = kWarpRows;
  UNROLL for (int row = kLaneRows - 1; row >= 0; --row) {
    int keys = limits.keys;
    if (params.mask.counts) {
      const MaskPlane mask(params, work.batch, work.head);
      keys = minimum(keys, maximum(mask.count(work.first_query + lane_row(row)), kFewestKeys));
    }
    const float size = row_sum(sizes[row]);
    const bool is_small =
        (size < limits.of_range) | (size * square_root(keys) < limits.of_cancellation);
    if (is_small & saw_keys[row]) first_small = lane_row(row);
  }
  if (!any_lane(first_small < kWarpRows)) return;
  const int queries = sequence_of(params, work.batch).queries.count - work.first_query;
  if (any_lane(first_small < minimum(queries, kWarpRows))) trip_guard(params, work);
}

}  // namespace sageattn
