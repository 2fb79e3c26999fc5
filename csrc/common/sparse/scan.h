// Scores without attention: what the kernels that weigh tiles share. A thread block runs 64 queries
// against a run of packed tiles.
#pragma once
#include "common/quantize/queries.h"
#include "common/softmax/scores.h"

namespace sageattn {

constexpr int kScanWarps = kScannedQueries / kWarpRows, kScanThreads = kScanWarps * kWarpLanes;
constexpr int kTileColumns = kTileKeys / kRowLanes;  // of a lane's row
using TileScores = float[kLaneRows * kTileColumns];  // in log2 units

// Query `first_query` of one of the heads whose selection is under way.
DEVICE Work work_in_round(const Params& params, int in_round, int first_query) {
  const int index = params.selection.first_head + in_round;
  return {index / params.query_heads, index % params.query_heads,
          index / (params.query_heads / params.kv_heads), first_query};
}

DEVICE uint32_t* suspects_of(const Params& params, int in_round) {
  return params.selection.suspects + int64_t(params.selection.first_head + in_round) * kSuspects;
}
// Suspects and evenly sampled probes alternate like the squares of a chessboard.
DEVICE bool is_suspect(const Selection& selection, int probe) {
  return selection.probes == kProbes && (probe + probe / 16) % 2;
}

// A thread block's share of a launch over heads, runs of kScannedTiles tiles, and `queries` rows.
struct ScanPart {
  int in_round, first_tile, end_tile;
  Work work;  // the warp's

  DEVICE ScanPart(const Params& params, int queries) {
    const int groups = ceil_div(queries, kScannedQueries);
    const int runs = ceil_div(params.key_tiles, kScannedTiles);
    in_round = block_index() / groups / runs;
    first_tile = block_index() / groups % runs * kScannedTiles;
    end_tile = minimum(first_tile + kScannedTiles, params.key_tiles);
    const int warp = block_index() % groups * kScanWarps + thread_index() / kWarpLanes;
    work = work_in_round(params, in_round, warp * kWarpRows);
  }
};

// A lane's running sum of 2^score.
struct Mass {
  float top = kLowestFloat, sum = 0;

  DEVICE void raise(float to) {
    to = maximum(to, top);
    sum *= power_of_two(top - to), top = to;
  }
  // Of scores that are at most `top`.
  DEVICE void add_lower(const TileScores& scores, int row) {
    UNROLL for (int n = 0; n < kTileColumns; ++n) {
      sum += power_of_two(scores[element(row, n)] - top);
    }
  }
  DEVICE void add(float score) { raise(score), sum += power_of_two(score - top); }
  DEVICE float log2_of_warp() {
    raise(across_warp(top, Maximum()));
    return top + binary_logarithm(across_warp(sum, Add()));
  }
  DEVICE float log2_of_row() {
    raise(row_maximum(top));
    return top + binary_logarithm(row_sum(sum));
  }

  static DEVICE float highest(const TileScores& scores, int row) {
    float top = kLowestFloat;
    UNROLL for (int n = 0; n < kTileColumns; ++n) top = maximum(top, scores[element(row, n)]);
    return top;
  }
};

template <int kDim, class Recipe, class Mma>
class Scanner {
 public:
  // row_of() maps 0 to 15 to the warp's rows of `queries`.
  template <class RowOf>
  DEVICE Scanner(const Params& params, const Work& work, const Rows& queries, RowOf row_of)
      : params_(params), first_tile_(work.kv_head * params.key_tiles) {
    using Quantizer = Queries<kDim, Recipe>;
    typename RowSlices<kDim>::Raw raw;
    RowSlices<kDim>::load(raw, queries, row_of);
    Quantizer::store(params, work, raw, Quantizer::gains_of(params, work), slab().operand,
                     slab().scales);
  }

