// The second kernel: each thread block quantizes 128 keys and their values into one tile.
#pragma once
#include "common/gains.h"
#include "common/quantize.h"

namespace sageattn {

template <int kDim, class Recipe>
class Packer {
 public:
  static DEVICE void run(const Params& params) {
    const int kv_head = block_index() / params.key_tiles;
    const int first_key = block_index() % params.key_tiles * kTileKeys;
    const int batch = kv_head / params.kv_heads, head = kv_head % params.kv_heads;
    const Rows keys(params.k, batch, head), values(params.v, batch, head);
    auto& statistics = statistics_of<kDim>(params, kv_head);
    uint8_t* tile = params.tiles + int64_t(block_index()) * Layout::kBytes;

    // Both loads start before any arithmetic: the kernel is bound by memory.
    ValueSquare raw_values;
    typename RowSlices<kDim>::Raw raw_keys;
    if (holds_values()) {
      values.load(raw_values, [&](int i) {
        const int key = first_key + Layout::key_in_value_column(value_column() + i);
        return Position{key, value_channel()};
      });
    }
    RowSlices<kDim>::load(raw_keys, keys, first_key + warp_first_row());

    SHARED Gains gains;
    derive_gains(gains, statistics, params.scan_parts, first_key == 0);
    if (holds_values()) pack_values(values, raw_values, gains.value, tile + Layout::kKeyBytes);
    const float step =
        pack_keys(RowSlices<kDim>(raw_keys, keys), params.k.rows - first_key, gains, tile);
    if (thread_index() == 0) params.key_steps[block_index()] = step;
  }

 private:
  using Layout = Tile<kDim, Recipe>;
  static constexpr int kWarps = kQuantizerThreads / kWarpLanes;
  static_assert(kWarps * kWarpRows == kTileKeys && 2 * kDim <= kQuantizerThreads);

  static DEVICE int warp_first_row() { return thread_index() / kWarpLanes * kWarpRows; }

  struct alignas(16) Gains {
    float centre[kDim], key[kDim], value[kDim];
  };

  // Every tile derives the same gains, which costs less than a launch between the two kernels.
  static DEVICE void derive_gains(Gains& gains, HeadStatistics<kDim>& statistics, int parts,
                                  bool is_first_tile) {
    const int channel = thread_index() % kDim;
    if (thread_index() < kDim) {
      const float range = value_range<Recipe>(statistics, parts, channel);
      gains.value[channel] = Recipe::kValueLimit / range;
      if (is_first_tile) statistics.value_step[channel] = range / Recipe::kValueLimit;
    } else if (thread_index() < 2 * kDim) {
      const float centre = statistics.centre[channel], gain = balance(statistics, parts, channel);
      gains.centre[channel] = centre;
      gains.key[channel] = 1 / gain;
      if (is_first_tile) {
        statistics.query_gain[channel] = gain;
        statistics.gained_centre[channel] = centre / gain;
      }
    }
    sync_block();
  }

  // Returns the tile's step.
  static DEVICE float pack_keys(RowSlices<kDim> slices, int live_rows, const Gains& gains,
                                uint8_t* operand) {
    slices.for_each(LaneConstants<kDim>(gains.centre), [&](int row, float& x, float centre) {
      if (warp_first_row() + lane_row(row) < live_rows) x -= centre;
    });
    slices.multiply(LaneConstants<kDim>(gains.key));
    slices.rotate();
    const Extent extent = across_tile(slices.extent(0).joined(slices.extent(1)));
    const float level = extent.level<Recipe>();
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      slices.store(row, level * reciprocal(extent.peak), operand + warp_first_row() * kDim);
    }
    return extent.peak * reciprocal(level);
  }

  static DEVICE Extent across_tile(Extent extent) {
    UNROLL for (int bit = kRowLanes; bit < kWarpLanes; bit *= 2) {
      extent = extent.joined({shuffle_xor(extent.peak, bit), shuffle_xor(extent.norm, bit)});
    }
    SHARED Extent of_warp[kWarps];
    if (lane_index() == 0) of_warp[thread_index() / kWarpLanes] = extent;
    sync_block();
    UNROLL for (const Extent& other : of_warp) extent = extent.joined(other);
    return extent;
  }

  // A thread transposes 8 keys by 8 channels of V in its registers.
  using ValueSquare = Chunk[8];
  static DEVICE bool holds_values() { return thread_index() < 2 * kDim; }
  static DEVICE int value_channel() { return thread_index() / 2 * kChunkChannels % kDim; }
  static DEVICE int value_column() {
    return (thread_index() / (2 * kDim / kChunkChannels) * 2 + thread_index() % 2) * 8;
  }

  static DEVICE void pack_values(const Rows& values, const ValueSquare& raw, const float* gains,
                                 uint8_t* parts) {
    uint8_t* part = parts + value_column() / Recipe::kValueKeys * Layout::kValuePartBytes;
    const int column = value_column() % Recipe::kValueKeys;
    float square[8][kChunkChannels];
    values.unpack(raw, &square[0][0]);
    const ChannelConstants gain = constants_at(gains, value_channel());
    UNROLL for (int key = 0; key < 8; ++key) {
      UNROLL for (int c = 0; c < kChunkChannels; ++c) square[key][c] *= gain.of[c];
      if constexpr (Recipe::kValueType == ValueType::kInt8) {
        auto* scales = reinterpret_cast<float*>(part + kDim * Layout::kValueRowBytes);
        scale_key(square[key], scales[Layout::key_in_value_column(column + key)]);
      }
    }
    UNROLL for (int c = 0; c < kChunkChannels; ++c) {
      float x[8];
      UNROLL for (int key = 0; key < 8; ++key) x[key] = square[key][c];
      const int row = Layout::value_row(value_channel() + c);
      const int byte = column * Layout::kElementBytes;
      store_values(x, part + operand_offset(Layout::kValueRowBytes, row, byte));
    }
  }

  // Brings a key's peak to 127. Every other lane holds more channels of the same key.
  static DEVICE void scale_key(float (&x)[kChunkChannels], float& scale) {
    float peak = 0x1p-60f;
    UNROLL for (int c = 0; c < kChunkChannels; ++c) peak = maximum(peak, absolute(x[c]));
    UNROLL for (int bit = 2; bit < 2 * kDim / kChunkChannels; bit *= 2) {
      peak = maximum(peak, shuffle_xor(peak, bit));
    }
    UNROLL for (int c = 0; c < kChunkChannels; ++c) x[c] *= 127 * reciprocal(peak);
    if (value_channel() == 0) scale = peak * (1.0f / 127);
  }

  static DEVICE void store_values(const float (&x)[8], uint8_t* to) {
    if constexpr (Recipe::kValueType == ValueType::kFloat16) {
      Chunk chunk;
      UNROLL for (int i = 0; i < 4; ++i) chunk.pair[i] = pack_float16(x[2 * i], x[2 * i + 1]);
      *reinterpret_cast<Chunk*>(to) = chunk;
    } else {
      *reinterpret_cast<uint64_t*>(to) = pack_four(x) | uint64_t(pack_four(x + 4)) << 32;
    }
  }
  static DEVICE uint32_t pack_four(const float* x) {
    if constexpr (Recipe::kValueType == ValueType::kE4m3) {
      return pack_e4m3(x);
    } else {
      return pack_bytes({x[0], x[1], x[2], x[3]}, 1);
    }
  }
};

}  // namespace sageattn
