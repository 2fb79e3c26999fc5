// The kernel in which each thread block packs 128 keys and their values into one tile.
#pragma once
#include "common/base/entry.h"
#include "common/quantize/gains.h"
#include "common/quantize/quantize.h"
#include "common/schedule/live_keys.h"
#include "common/schedule/pages.h"

namespace sageattn {

template <int kDim, class Recipe>
class Packer : StartsEarly {
 public:
  static DEVICE void run(const Params& params) {
    // A quantized recipe always follows the statistics kernel. Once that has started, all before it
    // have ended, and only the gains depend on it.
    if (kIsExact<Recipe>) await_earlier_kernels();
    if (block_index() == 0 && thread_index() == 0) *params.items_claimed = 0;
    const int index = block_index() / params.key_tiles, head = index % params.kv_heads;
    const BlockStart start = locate_block<kTileKeys>(
        params, &Sequence::keys, index / params.kv_heads, block_index() % params.key_tiles);
    if (kIsExact<Recipe> && is_never_read(params, start)) return;
    const int first_key = start.row + warp_first_row();
    const Rows keys = rows_around(params, params.k, start.batch, head, first_key);
    const Rows values =
        rows_around(params, params.v, start.batch, head, start.row + square_at(0).column);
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
    if constexpr (!kIsExact<Recipe>) {
      await_earlier_kernels();
      auto& statistics = statistics_of<kDim>(params, start.batch * params.kv_heads + head);
      derive_gains(gains, statistics, params.scan_parts, start.row == 0);
    }
    for_each_square([&](int i, Square square) {
      pack_values(values, raw_values[i], square, gains.value, tile + Layout::kKeyBytes);
    });
    end_scheduling_window();  // V takes all the registers that K leaves
    uint8_t* operand = tile + warp_first_row() * Layout::kKeyRowBytes;
    float k_scale = 1;
    if constexpr (kIsExact<Recipe>) {
      Slices::store_raw(raw_keys, 0, operand);
    } else {
      bool is_live[kLaneRows];
      UNROLL for (int i = 0; i < kLaneRows; ++i) is_live[i] = live.has(first_key + lane_row(i));
      k_scale = pack_keys(Slices(raw_keys, params.k), is_live, gains, operand);
    }
    if (thread_index() == 0) params.k_scales[block_index()] = k_scale;
  }

 private:
  using Layout = Tile<kDim, Recipe>;
  using Slices = RowSlices<kDim>;
  static_assert(kQuantizerWarps * kWarpRows == kTileKeys);

  static DEVICE int warp_first_row() { return thread_index() / kWarpLanes * kWarpRows; }
  static constexpr int key_in_value_column(int column) {
    return Layout::kElementBytes == 1 ? key_in_byte_column(column) : column;
  }

  // Most of a cache may be unfilled. A mainloop reads the first tile even of a sample with no keys.
  static DEVICE bool is_never_read(const Params& params, BlockStart start) {
    return start.row > 0 && start.row >= sequence_of(params, start.batch).keys.count;
  }

  // Rows that hold the aligned 16 keys around `key`, which are all that a thread loads.
  static DEVICE Rows rows_around(const Params& params, const Tensor& tensor, int batch, int head,
                                 int key) {
    if (!kIsExact<Recipe> || params.pages.keys == 0) return key_rows(params, tensor, batch, head);
    const int end = sequence_of(params, batch).keys.count;
    const int page = page_of(params.pages, batch - 1, key, end);  // see SequenceFinder
    return page_rows(params.pages, tensor, page, head, key, end);
  }

  struct alignas(16) Gains {
    float centre[kDim], key[kDim], value[kDim];
  };

  // Every tile derives the same gains, which costs less than one more launch.
  static DEVICE void derive_gains(Gains& gains, HeadStatistics<kDim>& statistics, int parts,
                                  bool is_first_tile) {
    // The first threads take V, and the last take K.
    if (const int channel = thread_index(); channel < kDim) {
      const float range = value_range<Recipe>(statistics, parts, channel);
      gains.value[channel] = Recipe::kValueLimit / range;
      if (is_first_tile) statistics.v_channel_scale[channel] = range / Recipe::kValueLimit;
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

  // Returns the tile's scale of K.
  static DEVICE float pack_keys(Slices slices, const bool (&is_live)[kLaneRows], const Gains& gains,
                                uint8_t* operand) {
    slices.for_each(LaneConstants<kDim>(gains.centre), [&](int row, float& x, float centre) {
      if (is_live[row]) x -= centre;
    });
    slices.multiply(LaneConstants<kDim>(gains.key));
    slices.rotate();
    Extent of_rows[kLaneRows];
    slices.template measure<Recipe>(of_rows);
    Extent extent = of_rows[0];
    UNROLL for (int row = 1; row < kLaneRows; ++row) extent = extent.joined(of_rows[row]);
    extent = across_tile(extent);
    const float rounded_peak = extent.rounded_peak<Recipe>();
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      slices.template store<Recipe::kKeyType>(row, rounded_peak * reciprocal(extent.peak), operand);
    }
    return extent.peak * reciprocal(rounded_peak);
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

  static DEVICE void pack_values(const Rows& values, const ValueSquare& raw, Square square,
                                 const float* gains, uint8_t* parts) {
    uint8_t* part = parts + square.column / Recipe::kValueKeys * Layout::kValuePartBytes;
    const int column = square.column % Recipe::kValueKeys;
    float x[8][kChunkChannels];
    values.unpack(raw, &x[0][0]);
    if constexpr (!kIsExact<Recipe>) {
      const ChannelConstants gain = constants_at(gains, square.channel);
      UNROLL for (int i = 0; i < 8 * kChunkChannels; ++i) x[i / 8][i % 8] *= gain.of[i % 8];
    }
    if constexpr (Recipe::kValueType == Number::kInt8) {
      auto& scales = *reinterpret_cast<ValueRowScales*>(part + kDim * Layout::kValueRowBytes);
      UNROLL for (int key = 0; key < 8; ++key) {
        const float multiplier = scale_key(x[key]);
        if (square.channel != 0) continue;
        const int at = row_scale_position(key_in_value_column(column + key));
        scales.log2_scale[at] = ValueRowScales::kOffset - binary_logarithm(multiplier);
        scales.inverse[at] = multiplier;
      }
    }
    UNROLL for (int c = 0; c < kChunkChannels; ++c) {
      float of_channel[8];
      UNROLL for (int key = 0; key < 8; ++key) of_channel[key] = x[key][c];
      const int row = value_row(square.channel + c);
      const int byte = column * Layout::kElementBytes;
      store_values(of_channel, part + operand_offset(Layout::kValueRowBytes, row, byte));
    }
  }

  // Brings a key's peak to 127, over the lanes that hold its channels. Returns the multiplier.
  static DEVICE float scale_key(float (&x)[kChunkChannels]) {
    float peak = 0x1p-40f;
    UNROLL for (int c = 0; c < kChunkChannels; ++c) peak = maximum(peak, absolute(x[c]));
    UNROLL for (int bit = 1; bit < kRowChunks; bit *= 2) {
      peak = maximum(peak, shuffle_xor(peak, bit * 2 / kSquares));
    }
    const float multiplier = 127 * reciprocal(peak);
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
