// The kernels that turn the caller's rows into stored ones, and back. A row's bytes depend on that
// row alone, and reference/_byte_rows.py gives the same bits.
#pragma once
#include "common/cache/row_share.h"
#include "common/cache/slots.h"

namespace sageattn {

constexpr uint32_t kZeroBytes = 0x80808080;

// Byte `index` of a stored word, as the integer that it stands for.
DEVICE float stored_integer(uint32_t word, int index) {
  return as_float(select_bytes(as_bits(0x1p23f), word, 0x3004 + index)) - (0x1p23f + 128);
}

// It follows the Editor, which has made room.
class Narrower {
 public:
  static DEVICE void run(const CacheParams& params) {
    const ByteCache& cache = params.cache;
    const OwnRow own(cache, cache.heads, params.k.rows);
    const Slots slots(cache, own.batch, own.head);
    const int newer = params.k.rows - 1 - own.row, key = slots.occupancy.length - 1 - newer;
    const bool is_written = newer >= 0 && newer < slots.occupancy.written && key >= 0;
    NO_UNROLL for (int side = 0; side < 2; ++side) {
      const Tensor tensor = side ? params.v : params.k;
      RowShare share(cache);
      share.load({tensor, own.batch, own.head, {0, tensor.rows}}, own.row);
      share.rotate();
      UNROLL for (int i = 0; i < kShareChannels; ++i) share.x[i] /= share.gain(i);
      const float least_peak = side ? share.size() * (127 / kValueSteps / cache.width) : 0;
      const uint16_t scale = scale_for(maximum_or_nan(share.peak(), least_peak));
      const float multiplier = 1 / bfloat16_to_float(scale);
      Chunk bytes;
      UNROLL for (int i = 0; i < 4; ++i) {
        bytes.pair[i] = pack_bytes<Number::kInt8>(share.x + 4 * i, multiplier) ^ kZeroBytes;
      }
      if (!is_written || !share.holds_channels()) continue;
      const uint32_t slot = slots.of(key);
      *reinterpret_cast<Chunk*>(slots.bytes(side, slot, share.first_byte())) = bytes;
      if (share.first_byte() == 0) reinterpret_cast<uint16_t*>(&slots.scales(slot))[side] = scale;
    }
  }

 private:
  // Rounded up, so that the peak fits. The integers cannot show a NaN, so the scale does.
  static DEVICE uint16_t scale_for(float peak) {
    constexpr uint16_t kNan = 0x7fc0;
    return is_finite(peak) ? (as_bits(maximum(peak * (1.0f / 127), kTiny)) + 0xffff) >> 16 : kNan;
  }
};

// A thread block fills kWideningTurns times its rows of either k or v, so that each lane works out
// its gains and signs only once. Rows before a sample's first key become zeros.
class Widener {
 public:
  static DEVICE void run(const CacheParams& params) {
    const ByteCache& cache = params.cache;
    const OwnRow own(cache, 2 * cache.heads, params.k.rows, kWideningTurns);
    const int side = own.head % 2, head = own.head / 2;
    const Tensor tensor = side ? params.v : params.k;
    const Rows rows(tensor, own.batch, head, {0, tensor.rows});
    const Slots slots(cache, own.batch, head);
    const int step = held(cache.block_rows());
    const int end = held(minimum(own.row + kWideningTurns * step, tensor.rows));
    RowShare share(cache);
    share.hold_hashes();

    Chunk bytes;
    uint32_t scales;
    const auto start_loading = [&](int row) {
      const int key = slots.occupancy.length - (tensor.rows - row);
      bytes = {}, scales = 0;
      if (key < 0 || row >= end || !share.holds_channels()) return;
      const uint32_t slot = slots.of(key);
      bytes = *reinterpret_cast<const Chunk*>(slots.bytes(side, slot, share.first_byte()));
      scales = slots.scales(slot);
    };
    start_loading(own.row);
    NO_UNROLL for (int row = own.row; any_lane(row < end); row += step) {
      UNROLL for (int i = 0; i < kShareChannels; ++i) {
        share.x[i] = stored_integer(bytes.pair[i / 4], i % 4);
      }
      const float scale = bfloat16_to_float(scales >> 16 * side);
      start_loading(row + step);
      share.rotate_back(scale);
      share.store(tensor, rows, row);
    }
  }
};

}  // namespace sageattn
