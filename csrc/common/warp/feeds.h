// The feeds of the warp-level loop, which bring each step's K and V to where its warps read them.
//
// The loop calls start_keys(), await_keys(), start_values() and await_values() in turn. After a
// wait that operand is whole, and no warp reads the other.
#pragma once
#include "common/schedule/callers_keys.h"

namespace sageattn {

// kKeys of a key block. Where a block has several steps, they leave out a half that no query sees.
template <int kKeys>
struct Step {
  static constexpr uint32_t kParts = kTileKeys / kKeys;

  DEVICE explicit Step(KeyBlock block)
      : block(block), part(block.has(kFirstHalfSeen) ? 0 : kParts / 2) {}

  DEVICE int first_key() const { return block.tile() * kTileKeys + part * kKeys; }
  DEVICE bool is_last() const {
    return kParts == 1 || part + 1 >= (block.has(kSecondHalfSeen) ? kParts : kParts / 2);
  }

  KeyBlock block;
  uint32_t part;
};

// Of a quantized recipe. A step's operands are runs of bytes in a packed tile.
template <int kDim, class Recipe, class Mma, int kWarps>
class TileFeed {
  using Layout = Tile<kDim, Recipe>;
  using KeyReader = typename Mma::template Reader<Layout::kKeyRowBytes, false>;
  using ValueReader = typename Mma::template Reader<Layout::kValueRowBytes, false>;
  using Step = sageattn::Step<Layout::kValueKeys>;
  static constexpr int kKeyBytes = Layout::kValueKeys * Layout::kKeyRowBytes;
  static constexpr int kValueBytes = kDim * Layout::kValueRowBytes;
  static constexpr bool kCopies = Mma::template Tiling<kDim, Recipe>::kHoldsKeysAndValues;

 public:
  struct alignas(16) Shared {
    // V's buffer is free until the first await_keys() ends, and has room for each slab's scales.
    uint8_t keys[kCopies ? kKeyBytes : 16], values[kCopies ? kValueBytes : 1024];
    uint8_t v_scales[Layout::kScaleBytes + 12];
    int first_tile;  // in a vector register, it makes fast spill at head dim 128
  };

  DEVICE TileFeed(const Params& params, const Work& work, Shared& shared)
      : params_(params),
        shared_(shared),
        first_tile_(from_first_lane(first_tile_of(params, work.batch, work.kv_head))),
        keys_(shared.keys),
        values_(shared.values) {
    if (Mma::kHasScalarRegisters) return;
    if (thread_index() == 0) shared.first_tile = first_tile_;
    sync_block();
  }

  DEVICE void start_keys(Step step) {
    if constexpr (kCopies) {
      const uint8_t* tile = tile_of(step);
      copier_.template start<kKeyBytes>(shared_.keys, keys_in(tile, step));
      copier_.template start<Layout::kScaleBytes>(shared_.v_scales,
                                                  values_in(tile, step) + kValueBytes);
    }
  }
  DEVICE void start_values(Step step) {
    if constexpr (kCopies) {
      copier_.template start<kValueBytes>(shared_.values, values_in(tile_of(step), step));
    }
  }
  DEVICE void await_keys() {
    if constexpr (kCopies) copier_.finish(), sync_block();
  }
  DEVICE void await_values() { await_keys(); }
  DEVICE void abandon() { copier_.abandon(); }

  DEVICE float k_scale(Step step) const { return params_.k_scales[index_of(step)]; }
  DEVICE KeyReader keys(Step step) const {
    return kCopies ? keys_ : KeyReader(keys_in(tile_of(step), step));
  }
  DEVICE ValueReader values(Step step) const {
    if constexpr (!kCopies) return ValueReader(values_in(tile_of(step), step));
    if constexpr (std::is_same_v<KeyReader, ValueReader>) return keys_.after(kKeyBytes);
    return values_;
  }
  DEVICE const RowScaleRun* v_row_scales(Step step) const {
    const uint8_t* scales =
        kCopies ? shared_.v_scales : values_in(tile_of(step), step) + kValueBytes;
    return reinterpret_cast<const RowScaleRun*>(scales);
  }

