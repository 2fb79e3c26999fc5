// The warp-level loop's matrix products and the copies that feed them, for gfx11 and gfx12.
#pragma once
#include "abi/tiling.h"
#include "common/base/fragment.h"
#include "common/base/rows.h"

namespace sageattn {

// D (16 x 16) = C + A (16 rows) * B^T (16 rows), over 32 bytes of each row. Lanes hold C and D as
// layout.h describes. That is the transpose of WMMA's D, so A and B trade places on their way in.
struct Mma {
  template <int kDim, class Recipe>
  using Tiling = WaveTiling<kDim, Recipe>;

  static constexpr int kARegisters = sizeof(Wmma::Operand<2>) / 4, kBRegisters = kARegisters;
  static constexpr int kLoads = 2;        // of B, under way at a time
  static constexpr int kDecodeWarps = 4;  // whose sums fill half of the LDS
  static constexpr bool kPacesExponentials = false, kHasScalarRegisters = true;
  static constexpr bool is_native(Number) { return true; }

  template <Number kType, class Sum>
  static DEVICE void multiply(Sum* d, const uint32_t* a, const uint32_t* b, const Sum* c) {
    start(d, c);
    if constexpr (kType == Number::kFloat16) Wmma::float16(d, operand<2>(b), operand<2>(a));
    if constexpr (kType == Number::kBfloat16) Wmma::bfloat16(d, operand<2>(b), operand<2>(a));
    UNROLL for (int half = 0; half < 2; ++half) {
      if constexpr (kType == Number::kInt8) Wmma::int8(d, operand<1>(b, half), operand<1>(a, half));
#ifdef __GFX12__
      if constexpr (kType == Number::kE4m3) Wmma::e4m3(d, operand<1>(b, half), operand<1>(a, half));
#endif
    }
    pin_together(d);
  }

  static DEVICE void uint8_by_int8(int* d, const uint32_t* a, const uint32_t* b, const int* c) {
    start(d, c);
    UNROLL for (int half = 0; half < 2; ++half) {
      Wmma::int8_by_uint8(d, operand<1>(b, half), operand<1>(a, half));
    }
  }

  // Makes an A of four registers of the lane's own results, packed in order.
  template <int kElementBytes>
  static DEVICE void from_results(uint32_t* a, const uint32_t* packed) {
    constexpr int kParts = 2 / kElementBytes, kRegisters = kARegisters / kParts;
    UNROLL for (int part = 0; part < kParts; ++part) {
      const auto x = Wmma::from_results<kElementBytes>(packed + 2 * part);
      UNROLL for (int i = 0; i < kRegisters; ++i) a[part * kRegisters + i] = x[i];
    }
  }

  // Likewise a 16-bit B, of which the lane has the same columns in this row.
  static DEVICE int own_b_row() { return Wmma::a_row(); }
  static DEVICE void b_from_own(uint32_t* b, const uint32_t* own) { from_results<2>(b, own); }

  // Adds up such four registers, where a product with ones would take 16 more columns.
  template <Number kType>
  static DEVICE void add_to_row_totals(float* total, const uint32_t* packed) {
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (kType == Number::kFloat16) {
        using Pair = Vector<_Float16, 2>;
        *total = __builtin_amdgcn_fdot2(same_bits<Pair>(packed[i]),
                                        same_bits<Pair>(held(ones_of(kType))), *total, false);
      } else {
        *total += as_float(packed[i] << 16) + as_float(packed[i] & 0xffff0000);
      }
    }
  }
  static DEVICE float whole_row_total(float total) { return row_sum(total); }

  // Reads an operand in shared or global memory: 32 bytes of 16 rows as A, or of 32 as two Bs.
  template <int kRowBytes, bool kIsA>
  class Reader {
   public:
    static constexpr int kBytesOfRow = kRowBytes;

    DEVICE explicit Reader(const uint8_t* operand)
        : own_(operand + operand_offset(kRowBytes, kIsA ? Wmma::b_row() : Wmma::a_row(), 0)) {}

    DEVICE Reader after(int bytes) const {
      Reader later = *this;
      return later.own_ += bytes, later;
    }

    // `offset` is in bytes, to a later group of 16 rows. If kReplaces, the load waits for the last
    // use of what `x` holds.
    template <bool kReplaces = false>
    DEVICE void load(uint32_t* x, int offset, int byte) const {
      if (kReplaces) end_scheduling_window();
      UNROLL for (int part = 0; part < (kIsA ? 1 : 2); ++part) {
        const uint8_t* first = own_ + offset + operand_offset(kRowBytes, 16 * part, byte);
        const auto row =
            Wmma::load<2>([&](int at) { return first + operand_offset(kRowBytes, 0, at); });
        UNROLL for (int i = 0; i < kARegisters; ++i) x[part * kARegisters + i] = row[i];
      }
    }

