// The kernel that runs each block's mean query against every key, for the weight of each tile: the
// log2 of its sum of exponentials. Unlike a mean key, that finds one high score among low ones.
//
// Here the queries are the mean ones, in slabs. A thread block takes some, and a run of tiles.
#pragma once
#include "common/quantize/queries.h"
#include "common/softmax/scores.h"

namespace sageattn {

constexpr int kScorerThreads = kScoredQueries / kWarpRows * kWarpLanes;

template <int kDim, class Recipe, class Mma>
class Scorer {
  using Layout = Tile<kDim, Recipe>;
  static constexpr int kRowBytes = Layout::kKeyRowBytes;
  static constexpr int kWarps = kScoredQueries / kWarpRows;

 public:
  static DEVICE void run(const Params& params) {
    const int runs = ceil_div(params.key_tiles, kScoredTiles);
    const int groups = ceil_div(params.q.rows, kScoredQueries);
    const int in_round = block_index() / runs / groups,
              index = params.selection.first_head + in_round;
    const int warp = thread_index() / kWarpLanes, group = params.query_heads / params.kv_heads;
    const Work work = {index / params.query_heads, index % params.query_heads, index / group,
                       int(block_index() % groups) * kScoredQueries + warp * kWarpRows};

    SHARED QuerySlab<kDim, Recipe> slabs[kWarps];
    Queries<kDim, Recipe>::copy_slab(params, work, slabs[warp].operand, slabs[warp].scales);
    const int first = block_index() / groups % runs * kScoredTiles;
    const int end = minimum(first + kScoredTiles, params.key_tiles);
    const auto keys_of = [&](int tile) {
      return params.tiles + int64_t(work.kv_head * params.key_tiles + tile) * Layout::kBytes;
    };
    Part next;
    next.load(keys_of(first));
    NO_UNROLL for (int tile = first; tile < end; ++tile) {
      const float k_scale = params.k_scales[work.kv_head * params.key_tiles + tile];
      Weight weights[kLaneRows];
      NO_UNROLL for (int byte = kPartBytes; byte <= Layout::kKeyBytes; byte += kPartBytes) {
        const uint8_t* keys = next.share();
        next.load(byte < Layout::kKeyBytes ? keys_of(tile) + byte
                                           : keys_of(minimum(tile + 1, end - 1)));
        weigh(weights, slabs[warp], keys, k_scale);
      }
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        const float weight = weights[row].of_row();
        const int block = work.first_query + lane_row(row);
        if (lane_in_row() != 0 || block >= params.q.rows) continue;
        params.selection
            .weights[(int64_t(in_round) * params.q.rows + block) * params.key_tiles + tile] =
            weight;
      }
    }
  }

 private:
  using NegScore = typename EncodingOf<Recipe, IntegerEncoding<0, 0>>::Type;
  static constexpr int kPartBytes = 8192, kPartKeys = kPartBytes / kRowBytes;
  static constexpr int kColumns = kPartKeys / kRowLanes;

  // A lane's running sum of 2^(score - row_max).
  struct Weight {
    float row_max = kLowestFloat, sum = 0;

    DEVICE void raise(float to) { sum *= power_of_two(row_max - to), row_max = to; }
    DEVICE float of_row() {
      raise(row_maximum(row_max));
      return row_max + binary_logarithm(row_sum(sum));
    }
  };

  // A thread's share of some keys, on their way to shared memory.
  struct Part {
    static constexpr int kChunks = kPartBytes / 16 / kScorerThreads;

    DEVICE void load(const uint8_t* keys) {
      UNROLL for (int i = 0; i < kChunks; ++i) {
        const Chunk chunk = reinterpret_cast<const Chunk*>(keys)[own(i)];
        UNROLL for (int j = 0; j < 4; ++j) held[i][j] = chunk.pair[j];
      }
    }
    DEVICE const uint8_t* share() const {
      SHARED alignas(128) Chunk keys[kPartBytes / 16];
      sync_block();
      UNROLL for (int i = 0; i < kChunks; ++i)
          keys[own(i)] = {{held[i][0], held[i][1], held[i][2], held[i][3]}};
      sync_block();
      return reinterpret_cast<const uint8_t*>(keys);
    }

    static DEVICE int own(int i) { return i * kScorerThreads + thread_index(); }

    uint32_t held[kChunks][4];
  };

  static DEVICE void weigh(Weight (&weights)[kLaneRows], const QuerySlab<kDim, Recipe>& slab,
                           const uint8_t* keys, float k_scale) {
    NegScore neg_scores[kLaneRows * kColumns];
    multiply(neg_scores, slab.operand, keys);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float scale = slab.scales.q_scale[lane_row(row)] * -k_scale;
      const NegScore lowest = lane_minimum(neg_scores, row);
      // Where scores are so large that rounding takes the sum out of range, the tile is computed.
      Weight& weight = weights[row];
      weight.raise(maximum(weight.row_max, lowest * scale));
      UNROLL for (int n = 0; n < kColumns; ++n) {
        weight.sum +=
            power_of_two(multiply_add(neg_scores[element(row, n)], scale, -weight.row_max));
      }
    }
  }

  static DEVICE void multiply(NegScore (&neg_scores)[kLaneRows * kColumns], const uint8_t* queries,
                              const uint8_t* keys) {
    const typename Mma::template Reader<kRowBytes, true> query_reader(queries);
    const typename Mma::template Reader<kRowBytes, false> key_reader(keys);
    fill(neg_scores, 0);
    UNROLL for (int byte = 0; byte < kRowBytes; byte += 64) {
      uint32_t a[2][Mma::kARegisters], b[2 * Mma::kBRegisters];
      UNROLL for (int slice = 0; slice < 2; ++slice)
          query_reader.load(a[slice], 0, byte + 32 * slice);
      UNROLL for (int key = 0; key < kPartKeys; key += kProductColumns) {
        key_reader.load(b, key * kRowBytes, byte);
        NegScore* d = neg_scores + key / 2;
        UNROLL for (int slice = 0; slice < 2; ++slice) {
          Mma::template multiply<Recipe::kKeyType>(d, a[slice], b + slice * Mma::kBRegisters, d);
        }
      }
    }
  }
};

}  // namespace sageattn