 private:
  DEVICE uint32_t index_of(Step step) const {
    return (Mma::kHasScalarRegisters ? first_tile_ : shared_.first_tile) + step.block.tile();
  }
  DEVICE const uint8_t* tile_of(Step step) const {
    return params_.tiles + uint64_t(index_of(step)) * Layout::kBytes;
  }
  static DEVICE const uint8_t* keys_in(const uint8_t* tile, Step step) {
    return tile + step.part * kKeyBytes;
  }
  static DEVICE const uint8_t* values_in(const uint8_t* tile, Step step) {
    return tile + (Layout::kKeyBytes + step.part * Layout::kValuePartBytes);
  }

  const Params& params_;
  Shared& shared_;
  int first_tile_;
  typename Mma::template Copier<kWarps, kKeyBytes> copier_;
  KeyReader keys_;
  ValueReader values_;
};

// Of an exact recipe. It reads the caller's rows: a thread takes one chunk of a few adjacent keys.
template <int kDim, class Recipe, class Mma, int kWarps>
class RowFeed {
  static constexpr int kKeys = kStepKeysOf<kDim, Recipe>, kRowChunks = kDim / kChunkChannels;
  static constexpr int kOwnKeys = kKeys * kRowChunks / (kWarps * kWarpLanes);
  static constexpr bool kHoldsBoth = Mma::template Tiling<kDim, Recipe>::kHoldsKeysAndValues;
  using Copier = typename Mma::template RowCopier<kDim, kKeys, kOwnKeys>;
  using KeyReader = typename Mma::template Reader<2 * kDim, false>;
  using Step = sageattn::Step<kKeys>;

 public:
  struct alignas(16) Shared {
    uint8_t operands[1 + kHoldsBoth][kKeys * 2 * kDim];
    CallersKeys source;
  };

  DEVICE RowFeed(const Params& params, const Work& work, Shared& shared)
      : params_(params), shared_(shared), keys_(key_buffer()), values_(value_buffer()) {
    if (thread_index() == 0) shared.source = {params, work};
    sync_block();
  }

  // With a single buffer, a copy starts only once every warp has read the other operand.
  DEVICE void start_keys(Step step) {
    first_key_ = step.first_key();
    if (kHoldsBoth) start(params_.k, key_buffer());
  }
  DEVICE void start_values(Step) {
    if (kHoldsBoth) start(params_.v, value_buffer());
  }
  DEVICE void await_keys() {
    if (!kHoldsBoth) sync_block(), start(params_.k, key_buffer());
    copier_.finish_keys(key_buffer(), own()), sync_block();
  }
  DEVICE void await_values() {
    if (!kHoldsBoth) sync_block(), start(params_.v, value_buffer());
    copier_.finish_values(value_buffer(), own()), sync_block();
  }
  DEVICE void abandon() { copier_.abandon(); }

  DEVICE KeyReader keys(Step) const { return keys_; }
  DEVICE typename Copier::ValueReader values(Step) const { return values_; }
  DEVICE const RowScaleRun* v_row_scales(Step) const { return nullptr; }

 private:
  static DEVICE Position own() {
    return {int(thread_index() / kRowChunks * kOwnKeys),
            int(thread_index() % kRowChunks * kChunkChannels)};
  }
  DEVICE uint8_t* key_buffer() const { return shared_.operands[0]; }
  DEVICE uint8_t* value_buffer() const { return shared_.operands[kHoldsBoth]; }

  DEVICE void start(const Tensor& tensor, uint8_t* buffer) {
    const int key = first_key_ + own().row;
    const LiveKeys::Run run = shared_.source.live.run_from(key);
    copier_.start(shared_.source.rows_around(params_, tensor, key), buffer, own(),
                  [&](int i) { return Position{run.row(i), own().channel}; });
  }

  const Params& params_;
  Shared& shared_;
  int first_key_;
  Copier copier_;
  KeyReader keys_;
  typename Copier::ValueReader values_;
};

}  // namespace sageattn
