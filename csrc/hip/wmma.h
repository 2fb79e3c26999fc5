// Wave-level matrix products for gfx11 and gfx12, over the builtins that rocWMMA wraps.
#pragma once
#include "platform.h"

#ifdef __GFX12__
#define SAGEATTN_WMMA(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
#else
#define SAGEATTN_WMMA(types) __builtin_amdgcn_wmma_##types##_w32
#endif

namespace sageattn {

// D (16 x 16) += A (16 rows of 16) * B^T (16 rows of 16). Every lane must be active.
//
// Lane l supplies row a_row() of A and row b_row() of B. It gets D[first_result() + i][b_row()] in
// d[i], for i < 8. So with keys as A and queries as B, lanes l and l + 16 share one query.
struct Wmma {
#ifdef __GFX12__
  static constexpr bool kSplitsRows = true;  // each half-wave holds half of a row
#else
  static constexpr bool kSplitsRows = false;  // both hold all of it, and must agree
#endif
  static constexpr int kResults = 8;

  // A lane's part of one row of 16 elements.
  template <int kElementBytes>
  using Operand = Vector<int, (kSplitsRows ? 2 : 4) * kElementBytes>;

  // gfx11 deals the rows of D to the half-waves in turn. This order of A's rows undoes that.
  static DEVICE int a_row() { return kSplitsRows ? b_row() : b_row() % 2 * 8 + b_row() / 2; }
  static DEVICE int b_row() { return lane_index() % 16; }
  static DEVICE int first_result() { return lane_index() / 16 * kResults; }

  // `piece_at(byte)` is where that byte of the lane's row lies. Aligned runs of 16 bytes are
  // contiguous, and may be swizzled.
  template <int kElementBytes, class Locate>
  static DEVICE Operand<kElementBytes> load(Locate piece_at) {
    using Piece = Vector<int, 4>;
    if constexpr (kSplitsRows || kElementBytes == 1) {
      const int byte = kSplitsRows ? first_result() * kElementBytes : 0;
      return *reinterpret_cast<const Operand<kElementBytes>*>(piece_at(byte));
    } else {
      return joined(*reinterpret_cast<const Piece*>(piece_at(0)),
                    *reinterpret_cast<const Piece*>(piece_at(16)));
    }
  }

  // Makes D^T the B of another product, from the lane's 8 results packed in order.
  template <int kElementBytes>
  static DEVICE Operand<kElementBytes> from_results(const uint32_t* packed) {
    Vector<int, 2 * kElementBytes> own, other;
    UNROLL for (int i = 0; i < 2 * kElementBytes; ++i) own[i] = packed[i];
    if constexpr (kSplitsRows) {
      return own;
    } else {
      UNROLL for (int i = 0; i < 2 * kElementBytes; ++i) other[i] = shuffle_xor(packed[i], 16);
      return first_result() == 0 ? joined(own, other) : joined(other, own);
    }
  }

  static DEVICE void int8(int* d, Operand<1> a, Operand<1> b) {
    update(d, [&](auto c) { return SAGEATTN_WMMA(i32_16x16x16_iu8)(true, a, true, b, c, false); });
  }
  static DEVICE void int8_by_uint8(int* d, Operand<1> a, Operand<1> b) {
    update(d, [&](auto c) { return SAGEATTN_WMMA(i32_16x16x16_iu8)(true, a, false, b, c, false); });
  }
  static DEVICE void float16(float* d, Operand<2> a, Operand<2> b) {
    const auto x = as<_Float16>(a), y = as<_Float16>(b);
    update(d, [&](auto c) { return SAGEATTN_WMMA(f32_16x16x16_f16)(x, y, c); });
  }
  static DEVICE void bfloat16(float* d, Operand<2> a, Operand<2> b) {
    const auto x = as<short>(a), y = as<short>(b);
    update(d, [&](auto c) { return SAGEATTN_WMMA(f32_16x16x16_bf16)(x, y, c); });
  }
#ifdef __GFX12__
  static DEVICE void e4m3(float* d, Operand<1> a, Operand<1> b) {
    update(d, [&](auto c) { return SAGEATTN_WMMA(f32_16x16x16_fp8_fp8)(a, b, c); });
  }
#endif

 private:
  template <class T, class Product>
  static DEVICE void update(T* d, Product product) {
    Vector<T, kResults> sums;
    UNROLL for (int i = 0; i < kResults; ++i) sums[i] = d[i];
    sums = product(sums);
    UNROLL for (int i = 0; i < kResults; ++i) d[i] = sums[i];
  }

  template <class T>
  static DEVICE Vector<T, sizeof(Operand<2>) / sizeof(T)> as(Operand<2> x) {
    return __builtin_bit_cast(Vector<T, sizeof(x) / sizeof(T)>, x);
  }

  template <int kCount>
  static DEVICE Vector<int, 2 * kCount> joined(Vector<int, kCount> low, Vector<int, kCount> high) {
    Vector<int, 2 * kCount> both;
    UNROLL for (int i = 0; i < kCount; ++i) both[i] = low[i], both[kCount + i] = high[i];
    return both;
  }
};

}  // namespace sageattn

#undef SAGEATTN_WMMA
