// A tile's 16-bit biases, which the TMA brings in a stage of their own after the tile's K. They lie
// as two operands of 64 keys, with a row for each query of the item, or one row for all.
#pragma once
#include "common/schedule/blocks.h"
#include "common/softmax/scores.h"
#include "cuda/sm90/wgmma.cuh"
#include "mma.cuh"

namespace sageattn {

class StagedBias {
 public:
  static DEVICE bool comes_with(const MappedParams& params, KeyBlock block) {
    return any_lane(block.has(kBiased) && params.bias_rows);
  }

  // By one lane.
  static DEVICE void start_copy(const MappedParams& params, const Work& work, KeyBlock block,
                                uint8_t* to, Barrier& filled) {
    const Mask& mask = params.mask;
    filled.arrive_expecting(kStrips * kRowBytes * params.bias_rows);
    UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      filled.copy_box(to + strip * strip_size(params), &params.bias_map,
                      block.tile() * kTileKeys + strip * kStripKeys,
                      mask.row_stride ? work.first_query : 0, mask.head_stride ? work.head : 0,
                      mask.batch_stride ? work.batch : 0);
    }
  }

  // As Masker::add_bias(). Rows past the last act as the last.
  static DEVICE void add(int (&neg_scores)[kLaneRows * kTileKeys / kRowLanes], const ScoreMap& map,
                         const MappedParams& params, const Work& work, int warp,
                         const uint8_t* stage) {
    const int rows_left = maximum(params.mask.rows - work.first_query, 1);
    const int last_row = minimum(params.bias_rows, rows_left) - 1;
    const int lane = lane_index(), row = minimum(warp * kWarpRows + lane % 16, last_row);
    const uint32_t first = shared_address(stage) + operand_offset(kRowBytes, row, lane / 16 * 16);
    const auto add_as = [&](auto entry) {
      uint32_t held[2][4];
      const auto address = [&](int key) {
        return (first ^ key % kStripKeys * 2) + key / kStripKeys * strip_size(params);
      };
      UNROLL for (int i = 0; i < 2; ++i) load_matrices<false, false>(held[i], address(16 * i));
      UNROLL for (int key = 0; key < kTileKeys; key += 16) {
        uint32_t* pairs = held[key / 16 % 2];
        UNROLL for (int i = 0; i < 8; ++i) {
          int& x = neg_scores[key / 2 + i];
          entry.bits = pairs[i / 2] >> i % 2 * 16;
          x = as_bits(multiply_add(x, map.scale[row_of_element(i)] * -kLn2, entry.bias()));
          pin(x);
        }
        if (key + 32 < kTileKeys) load_matrices<true, false>(pairs, address(key + 32));
      }
    };
    params.mask.type == MaskType::kFloat16 ? add_as(Float16Entry()) : add_as(Bfloat16Entry());
  }

 private:
  static constexpr int kStripKeys = 64, kStrips = kTileKeys / kStripKeys, kRowBytes = 128;
  static DEVICE int strip_size(const MappedParams& params) {
    return maximum(params.bias_rows, 8) * kRowBytes;  // an operand starts at a multiple of 8 rows
  }
};

}  // namespace sageattn
