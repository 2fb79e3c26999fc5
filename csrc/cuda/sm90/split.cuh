// Splitting the keys of a call's last work items, which would leave multiprocessors idle. The
// mainloop takes each part as an item of its own, and stores its sums. A second kernel adds the
// parts in their order, so the result does not depend on which multiprocessor took which.
#pragma once
#include "abi/tiling.h"
#include "common/softmax/epilogue.h"
#include "cuda/sm90/pv_e4m3.cuh"
#include "cuda/sm90/pv_float16.cuh"

namespace sageattn {

// One warp's share of Split::partials. A lane's row maxima replace its copies of the denominators.
template <int kDim, int kQueries>
class Partial {
  using Sums = WeightedSums<kDim>;

 public:
  static constexpr int kSlabs = kQueries / kWarpRows;

  // `index` counts the items of one part after another.
  DEVICE Partial(const Params& params, int index, int slab)
      : slab_(static_cast<PartialSlab<kDim>*>(params.split.partials)[index * kSlabs + slab]) {}

  DEVICE void store(Sums sums) const {
    UNROLL for (int row = 0; row < kLaneRows; ++row) sums.sum[max_of(row)] = sums.lazy_row_max[row];
    UNROLL for (int i = 0; i < Sums::kElements; i += 4) {
      run(i) = {sums.sum[i], sums.sum[i + 1], sums.sum[i + 2], sums.sum[i + 3]};
    }
  }

  DEVICE void add_to(Sums& sums) const {
    const Constants<4> last = run(Sums::denominator(0));
    const float row_max[kLaneRows] = {last.of[max_of(0) % 4], last.of[max_of(1) % 4]};
    sums.raise_row_max(row_max);
    UNROLL for (int first = 0; first < Sums::kElements; first += 4) {
      const Constants<4> own = run(first);
      UNROLL for (int i = 0; i < 4; ++i) {
        const int row = row_of_element(i);
        const float weight = power_of_two(row_max[row] - sums.lazy_row_max[row]);
        sums.sum[first + i] = multiply_add(own.of[i], weight, sums.sum[first + i]);
      }
      if (kDim > 128 && first == 64) end_scheduling_window();  // or it spills
    }
  }

  DEVICE QueryScales& scales() const { return slab_.scales; }

 private:
  static constexpr int max_of(int row) { return Sums::denominator(row) + 1; }
  DEVICE Constants<4>& run(int first) const {
    return reinterpret_cast<Constants<4>*>(slab_.sums)[first / 4 * kWarpLanes + lane_index()];
  }

  PartialSlab<kDim>& slab_;
};

// A warp takes 16 queries of one split item.
template <int kDim, class Recipe>
struct PartMerger {
  static DEVICE void run(const Params& params) {
    constexpr int kQueries = HopperTiling<kDim, Recipe>::kQueries;
    constexpr float kLog2Gain = HopperPv<kDim, Recipe, kQueries / kGroupRows>::kLog2Gain;
    using Part = Partial<kDim, kQueries>;
    const Split& split = params.split;
    const int item = block_index() / Part::kSlabs, slab = block_index() % Part::kSlabs;
    Work work = work_at<kQueries>(params, count_work(params, kQueries) - split.items + item);
    work.first_query += slab * kWarpRows;
    if (is_idle(params, work)) return;

    WeightedSums<kDim> sums;
    NO_UNROLL for (int part = 0; part < split.parts; ++part) {
      Part(params, part * split.items + item, slab).add_to(sums);
    }
    typename RowSlices<kDim>::Raw out;
    if constexpr (kIsExact<Recipe>) {
      find_exact_results(params, work, sums, kLog2Gain, out);
    } else {
      find_results<Recipe>(params, work, sums, kLog2Gain, Part(params, item, slab).scales(),
                           statistics_of<kDim>(params, work.kv_head).values, out);
    }
    store_results<kDim>(params, work, out);
  }
};

}  // namespace sageattn
