// The feeds of the Hopper mainloop, which its producer runs. fill() starts to copy one block's K
// and the last block's V into a stage, and arrives at the stage's barrier. Either may be none.
#pragma once
#include "cuda/copy.cuh"
#include "cuda/sm90/ring.cuh"

namespace sageattn {

// Of a quantized recipe. Each operand is a run of bytes in a packed tile.
template <int kDim, class Ring>
class HopperTileFeed {
 public:
  DEVICE HopperTileFeed(const Params& params, const Work& work, Ring&)
      : first_tile_(from_first_lane(first_tile_of(params, work.batch, work.kv_head))),
        value_scales_(&statistics_of<kDim>(params, from_first_lane(work.kv_head)).values) {}

  DEVICE float k_scale(const Params& params, KeyBlock block) const {
    return params.k_scales[first_tile_ + block.tile()];
  }

  DEVICE void fill(const Params& params, Ring& ring, int stage, KeyBlock block,
                   KeyBlock last) const {
    const auto tile_of = [&](KeyBlock block) {
      return params.tiles + int64_t(first_tile_ + block.tile()) * Layout::kBytes;
    };
    const void* keys = block.exists() ? static_cast<const void*>(tile_of(block)) : value_scales_;
    const int key_bytes = block.exists() ? Layout::kKeyBytes : sizeof(*value_scales_);
    const int value_bytes = last.exists() ? Layout::kValueBytes : 0;
    if (!is_elected()) return;
    Barrier& filled = ring.filled[stage];
    filled.arrive_expecting(key_bytes + value_bytes);
    filled.copy(ring.stages[stage].keys, keys, key_bytes);
    if (value_bytes) {
      filled.copy(ring.stages[stage].values, tile_of(last) + Layout::kKeyBytes, value_bytes);
    }
  }

 private:
  using Layout = typename Ring::Layout;

  int first_tile_;
  const ValueScales<kDim>* value_scales_;
};

// Of an exact recipe. The TMA copies the caller's rows. The warp's own lanes copy those that it has
// no map for, and any tile of V in which a row that no query sees must read as zeros. Such a row of
// K may hold anything, because masking replaces its scores.
template <int kDim, class Ring>
class HopperRowFeed {
 public:
  DEVICE HopperRowFeed(const Params& params, const Work& work, Ring& ring) {
    if (lane_index() == 0) ring.source = {params, work};
    sync_warp();
  }

  DEVICE float k_scale(const Params& params, KeyBlock) const { return params.score_scale; }

  DEVICE void fill(const MappedParams& params, Ring& ring, int stage, KeyBlock block,
                   KeyBlock last) const {
    const bool maps_keys = block.exists() && params.box_keys;
    const bool maps_values = last.exists() && params.box_keys && is_whole(params, ring, last);
    const bool gathers_keys = block.exists() && !maps_keys;
    const bool gathers_values = last.exists() && !maps_values;
    auto& to = ring.stages[stage];
    if (any_lane(gathers_keys || gathers_values)) {
      if (gathers_keys) copy_by_lanes(params, ring, params.k, block, to.keys);
      if (gathers_values) copy_by_lanes(params, ring, params.v, last, to.values);
      finish_copies(), publish_to_async_units();
    }
    sync_warp();
    Barrier& filled = ring.filled[stage];
    if (is_elected()) filled.arrive_expecting((maps_keys + maps_values) * kBytes);
    sync_warp();
    if (maps_keys) copy_boxes(params, ring, params.k, params.k_map, block, to.keys, filled);
    if (maps_values) copy_boxes(params, ring, params.v, params.v_map, last, to.values, filled);
  }

 private:
  static constexpr int kBytes = Ring::Layout::kKeyBytes, kRowChunks = kDim / kChunkChannels;

  // Whether each of the tile's keys is live, or lies past the end of the tensor.
  static DEVICE bool is_whole(const Params& params, const Ring& ring, KeyBlock block) {
    const int key = block.tile() * kTileKeys + lane_index() % 4 * 32;
    const uint32_t present =
        params.sequences || params.key_counts ? ~0u : low_bits(params.k.rows - key);
    return !any_lane(ring.source.live.run_from(key).bits != present);
  }

  // A lane takes each run of keys that lies in one page. A map has one entry along a stride of 0.
  static DEVICE void copy_boxes(const MappedParams& params, const Ring& ring, const Tensor& tensor,
                                const MappedParams::Map& map, KeyBlock block, uint8_t* to,
                                Barrier& filled) {
    const int in_tile = lane_index() * params.box_keys, key = block.tile() * kTileKeys + in_tile;
    if (in_tile >= kTileKeys) return;
    const CallersKeys& source = ring.source;
    const bool is_paged = params.key_counts;
    const int row = is_paged ? uint32_t(key) % params.pages.keys : source.span.first + key;
    int batch = is_paged ? source.page(params, key) : source.batch;
    const bool exists = !is_paged || uint32_t(batch) < uint32_t(params.pages.count);
    if (tensor.batch_stride == 0) batch = 0;
    if (!exists) batch = -1;
    UNROLL for (int channel = 0; channel < kDim; channel += Strips::kChannels) {
      filled.copy_box(to + Strips::offset(0, channel) + in_tile * 128, &map, channel, row,
                      tensor.head_stride ? source.head : 0, batch);
    }
  }

  static DEVICE void copy_by_lanes(const Params& params, const Ring& ring, const Tensor& tensor,
                                   KeyBlock block, uint8_t* to) {
    constexpr int kOwnKeys = 4, kKeysAtOnce = kOwnKeys * kWarpLanes / kRowChunks;
    const int channel = lane_index() % kRowChunks * kChunkChannels;
    NO_UNROLL for (int in_tile = lane_index() / kRowChunks * kOwnKeys; in_tile < kTileKeys;
                   in_tile += kKeysAtOnce) {
      const int key = block.tile() * kTileKeys + in_tile;
      const LiveKeys::Run run = ring.source.live.run_from(key);
      start_copies<kOwnKeys>(
          ring.source.rows_around(params, tensor, key),
          [&](int i) { return Position{run.row(i), channel}; },
          [&](int i) { return to + Strips::offset(in_tile + i, channel); });
    }
  }
};

}  // namespace sageattn