   private:
    const uint8_t* own_;
  };

  // A thread's share of copies from global to shared memory. RDNA has no asynchronous copy, so the
  // pieces wait in registers. All counts and offsets here fold to constants.
  template <int kWarps, int>
  class Copier {
   public:
    // Either part of a turn of all warps, or whole turns. One copy of each kind may be under way.
    template <int kBytes>
    DEVICE void start(uint8_t* to, const uint8_t* from) {
      const auto* first = reinterpret_cast<const Piece*>(from);
      if constexpr (0 < kBytes && kBytes < kTurnBytes) {
        small_to_ = to, small_pieces_ = kBytes / sizeof(Piece);
        small_ = first[minimum(int(thread_index()), small_pieces_ - 1)];
      } else if constexpr (kBytes > 0) {
        static_assert(kBytes % kTurnBytes == 0 && kBytes / kTurnBytes <= kMostTurns);
        large_to_ = to, turns_ = kBytes / kTurnBytes;
        UNROLL for (int i = 0; i < kBytes / kTurnBytes; ++i) large_[i] = first[own_piece(i)];
      }
    }

    DEVICE void finish() {
      UNROLL for (int i = 0; i < kMostTurns; ++i) {
        if (i < turns_) reinterpret_cast<Piece*>(large_to_)[own_piece(i)] = large_[i];
      }
      if (thread_index() < small_pieces_) {
        reinterpret_cast<Piece*>(small_to_)[thread_index()] = small_;
      }
      turns_ = small_pieces_ = 0;
    }
    DEVICE void abandon() {}

   private:
    using Piece = Vector<int, 4>;
    static constexpr int kThreads = kWarps * kWarpLanes, kTurnBytes = kThreads * sizeof(Piece);
    static constexpr int kMostTurns = 8;

    static DEVICE uint32_t own_piece(int turn) { return turn * kThreads + thread_index(); }

    uint8_t *large_to_, *small_to_;
    Piece large_[kMostTurns], small_;
    int turns_ = 0, small_pieces_ = 0;
  };

  // A thread's share of copies of kKeys of the caller's rows: a chunk of kCount rows, from `own`
  // on. No load transposes, so V is transposed on its way out of the registers.
  template <int kDim, int kKeys, int kCount>
  class RowCopier {
   public:
    using ValueReader = Reader<2 * kKeys, false>;

    template <class Locate>
    DEVICE void start(const Rows& rows, uint8_t*, Position, Locate position_of) {
      rows.load(chunks_, position_of);
    }
    DEVICE void finish_keys(uint8_t* operand, Position own) const {
      UNROLL for (int i = 0; i < kCount; ++i) {
        const uint32_t offset = operand_offset(2 * kDim, own.row + i, 2 * own.channel);
        *reinterpret_cast<Chunk*>(operand + offset) = chunks_[i];
      }
    }
    DEVICE void finish_values(uint8_t* operand, Position own) const {
      UNROLL for (int c = 0; c < kChunkChannels; ++c) {
        Vector<uint32_t, kCount / 2> keys;
        UNROLL for (int i = 0; i < kCount / 2; ++i) {
          keys[i] = pack_halves(c % 2, chunks_[2 * i].pair[c / 2], chunks_[2 * i + 1].pair[c / 2]);
        }
        const uint32_t offset = operand_offset(2 * kKeys, own.channel + c, 2 * own.row);
        *reinterpret_cast<decltype(keys)*>(operand + offset) = keys;
      }
    }
    DEVICE void abandon() const {}

   private:
    Chunk chunks_[kCount];
  };

 private:
  template <int kElementBytes>
  static DEVICE Wmma::Operand<kElementBytes> operand(const uint32_t* registers, int half = 0) {
    constexpr int kCount = kARegisters * kElementBytes / 2;
    Wmma::Operand<kElementBytes> x;
    UNROLL for (int i = 0; i < kCount; ++i) x[i] = registers[half * kCount + i];
    return x;
  }

  template <class Sum>
  static DEVICE void start(Sum* d, const Sum* c) {
    UNROLL for (int i = 0; i < Wmma::kResults; ++i) d[i] = c[i];
  }

  // Or the compiler sinks the products below all their loads, and spills.
  template <class Sum>
  static DEVICE void pin_together(Sum* d) {
    Vector<Sum, Wmma::kResults> all;
    UNROLL for (int i = 0; i < Wmma::kResults; ++i) all[i] = d[i];
    pin(all);
    UNROLL for (int i = 0; i < Wmma::kResults; ++i) d[i] = all[i];
  }
};

}  // namespace sageattn