  // Calls visit(tile, scores) for tiles that are counted from the head's first.
  template <class Visit>
  DEVICE void for_each_tile(int first, int end, Visit visit) const {
    Part next;
    next.load(keys_of(first));
    NO_UNROLL for (int tile = first; tile < end; ++tile) {
      const float k_scale = params_.k_scales[first_tile_ + tile];
      TileScores scores;
      UNROLL for (int part = 0; part < kParts; ++part) {
        const uint8_t* keys = next.share();
        next.load(part + 1 < kParts ? keys_of(tile) + (part + 1) * kPartBytes
                                    : keys_of(minimum(tile + 1, end - 1)));
        multiply(scores + part * kPartScores, keys, k_scale);
      }
      visit(tile, scores);
    }
  }

 private:
  using Layout = Tile<kDim, Recipe>;
  using NegScore = typename EncodingOf<Recipe, IntegerEncoding<0, 0>>::Type;
  static constexpr int kRowBytes = Layout::kKeyRowBytes;
  static constexpr int kPartBytes = 8192, kParts = Layout::kKeyBytes / kPartBytes;
  static constexpr int kPartKeys = kTileKeys / kParts;
  static constexpr int kPartScores = kLaneRows * kPartKeys / kRowLanes;

  // A thread's share of some keys, on their way to shared memory.
  struct Part {
    static constexpr int kChunks = kPartBytes / 16 / kScanThreads;

    DEVICE void load(const uint8_t* keys) {
      UNROLL for (int i = 0; i < kChunks; ++i) {
        const Chunk chunk = reinterpret_cast<const Chunk*>(keys)[own(i)];
        UNROLL for (int j = 0; j < 4; ++j) held[i][j] = chunk.pair[j];
      }
    }
    DEVICE const uint8_t* share() const {
      SHARED alignas(128) Chunk keys[kPartBytes / 16];
      sync_block();
      UNROLL for (int i = 0; i < kChunks; ++i) {
        keys[own(i)] = {{held[i][0], held[i][1], held[i][2], held[i][3]}};
      }
      sync_block();
      return reinterpret_cast<const uint8_t*>(keys);
    }

    static DEVICE int own(int i) { return i * kScanThreads + thread_index(); }

    uint32_t held[kChunks][4];
  };

  static DEVICE QuerySlab<kDim, Recipe>& slab() {
    SHARED QuerySlab<kDim, Recipe> slabs[kScanWarps];
    return slabs[thread_index() / kWarpLanes];
  }
  DEVICE const uint8_t* keys_of(int tile) const {
    return params_.tiles + int64_t(first_tile_ + tile) * params_.selection.tile_bytes;
  }

  static DEVICE void multiply(float* scores, const uint8_t* keys, float k_scale) {
    const typename Mma::template Reader<kRowBytes, true> query_reader(slab().operand);
    const typename Mma::template Reader<kRowBytes, false> key_reader(keys);
    NegScore neg_scores[kPartScores];
    fill(neg_scores, 0);
    UNROLL for (int byte = 0; byte < kRowBytes; byte += 32) {
      end_scheduling_window();  // or ptxas loads all keys first, and spills
      uint32_t a[Mma::kARegisters], b[2 * Mma::kBRegisters];
      query_reader.load(a, 0, byte);
      UNROLL for (int key = 0; key < kPartKeys; key += kProductColumns) {
        const int second = key / kProductColumns % 2;
        if (!second) key_reader.load(b, key * kRowBytes, byte);
        NegScore* d = neg_scores + key / 2;
        Mma::template multiply<Recipe::kKeyType>(d, a, b + second * Mma::kBRegisters, d);
      }
    }
    float scale[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      scale[row] = slab().scales.q_scale[lane_row(row)] * -k_scale;
    }
    UNROLL for (int i = 0; i < kPartScores; ++i) scores[i] =
        neg_scores[i] * scale[row_of_element(i)];
  }

  const Params& params_;
  int first_tile_;
};

}  // namespace sageattn
