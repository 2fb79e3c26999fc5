// The kernel that runs each block's mean query against every key, for the weight of each tile: the
// log2 of its sum of exponentials. That sees one strong key in a dull tile, as a mean key cannot.
//
// Here the queries are the mean ones, in slabs. A thread block takes some of them by a run of
// tiles.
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
      const float key_step = params.key_steps[work.kv_head * params.key_tiles + tile];
      Weight weights[kLaneRows];
      NO_UNROLL for (int byte = kPartBytes; byte <= Layout::kKeyBytes; byte += kPartBytes) {
        const uint8_t* keys = next.share();
        next.load(byte < Layout::kKeyBytes ? keys_of(tile) + byte
                                           : keys_of(minimum(tile + 1, end - 1)));
        weigh(weights, slabs[warp], keys, key_step);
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
  using Cost = typename CostsOf<Recipe, IntegerCosts<0, 0>>::Type;
  static constexpr int kPartBytes = 8192, kPartKeys = kPartBytes / kRowBytes;
  static constexpr int kColumns = kPartKeys / kRowLanes;

  // A lane's running sum of 2^(score - top).
  struct Weight {
    float top = kLowestFloat, sum = 0;

    DEVICE void raise(float to) { sum *= power_of_two(top - to), top = to; }
    DEVICE float of_row() {
      raise(row_maximum(top));
      return top + binary_logarithm(row_sum(sum));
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
                           const uint8_t* keys, float key_step) {
    Cost costs[kLaneRows * kColumns];
    multiply(costs, slab.operand, keys);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const float step = slab.scales.step[lane_row(row)] * -key_step;
      Cost lowest = costs[element(row, 0)];
      UNROLL for (int n = 1; n < kColumns; ++n) lowest = minimum(lowest, costs[element(row, n)]);
      // Where scores are so large that rounding takes the sum out of range, the tile is computed.
      Weight& weight = weights[row];
      weight.raise(maximum(weight.top, lowest * step));
      UNROLL for (int n = 0; n < kColumns; ++n) {
        weight.sum += power_of_two(multiply_add(costs[element(row, n)], step, -weight.top));
      }
    }
  }

  static DEVICE void multiply(Cost (&costs)[kLaneRows * kColumns], const uint8_t* queries,
                              const uint8_t* keys) {
    const typename Mma::template Reader<kRowBytes, true> query_reader(queries);
    const typename Mma::template Reader<kRowBytes, false> key_reader(keys);
    fill(costs, 0);
    UNROLL for (int byte = 0; byte < kRowBytes; byte += 64) {
      uint32_t a[2][Mma::kARegisters], b[2 * Mma::kBRegisters];
      UNROLL for (int step = 0; step < 2; ++step) query_reader.load(a[step], 0, byte + 32 * step);
      UNROLL for (int key = 0; key < kPartKeys; key += kProductColumns) {
        key_reader.load(b, key * kRowBytes, byte);
        Cost* d = costs + key / 2;
        UNROLL for (int step = 0; step < 2; ++step) {
          Mma::template multiply<Recipe::kKeyType>(d, a[step], b + step * Mma::kBRegisters, d);
        }
      }
    }
  }
};

}  // namespace sageattn
