// The feeds of the warp-level loop, which bring each step's K and V to where its warps read them.
//
// The loop calls start_keys(), await_keys(), start_values() and await_values() in turn. After a
// wait that operand is whole, and no warp reads the other.
#pragma once
#include <cstddef>

#include "common/schedule/callers_keys.h"

namespace sageattn {

// kKeys of a key block.
template <int kKeys>
struct Step {
  KeyBlock block;
  uint32_t part;

  DEVICE int first_key() const { return block.tile() * kTileKeys + part * kKeys; }
};

// Of a quantized recipe. A step's operands are runs of bytes in a packed tile.
template <int kDim, class Recipe, class Mma, int kWarps>
class TileFeed {
  using Layout = Tile<kDim, Recipe>;
  using KeyReader = typename Mma::template Reader<Layout::kKeyRowBytes, false>;
  using ValueReader = typename Mma::template Reader<Layout::kValueRowBytes, false>;
  using Step = sageattn::Step<kStepKeys>;
  static constexpr int kKeyBytes = kStepKeys * Layout::kKeyRowBytes;
  static constexpr int kValueBytes = kDim * Layout::kValueRowBytes;
  static constexpr bool kCopies = Mma::template Tiling<kDim, Recipe>::kHoldsKeysAndValues;

 public:
  struct alignas(128) Shared {
    uint8_t keys[kCopies ? kKeyBytes : 1], values[kCopies ? kValueBytes : 1];
    ValueRowScales v_scales;  // of int8 V
    int first_tile;           // in a register, it makes fast spill at head dim 128
  };

  DEVICE TileFeed(const Params& params, const Work& work, Shared& shared)
      : TileFeed(params, from_first_lane(first_tile_of(params, work.batch, work.kv_head)), shared) {
  }

  DEVICE void start_keys(Step step) {
    if constexpr (kCopies) {
      copier_.template start<kKeyBytes>(offsetof(Shared, keys), keys_at(step));
      copier_.template start<Layout::kScaleBytes>(offsetof(Shared, v_scales), scales_at(step));
    }
  }
  DEVICE void start_values(Step step) {
    if constexpr (kCopies) {
      copier_.template start<kValueBytes>(offsetof(Shared, values), values_at(step));
    }
  }
  DEVICE void await_keys() {
    if constexpr (kCopies) copier_.finish(), sync_block();
  }
  DEVICE void await_values() { await_keys(); }
  DEVICE void abandon() { copier_.abandon(); }

  DEVICE float k_scale(Step step) const {
    return params_.k_scales[shared_.first_tile + step.block.tile()];
  }
  DEVICE KeyReader keys(Step step) const {
    if constexpr (kCopies) return keys_;
    return KeyReader(tiles_ + keys_at(step));
  }
  DEVICE ValueReader values(Step step) const {
    if constexpr (kCopies) return values_;
    return ValueReader(tiles_ + values_at(step));
  }
  DEVICE const ValueRowScales* v_row_scales(Step step) const {
    if constexpr (kCopies) return &shared_.v_scales;
    return reinterpret_cast<const ValueRowScales*>(tiles_ + scales_at(step));
  }

 private:
  DEVICE TileFeed(const Params& params, int first_tile, Shared& shared)
      : params_(params),
        shared_(shared),
        tiles_(params.tiles + int64_t(first_tile) * Layout::kBytes),
        copier_(&shared, tiles_),
        keys_(shared.keys),
        values_(shared.values) {
    if (thread_index() == 0) shared.first_tile = first_tile;
  }

  // Offsets from the head's first tile.
  static DEVICE int64_t at(Step step, int first_byte, int part_bytes) {
    return int64_t(step.block.tile()) * Layout::kBytes + (first_byte + step.part * part_bytes);
  }
  static DEVICE int64_t keys_at(Step step) { return at(step, 0, kKeyBytes); }
  static DEVICE int64_t values_at(Step step) {
    return at(step, Layout::kKeyBytes, Layout::kValuePartBytes);
  }
  static DEVICE int64_t scales_at(Step step) {
    return at(step, Layout::kKeyBytes + kValueBytes, Layout::kValuePartBytes);
  }

  const Params& params_;
  const Shared& shared_;
  const uint8_t* tiles_;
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
  struct alignas(128) Shared {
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
  DEVICE const ValueRowScales* v_row_scales(Step) const { return nullptr; }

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
