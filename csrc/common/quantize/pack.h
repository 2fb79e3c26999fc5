// The kernel in which each thread block packs 128 keys and their values into one tile.
#pragma once
#include "common/base/entry.h"
#include "common/quantize/gains.h"
#include "common/quantize/guard.h"
#include "common/schedule/live_keys.h"

namespace sageattn {

template <int kDim, class Recipe>
class Packer : StartsEarly {
 public:
  static DEVICE void run(const Params& params) {
    // All kernels before the statistics have ended by now, and only the gains depend on that one.
    if (block_index() == 0 && thread_index() < 2) params.items_claimed[thread_index()] = 0;
    clear_guard(params);
    const int index = block_index() / params.key_tiles, head = index % params.kv_heads;
    const BlockStart start = locate_block<kTileKeys>(
        params, &Sequence::keys, index / params.kv_heads, block_index() % params.key_tiles);
    const int first_key = start.row + warp_first_row();
    const Rows keys = key_rows(params, params.k, start.batch, head);
    const Rows values = key_rows(params, params.v, start.batch, head);
    const LiveKeys live(params, start.batch, head);
    uint8_t* tile = params.tiles + int64_t(block_index()) * Layout::kBytes;

    // Both loads start before any arithmetic: the kernel is bound by memory.
    ValueSquare raw_values[kSquares];
    typename Slices::Raw raw_keys;
    // A warp's squares lie among 32 keys, and each lane looks one up.
    const int of_values =
        live.row(start.row + square_at(0).column / kWarpLanes * kWarpLanes + lane_index());
    for_each_square([&](int i, Square square) {
      int rows[8];
      UNROLL for (int column = 0; column < 8; ++column) {
        rows[column] =
            from_lane(of_values, key_in_value_column(square.column + column) % kWarpLanes);
      }
      values.load(raw_values[i],
                  [&](int column) { return Position{rows[column], square.channel}; });
    });
    Slices::load(raw_keys, keys, [&](int row) { return live.row(first_key + row); });

    SHARED Gains gains;
    SHARED ValueRowSizes row_sizes;
    await_earlier_kernels();
    auto& statistics = statistics_of<kDim>(params, start.batch * params.kv_heads + head);
    derive_gains(gains, statistics, params.scan_parts, start.row == 0);
    for_each_square([&](int i, Square square) {
      float x[8][kChunkChannels];
      values.unpack(raw_values[i], &x[0][0]);
      pack_values(x, square, gains, row_sizes, tile + Layout::kKeyBytes);
    });
    end_scheduling_window();  // V takes all the registers that K leaves
    bool is_live[kLaneRows];
    UNROLL for (int i = 0; i < kLaneRows; ++i) is_live[i] = live.has(first_key + lane_row(i));
    const Extent extent = pack_keys(Slices(raw_keys, params.k), is_live, gains,
                                    tile + warp_first_row() * Layout::kKeyRowBytes);
    const float k_scale = extent.peak * reciprocal(extent.rounded_peak<Recipe>());
    if (thread_index() == 0) params.k_scales[block_index()] = k_scale;
    if (thread_index() >= kWarpLanes || params.packs_pools) return;  // the guard judges real keys
    row_sizes.raise<Recipe>(statistics.values.least,
                            [&](int key) { return live.has(start.row + key); });
    if (thread_index() != 0) return;
    atomic_maximum(&statistics.key_limits.scale, absolute(k_scale));
    atomic_maximum(&statistics.key_limits.norm, absolute(extent.norm));
  }

 private:
  using Layout = Tile<kDim, Recipe>;
  using Slices = RowSlices<kDim>;
  static_assert(kQuantizerWarps * kWarpRows == kTileKeys);

  static DEVICE int warp_first_row() { return thread_index() / kWarpLanes * kWarpRows; }
  static constexpr int key_in_value_column(int column) {
    return Layout::kElementBytes == 1 ? key_in_byte_column(column) : column;
  }

  static constexpr bool kHasInt8Values = Recipe::kValueType == Number::kInt8;

  struct alignas(16) Gains {
    float centre[kDim], key[kDim], value[kDim];
    float value_offset[kDim];              // of int8 V, after its gain
    float value_units[kDim / kWarpLanes];  // these add up to the scales of all of V's channels
  };

