// Making a warp's 16 queries into an operand: in a mainloop's prologue, or in a kernel of its own
// for a caller who wants to free Q first.
#pragma once
#include "common/quantize/guard.h"

namespace sageattn {

// The bits to flip in 16-bit queries, so that their products with K are negated scores.
DEVICE uint32_t negation_of(const Params& params) { return params.scale < 0 ? 0 : kPairSignBits; }

template <int kDim, class Recipe>
class Queries {
 public:
  // Starts the loads, which whatever comes before store() hides. `work.first_query` is the warp's.
  DEVICE Queries(const Params& params, const Work& work) : Queries(params, work, !params.slabs) {}

  DEVICE void store_exact(const Params& params, uint8_t* operand) const {
    Slices::store_raw(raw_, negation_of(params), operand);
  }

  // Returns their excess noise, or 0 if they were quantized and tested ahead.
  DEVICE float store(const Params& params, const Work& work, uint8_t* operand,
                     QueryScales& scales) const {
    return store(params, work, raw_, gains_of(params, work), operand, scales);
  }

  // The same for rows and gains that the caller has loaded.
  static DEVICE float store(const Params& params, const Work& work,
                            const typename RowSlices<kDim>::Raw& raw,
                            const LaneConstants<kDim>& gains, uint8_t* operand,
                            QueryScales& scales) {
    if (!params.slabs)
      return quantize(params, work, raw, gains, true, operand, &scales, params.lse);
    const Slab& slab = slab_of(params, work);
    copy<sizeof(slab.operand)>(operand, slab.operand);
    copy<sizeof(slab.scales)>(&scales, &slab.scales);
    return 0;
  }
  static DEVICE LaneConstants<kDim> gains_of(const Params& params, const Work& work) {
    return LaneConstants<kDim>(statistics_of<kDim>(params, work.kv_head).query_gain);
  }

  // The kernel. With no slabs to write, as for a sample of queries, it only tests them. Nothing can
  // be redone once the inputs are gone, so a head also trips if an output may fail for V's range.
  static DEVICE void run(const Params& params) {
    Work work = work_at<kQuantizerWarps * kWarpRows>(params, block_index());
    const int warp = thread_index() / kWarpLanes;
    work.first_query += warp * kWarpRows;
    const Queries queries(params, work, true);
    const bool stores = params.slabs && !is_idle(params, work);
    Slab* slab = stores ? &slab_of(params, work) : nullptr;
    const float own =
        quantize(params, work, queries.raw_, gains_of(params, work), stores,
                 stores ? slab->operand : nullptr, stores ? &slab->scales : nullptr, stores);
    SHARED float excess[kQuantizerWarps];
    if (lane_index() == 0) excess[warp] = own;
    sync_block();
    test_noise(params, work, excess);
    if (statistics_of<kDim>(params, work.kv_head).values.least.of_range > 0) {
      trip_guard(params, work);
    }
  }

 private:
  using Slab = QuerySlab<kDim, Recipe>;
  using Slices = RowSlices<kDim>;

  // Warps past the last query take its slab.
  static DEVICE Slab& slab_of(const Params& params, const Work& work) {
    const int64_t head = work.batch * params.query_heads + work.head;
    const int in_head = minimum(work.first_query, params.q.rows - 1) / kWarpRows;
    return static_cast<Slab*>(params.slabs)[head * ceil_div(params.q.rows, kWarpRows) + in_head];
  }

  template <int kBytes>
  static DEVICE void copy(void* to, const void* from) {
    UNROLL for (int first = 0; first < kBytes / 16; first += kWarpLanes) {
      const int i = first + lane_index();
      if (i < kBytes / 16) static_cast<Chunk*>(to)[i] = static_cast<const Chunk*>(from)[i];
    }
  }

  DEVICE Queries(const Params& params, const Work& work, bool loads) {
    if (!loads) {
      fill(raw_, Chunk{});
      return;
    }
    Slices::load(raw_, query_rows(params, params.q, work.batch, work.head), [&](int row) {
      return query_row(params, work.batch, work.head, work.first_query + row);
    });
  }

  static DEVICE float quantize(const Params& params, const Work& work,
                               const typename Slices::Raw& raw, const LaneConstants<kDim>& gains,
                               bool stores, uint8_t* operand, QueryScales* scales, bool with_lse) {
    Slices slices(raw, params.q);
    slices.multiply(gains);
    const auto& statistics = statistics_of<kDim>(params, work.kv_head);
    if (with_lse) find_shifts(slices, statistics.gained_centre, params.scale, *scales);
    slices.rotate();
    if (kDim > 128) end_scheduling_window();  // the rotation needs every register
    NoiseMeter<kDim, Recipe> noise(statistics.key_limits);
    round(slices, params, stores, operand, scales, noise);
    return noise.excess();
  }

  static DEVICE void find_shifts(Slices& slices, const float* centre, float scale,
                                 QueryScales& scales) {
    end_scheduling_window();  // the centre needs the registers of the gains
    float dot[kLaneRows] = {};
    slices.for_each(LaneConstants<kDim>(centre),
                    [&](int row, float x, float c) { dot[row] = multiply_add(x, c, dot[row]); });
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float shift = row_sum(dot[row]) * scale;
      if (lane_in_row() == 0) scales.lse_shift[lane_row(row)] = shift;
    }
  }

  static DEVICE void round(const Slices& slices, const Params& params, bool stores,
                           uint8_t* operand, QueryScales* scales, NoiseMeter<kDim, Recipe>& noise) {
    Extent extents[kLaneRows];
    slices.measure(extents);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const Extent extent = extents[row];
      const float rounded_peak = extent.rounded_peak<Recipe>();
      const float multiplier =
          (params.scale < 0 ? rounded_peak : -rounded_peak) * reciprocal(extent.peak);
      if (stores) slices.template store<Recipe::kKeyType>(row, multiplier, operand);
      const float q_scale = extent.peak * reciprocal(rounded_peak) * params.score_scale;
      if (stores && lane_in_row() == 0)
        scales->q_scale[lane_row(row)] = q_scale > kHuge ? kHuge : q_scale;
      noise.add(extent.norm * absolute(multiplier), q_scale);
    }
  }

  typename Slices::Raw raw_;
};

}  // namespace sageattn
