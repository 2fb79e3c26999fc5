// Reading and writing the caller's tensors, 8 channels at a time, at any strides.
#pragma once
#include "abi/params.h"
#include "platform.h"

namespace sageattn {

constexpr int kChunkChannels = 8;

struct alignas(16) Chunk {
  uint32_t pair[4];
};

template <int kCount>
DEVICE void unpack(const Tensor& tensor, const Chunk (&chunks)[kCount], float* values) {
  const auto element = [&](int i) { return chunks[i / 8].pair[i % 8 / 2] >> i % 2 * 16; };
  if (tensor.is_bfloat16) {
    UNROLL for (int i = 0; i < 8 * kCount; ++i) values[i] = as_float(element(i) << 16);
  } else {
    UNROLL for (int i = 0; i < 8 * kCount; ++i) values[i] = float16_to_float(element(i));
  }
}

// Rounds to the tensor's type.
template <int kCount>
DEVICE void pack(const Tensor& tensor, const float* values, Chunk (&chunks)[kCount]) {
  const auto convert = [&](auto pair_of) {
    UNROLL for (int i = 0; i < 4 * kCount; ++i) {
      chunks[i / 4].pair[i % 4] = pair_of(values[2 * i], values[2 * i + 1]);
    }
  };
  if (tensor.is_bfloat16) {
    convert([](float low, float high) { return pack_bfloat16(low, high); });
  } else {
    convert([](float low, float high) { return pack_float16(low, high); });
  }
}

constexpr int kNoRow = 0x7fffffff;

struct Position {
  int row, channel;
  int head = 0;  // counted from the Rows' own
};

// In each of some rows, the runs of channels that start kStride apart from `channel` on. A row's
// runs share one address register, and so are in flight together.
template <int kRows, int kStride>
struct RunPattern {
  int rows[kRows], channel, head = 0;
};

// One head of one sample. Positions past its rows or channels read as zero and are not written.
class Rows {
 public:
  DEVICE Rows(const Tensor& tensor, int batch, int head, Span rows)
      : tensor_(tensor),
        first_(tensor.data + batch * tensor.batch_stride + head * tensor.head_stride +
               rows.first * tensor.row_stride),
        count_(rows.count) {}

  DEVICE int count() const { return count_; }
  DEVICE bool is_chunked() const { return tensor_.is_chunked; }
  // In a chunked tensor.
  DEVICE const uint16_t* address(Position first) const { return row(first) + first.channel; }

  // Takes all of a thread's chunks at once, so that their loads are in flight together.
  template <int kCount, class Locate>
  DEVICE void load(Chunk (&chunks)[kCount], Locate position_of) const {
    if (tensor_.is_chunked) {
      UNROLL for (int i = 0; i < kCount; ++i) chunks[i] = at(position_of(i));
    } else {
      UNROLL for (int i = 0; i < kCount; ++i) chunks[i] = gather(position_of(i));
    }
  }

  template <int kCount, int kRows, int kStride>
  DEVICE void load(Chunk (&chunks)[kCount], const RunPattern<kRows, kStride>& pattern) const {
    if (tensor_.is_chunked) {
      for_each_run<kCount>(pattern, [&](int i, Position at, const uint16_t* address) {
        chunks[i] = {};
        if (holds(at)) chunks[i] = *reinterpret_cast<const Chunk*>(address);
      });
    } else {
      for_each_run<kCount>(pattern, [&](int i, Position at, auto) { chunks[i] = gather(at); });
    }
  }

  // From a chunked tensor.
  DEVICE Chunk at(Position first) const {
    Chunk chunk = {};
    if (holds(first)) chunk = *reinterpret_cast<const Chunk*>(address(first));
    return chunk;
  }
  // From a chunked tensor, in a stream that would flush the caches.
  template <class Run, int kCount, int kStride>
  DEVICE void read_once(Run (&runs)[kCount], const RunPattern<1, kStride>& pattern) const {
    for_each_run<kCount>(pattern, [&](int i, Position at, const uint16_t* address) {
      runs[i] = {};
      load_once_if(holds(at), runs[i], address);
    });
  }