  // Every tile derives the same gains, which costs less than one more launch.
  static DEVICE void derive_gains(Gains& gains, HeadStatistics<kDim>& statistics, int parts,
                                  bool is_first_tile) {
    // The first threads take V, and the last take K.
    if (const int channel = thread_index(); channel < kDim) {
      const float range = value_range<Recipe>(statistics, parts, channel);
      gains.value[channel] = Recipe::kValueLimit / range;
      const float scale = range / Recipe::kValueLimit, units = across_warp(scale, Add());
      if (lane_index() == 0) gains.value_units[channel / kWarpLanes] = units;
      if (is_first_tile) statistics.values.channel_scale[channel] = scale;
      if (is_first_tile && !is_finite(range)) {
        atomic_maximum(&statistics.key_limits.norm, absolute(range));
      }
      if constexpr (kHasInt8Values) {
        const float centre = value_centre(statistics, parts, channel);
        gains.value_offset[channel] = -centre * gains.value[channel];
        if (is_first_tile) statistics.value_centre[channel] = centre;
      }
    }
    if (const int channel = thread_index() - (kQuantizerThreads - kDim); channel >= 0) {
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

  // Returns the extent of the whole tile, after a barrier.
  static DEVICE Extent pack_keys(Slices slices, const bool (&is_live)[kLaneRows],
                                 const Gains& gains, uint8_t* operand) {
    slices.for_each(LaneConstants<kDim>(gains.centre), [&](int row, float& x, float centre) {
      if (is_live[row]) x -= centre;
    });
    slices.multiply(LaneConstants<kDim>(gains.key));
    slices.rotate();
    Extent of_rows[kLaneRows];
    slices.measure(of_rows);
    Extent extent = of_rows[0];
    UNROLL for (int row = 1; row < kLaneRows; ++row) extent = extent.joined(of_rows[row]);
    extent = across_tile(extent);
    const float rounded_peak = extent.rounded_peak<Recipe>();
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      slices.template store<Recipe::kKeyType>(row, rounded_peak * reciprocal(extent.peak), operand);
    }
    return extent;
  }

  static DEVICE Extent across_tile(Extent extent) {
    UNROLL for (int bit = 1; bit < kWarpLanes; bit *= 2) {
      if (bit & (kRowLanes - 1) * kRowLaneStride) continue;  // a row's lanes agree already
      extent = extent.joined({shuffle_xor(extent.peak, bit), shuffle_xor(extent.norm, bit)});
    }
    SHARED Extent of_warp[kQuantizerWarps];
    if (lane_index() == 0) of_warp[thread_index() / kWarpLanes] = extent;
    sync_block();
    UNROLL for (const Extent& other : of_warp) extent = extent.joined(other);
    return extent;
  }

  // A thread transposes squares of 8 keys by 8 channels of V in its registers. They come in pairs
  // that share their channels: two lanes take a pair, or at head dim 256 one lane takes both.
  using ValueSquare = Chunk[8];
  struct Square {
    int column, channel;
    // The lanes that share the square's keys each look after one of them.
    DEVICE int own() const { return channel / kChunkChannels % 8; }
  };
  static constexpr int kSquares = ceil_div(2 * kDim, kQuantizerThreads);
  static constexpr int kRowChunks = kDim / kChunkChannels;

  static DEVICE Square square_at(int i) {
    const int index = thread_index() * kSquares + i, pair = index / 2;
    return {(pair / kRowChunks * 2 + index % 2) * 8, pair % kRowChunks * kChunkChannels};
  }
  template <class Visit>
  static DEVICE void for_each_square(Visit visit) {
    if (2 * kDim < kQuantizerThreads && thread_index() >= 2 * kDim) return;
    UNROLL for (int i = 0; i < kSquares; ++i) visit(i, square_at(i));
  }

  // Over the lanes that hold the channels of a key.
  template <class Combine>
  static DEVICE float across_key(float x, Combine combine) {
    return across_warp<2 / kSquares, kRowChunks * 2 / kSquares>(x, combine);
  }

  static DEVICE void pack_values(float (&x)[8][kChunkChannels], Square square, const Gains& gains,
                                 ValueRowSizes& row_sizes, uint8_t* parts) {
    uint8_t* part = parts + square.column / Layout::kValueKeys * Layout::kValuePartBytes;
    const int column = square.column % Layout::kValueKeys;
    float sizes[8] = {};
    UNROLL for (int i = 0; i < 8 * kChunkChannels; ++i) sizes[i / 8] += absolute(x[i / 8][i % 8]);
    float size = 0, multiplier = 1;
    UNROLL for (int key = 0; key < 8; ++key) {
      const float whole = across_key(sizes[key], Add());
      if (key == square.own()) size = whole;
    }
    const int own_key = key_in_value_column(square.column + square.own());
    row_sizes.size[own_key] = size;
    const ChannelConstants gain = constants_at(gains.value, square.channel);
    UNROLL for (int i = 0; i < 8 * kChunkChannels; ++i) x[i / 8][i % 8] *= gain.of[i % 8];
    if constexpr (kHasInt8Values) {
      const ChannelConstants offset = constants_at(gains.value_offset, square.channel);
      UNROLL for (int i = 0; i < 8 * kChunkChannels; ++i) x[i / 8][i % 8] += offset.of[i % 8];
      pin(x), end_scheduling_window();
      UNROLL for (int key = 0; key < 8; ++key) {
        const float of_key = scale_key(x[key]);
        if (key == square.own()) multiplier = of_key;
      }
    }
    UNROLL for (int c = 0; c < kChunkChannels; ++c) {
      float of_channel[8];
      UNROLL for (int key = 0; key < 8; ++key) of_channel[key] = x[key][c];
      const int row = value_row(square.channel + c);
      const int byte = column * Layout::kElementBytes;
      store_values(of_channel, part + operand_offset(Layout::kValueRowBytes, row, byte));
    }
    float least = 0;
    UNROLL for (float some : gains.value_units) least += Recipe::kLeastValue * some;
    if constexpr (kHasInt8Values) {
      auto* scales = reinterpret_cast<RowScaleRun*>(part + kDim * Layout::kValueRowBytes);
      store_row_scale(scales, value_row(own_key % Layout::kValueKeys), multiplier);
      // A row that is too large for its float16 inverse fails every output.
      const bool fits = multiplier >= RowScaleRun::kLeastInverse / RowScaleRun::kInverseGain;
      least = fits ? least * reciprocal(multiplier) : -minus_infinity();
    }
    row_sizes.least[own_key] = least;
  }

  static DEVICE void store_row_scale(RowScaleRun* scales, int place, float multiplier) {
    auto& run = scales[place / RowScaleRun::kKeys];
    run.log2_scale[place % RowScaleRun::kKeys] =
        RowScaleRun::kOffset - binary_logarithm(multiplier);
    run.inverse[place % RowScaleRun::kKeys] = pack_float16_in_range(
        maximum(multiplier * RowScaleRun::kInverseGain, RowScaleRun::kLeastInverse), 0);
  }

  // Brings a key's peak to 127, unless it is tiny. Returns the multiplier.
  static DEVICE float scale_key(float (&x)[kChunkChannels]) {
    float peak = 127 * RowScaleRun::kInverseGain / RowScaleRun::kMostInverse;
    UNROLL for (int c = 0; c < kChunkChannels; ++c) peak = maximum(peak, absolute(x[c]));
    const float multiplier = 127 * reciprocal(across_key(peak, Maximum()));
    UNROLL for (int c = 0; c < kChunkChannels; ++c) x[c] *= multiplier;
    return multiplier;
  }

  static DEVICE void store_values(const float (&x)[8], uint8_t* to) {
    constexpr Number kType = Recipe::kValueType;
    if constexpr (bytes_of(kType) == 2) {
      Chunk chunk;
      UNROLL for (int i = 0; i < 4; ++i) chunk.pair[i] = pack_pair<kType>(x[2 * i], x[2 * i + 1]);
      *reinterpret_cast<Chunk*>(to) = chunk;
    } else {
      *reinterpret_cast<uint64_t*>(to) =
          pack_bytes<kType>(x, 1) | uint64_t(pack_bytes<kType>(x + 4, 1)) << 32;
    }
  }
};

}  // namespace sageattn
