// The shared memory of the Hopper mainloop, and the barriers between its three kinds of warps.
//
// A work item of n key blocks takes n + 2 stages of the ring. The first is an exchange, where
// consumers find their queries and leave the last item's results. Then stage i holds K of block i
// and V of block i - 1, the operands of two products that start together. In place of K, the last
// has a packed V's ValueScales. A block's biases may take one more stage, after that of its K.
//
// 16-bit queries stay in registers, so their exchange takes the room that quantized ones would. Its
// stage then holds nothing, and is free again without waiting for the porters.
#pragma once
#include <algorithm>

#include "abi/tiling.h"
#include "common/schedule/callers_keys.h"
#include "common/softmax/mask.h"
#include "cuda/sm90/pv_e4m3.cuh"
#include "cuda/sm90/pv_float16.cuh"

namespace sageattn {

template <int kDim, class Recipe, int kConsumers>
struct Ring {
  using Sums = HopperPv<kDim, Recipe, kConsumers>;
  using Layout = Tile<kDim, Recipe>;
  using Masking = Masker<typename Sums::Encoding, kTileKeys, Sums::kIsPipelined ? 32 : 8>;

  static constexpr int kQueries = kConsumers * kGroupRows;
  static constexpr int kThreads = (kConsumers + 1) * kGroupThreads;
  static constexpr bool kHasOwnOnes = !Values<kDim, Recipe>::kEndInOnes;
  // A pipelined consumer holds two stages. Large ones take all the room there is.
  static constexpr int kStages = kHasOwnOnes          ? 192 * 1024 / Layout::kBytes
                                 : Sums::kIsPipelined ? 6
                                                      : 4;
  static constexpr int kOnesBytes = kHasOwnOnes ? 0 : 8 * Layout::kValueRowBytes;  // after each V
  static constexpr bool kExchangesInStage = !kIsExact<Recipe>;
  // The kernel for few keys has no registers for a biased step, and is never given one.
  static constexpr bool kStagesBiases =
      Recipe::kValueType == Number::kE4m3 && kQueries == HopperTiling<kDim, Recipe>::kQueries;
  static constexpr uint32_t kIsLast = 128;  // beside a block's own flags
  static constexpr int kNoWork = -1;        // in place of a batch

  struct Stage {
    // An exchange ends before the ones.
    uint8_t keys[std::max(Layout::kKeyBytes, kQueries * 2 * kDim - Layout::kValueBytes)];
    uint8_t values[Layout::kValueBytes + kOnesBytes];
  };
  struct alignas(8) StageInfo {
    float k_scale;
    KeyBlock block;
  };
  struct Item {
    Work work;
    Masking masker;
    int16_t partial;   // its index in Split::partials, or -1 if its keys are not split
    int16_t exchange;  // its stage
    bool sees_no_key;
    // A consumer sets this if its queries fail the guard. The producer then cuts the item short.
    volatile bool has_tripped;

    DEVICE Work work_of(int warp) const {
      return {work.batch, work.head, work.kv_head, work.first_query + warp * kWarpRows};
    }
  };

  struct Cursor {
    uint32_t stage = 0, parity = 0;
    DEVICE Cursor next() const {
      return stage + 1 < kStages ? Cursor{stage + 1, parity} : Cursor{0, parity ^ 1};
    }
  };

  Stage stages[kStages];
  uint8_t queries[kQueries * Layout::kKeyRowBytes];
  uint8_t ones[kHasOwnOnes ? 1024 : 16];
  // A consumer has no registers for these.
  QueryScales query_scales[kIsExact<Recipe> ? 1 : kConsumers * kGroupWarps];
  float excess_noise[kConsumers][kGroupWarps];
  Barrier filled[kStages], emptied[kStages];
  StageInfo infos[kStages];
  uint32_t runs[2][kStages][kConsumers * kGroupWarps];
  Item items[4];     // the last, this one and the next are in use
  KeyBlocks blocks;  // these two are the producer's, which has few registers
  CallersKeys source;

  DEVICE Item& item(uint32_t turn) { return items[turn % 4]; }
  // What each consumer warp sees of the block whose V this stage holds. The producer writes them
  // along with its K, a stage earlier, so they have two laps of room.
  DEVICE uint32_t* visible_runs(Cursor cursor) { return runs[cursor.parity][cursor.stage]; }
  // A consumer warp's 16 rows of an exchange.
  DEVICE Chunk* rows_at(int stage, int warp) {
    void* exchange = kExchangesInStage ? static_cast<void*>(&stages[stage]) : queries;
    return static_cast<Chunk*>(exchange) + warp * kWarpRows * kDim / kChunkChannels;
  }

  // The producer tells the porters.
  static DEVICE NamedBarrier<1 + kConsumers> item_posted() { return {1}; }
  // A porter tells its consumer, and the consumer answers.
  static DEVICE NamedBarrier<kGroupWarps + 1> queries_fetched(int group) { return {2 + 3 * group}; }
  static DEVICE NamedBarrier<kGroupWarps + 1> results_left(int group) { return {3 + 3 * group}; }

  static DEVICE NamedBarrier<kGroupWarps> within(int group) { return {4 + 3 * group}; }
  static DEVICE NamedBarrier<2 * kGroupWarps> first_has_multiplied() { return {15}; }
  static DEVICE NamedBarrier<kThreads / kWarpLanes> all_done() { return {0}; }

  DEVICE void await_filled(const Cursor& cursor) { filled[cursor.stage].wait(cursor.parity); }
  DEVICE void await_emptied(const Cursor& cursor) { emptied[cursor.stage].wait(cursor.parity ^ 1); }
  // Each consumer thread has two shares in a stage. In an exchange, one of them is its porter's.
  DEVICE void release(Cursor& cursor, int shares = 2) {
    emptied[cursor.stage].arrive(shares);
    cursor = cursor.next();
  }

  DEVICE void initialize() {
    static_assert(sizeof(Stage) % 1024 == 0 && sizeof(Ring) <= 227 * 1024);
    const auto fill_with_ones = [](uint8_t* first, int bytes) {
      NO_UNROLL for (int i = thread_index(); i < bytes / 4; i += kThreads) {
        reinterpret_cast<uint32_t*>(first)[i] = ones_of(Recipe::kValueType);
      }
    };
    if (kHasOwnOnes) fill_with_ones(ones, sizeof(ones));
    UNROLL for (Stage& stage : stages) {
      fill_with_ones(stage.values + Layout::kValueBytes,
                     sizeof(stage.values) - Layout::kValueBytes);
    }
    if (thread_index() < kStages) {
      filled[thread_index()].initialize(1);
      emptied[thread_index()].initialize(2 * kConsumers * kGroupThreads);
    }
    publish_to_async_units();
    sync_block();
  }
};

}  // namespace sageattn
