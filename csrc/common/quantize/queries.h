// Making a warp's 16 queries into an operand: in a mainloop's prologue, or in a kernel of its own
// for a caller who wants to free Q first.
#pragma once
#include "common/quantize/quantize.h"
#include "common/schedule/blocks.h"

namespace sageattn {

template <int kDim, class Recipe>
class Queries {
 public:
  // Starts the loads, which whatever comes before store() hides. `work.first_query` is the warp's.
  DEVICE Queries(const Params& params, const Work& work) : Queries(params, work, !params.slabs) {}

  DEVICE void store(const Params& params, const Work& work, uint8_t* operand,
                    QueryScales& scales) const {
    params.slabs ? copy_slab(params, work, operand, scales)
                 : convert(params, work, operand, scales, params.lse);
  }

  // The same for rows and gains that the caller has loaded.
  static DEVICE void store(const Params& params, const Work& work,
                           const typename RowSlices<kDim>::Raw& raw,
                           const LaneConstants<kDim>& gains, uint8_t* operand,
                           QueryScales& scales) {
    params.slabs ? copy_slab(params, work, operand, scales)
                 : quantize(params, work, raw, gains, operand, scales, params.lse);
  }
  static DEVICE LaneConstants<kDim> gains_of(const Params& params, const Work& work) {
    return LaneConstants<kDim>(statistics_of<kDim>(params, work.kv_head).query_gain);
  }

  static DEVICE void copy_slab(const Params& params, const Work& work, uint8_t* operand,
                               QueryScales& scales) {
    const Slab& slab = slab_of(params, work);
    copy<sizeof(slab.operand)>(operand, slab.operand);
    copy<sizeof(slab.scales)>(&scales, &slab.scales);
  }

  // The kernel.
  static DEVICE void run(const Params& params) {
    Work work = work_at<kQuantizerWarps * kWarpRows>(params, block_index());
    work.first_query += thread_index() / kWarpLanes * kWarpRows;
    if (is_idle(params, work)) return;
    Slab& slab = slab_of(params, work);
    Queries(params, work, true).convert(params, work, slab.operand, slab.scales, true);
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

  DEVICE void convert(const Params& params, const Work& work, uint8_t* operand, QueryScales& scales,
                      bool with_lse) const {
    if constexpr (kIsExact<Recipe>) {
      Slices::store_raw(raw_, params.scale < 0 ? 0 : kPairSignBits, operand);
      if (lane_index() < kWarpRows) {
        scales.q_scale[lane_index()] = params.score_scale, scales.lse_shift[lane_index()] = 0;
      }
    } else {
      quantize(params, work, raw_, gains_of(params, work), operand, scales, with_lse);
    }
  }

  static DEVICE void quantize(const Params& params, const Work& work,
                              const typename Slices::Raw& raw, const LaneConstants<kDim>& gains,
                              uint8_t* operand, QueryScales& scales, bool with_lse) {
    Slices slices(raw, params.q);
    slices.multiply(gains);
    const float* centre = statistics_of<kDim>(params, work.kv_head).gained_centre;
    if (with_lse) find_shifts(slices, centre, params.scale, scales);
    slices.rotate();
    round(slices, params, operand, scales);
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

  static DEVICE void round(const Slices& slices, const Params& params, uint8_t* operand,
                           QueryScales& scales) {
    Extent extents[kLaneRows];
    slices.template measure<Recipe>(extents);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const Extent extent = extents[row];
      const float rounded_peak = extent.rounded_peak<Recipe>();
      const float multiplier =
          (params.scale < 0 ? rounded_peak : -rounded_peak) * reciprocal(extent.peak);
      slices.template store<Recipe::kKeyType>(row, multiplier, operand);
      const float q_scale = extent.peak * reciprocal(rounded_peak) * params.score_scale;
      if (lane_in_row() == 0) scales.q_scale[lane_row(row)] = q_scale > kHuge ? kHuge : q_scale;
    }
  }

  typename Slices::Raw raw_;
};

}  // namespace sageattn