  template <int kCount>
  DEVICE void unpack(const Chunk (&chunks)[kCount], float* values) const {
    sageattn::unpack(tensor_, chunks, values);
  }

  template <int kCount, int kRows, int kStride, class ChunkAt>
  DEVICE void store(const RunPattern<kRows, kStride>& pattern, ChunkAt chunk_at) const {
    if (tensor_.is_chunked) {
      for_each_run<kCount>(pattern, [&](int i, Position at, uint16_t* address) {
        store_if(holds(at), address, chunk_at(i));
      });
    } else {
      for_each_run<kCount>(pattern, [&](int i, Position at, auto) { scatter(at, chunk_at(i)); });
    }
  }

  // kChannels from this one on, if the tensor is chunked.
  template <int kChannels>
  DEVICE void prefetch(Position first) const {
    constexpr int kLine = 64;  // channels
    for_each_run<kChannels / kLine>(RunPattern<1, kLine>{{first.row}, first.channel, first.head},
                                    [&](int, Position at, const uint16_t* address) {
                                      if (tensor_.is_chunked && holds(at)) prefetch_to_l2(address);
                                    });
  }

  DEVICE bool holds(Position at) const { return at.row < count_ && at.channel < tensor_.channels; }

  // Calls visit(index, position, its address in a chunked tensor).
  template <int kCount, int kRows, int kStride, class Visit>
  DEVICE void for_each_run(const RunPattern<kRows, kStride>& pattern, Visit visit) const {
    UNROLL for (int r = 0; r < kRows; ++r) {
      uint16_t* first = row({pattern.rows[r], 0, pattern.head}) + pattern.channel;
      UNROLL for (int i = 0; i < kCount / kRows; ++i) {
        visit(r * (kCount / kRows) + i,
              Position{pattern.rows[r], pattern.channel + i * kStride, pattern.head},
              first + i * kStride);
      }
    }
  }

  // These two stay loops: they serve odd views only, and unrolled they would triple the code.
  DEVICE Chunk gather(Position at) const {
    uint64_t low = 0, high = 0;
    NO_UNROLL for (int i = 0; i < kChunkChannels; ++i, ++at.channel) {
      const uint64_t element = holds(at) ? row(at)[at.channel * tensor_.channel_stride] : 0;
      low = low >> 16 | high << 48;
      high = high >> 16 | element << 48;
    }
    return {{uint32_t(low), uint32_t(low >> 32), uint32_t(high), uint32_t(high >> 32)}};
  }
  DEVICE void scatter(Position at, const Chunk& chunk) const {
    uint64_t low = chunk.pair[0] | uint64_t(chunk.pair[1]) << 32;
    uint64_t high = chunk.pair[2] | uint64_t(chunk.pair[3]) << 32;
    NO_UNROLL for (int i = 0; i < kChunkChannels && holds(at); ++i, ++at.channel) {
      row(at)[at.channel * tensor_.channel_stride] = uint16_t(low);
      low = low >> 16 | high << 48;
      high >>= 16;
    }
  }

 private:
  DEVICE uint16_t* row(Position at) const {
    return first_ + at.head * tensor_.head_stride + at.row * tensor_.row_stride;
  }

  const Tensor& tensor_;
  uint16_t* first_;
  int count_;
};

// A run of a 16-byte aligned array of constants, in wide loads.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Constants {
  float of[kCount];
};
using ChannelConstants = Constants<kChunkChannels>;

template <int kCount = kChunkChannels>
DEVICE Constants<kCount> constants_at(const float* array, int first) {
  return *reinterpret_cast<const Constants<kCount>*>(array + first);
}

}  // namespace sageattn
