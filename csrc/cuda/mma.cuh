// Warp-level matrix products and the copies that feed them, for sm80 and later.
#pragma once
#include "abi/tiling.h"
#include "common/base/fragment.h"
#include "cuda/copy.cuh"

namespace sageattn {

// D (16 x 8, 4 registers) = C + A (16 rows, 4 registers) * B^T (8 rows, 2 registers), over 32 bytes
// of each row. Lanes hold C and D as layout.h describes.
struct Mma {
  template <int kDim, class Recipe>
  using Tiling = WarpTiling<kDim, Recipe>;

  static constexpr int kARegisters = 4, kBRegisters = 2;
  static constexpr int kWindow = 4;  // loads of B at a time
  static constexpr int kDecodeWarps = 8;
  static constexpr bool kPacesExponentials = true;

#define SAGEATTN_MMA(name, Sum, as, shape)                                                     \
  static DEVICE void name(Sum* d, const uint32_t* a, const uint32_t* b, const Sum* c) {        \
    asm volatile("mma.sync.aligned." shape                                                     \
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"                  \
                 : "=" as(d[0]), "=" as(d[1]), "=" as(d[2]), "=" as(d[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), as(c[0]), \
                   as(c[1]), as(c[2]), as(c[3]));                                              \
  }
  SAGEATTN_MMA(int8, int, "r", "m16n8k32.row.col.s32.s8.s8.s32")
  SAGEATTN_MMA(uint8_by_int8, int, "r", "m16n8k32.row.col.s32.u8.s8.s32")
  SAGEATTN_MMA(float16, float, "f", "m16n8k16.row.col.f32.f16.f16.f32")
  SAGEATTN_MMA(bfloat16, float, "f", "m16n8k16.row.col.f32.bf16.bf16.f32")
  SAGEATTN_MMA(e4m3, float, "f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")  // sm89 and later
#undef SAGEATTN_MMA

  // sm100 converts E4M3 to float16 first.
  static constexpr bool is_native(Number type) {
    return type != Number::kE4m3 || __CUDA_ARCH__ != 1000;
  }

  template <Number kType, class Sum>
  static DEVICE void multiply(Sum* d, const uint32_t* a, const uint32_t* b, const Sum* c) {
    if constexpr (kType == Number::kInt8) int8(d, a, b, c);
    if constexpr (kType == Number::kE4m3) e4m3(d, a, b, c);
    if constexpr (kType == Number::kFloat16) float16(d, a, b, c);
    if constexpr (kType == Number::kBfloat16) bfloat16(d, a, b, c);
  }

  // Four registers of the lane's own results, packed in order, are an A as they are.
  template <int kElementBytes>
  static DEVICE void from_results(uint32_t* a, const uint32_t* packed) {
    UNROLL for (int i = 0; i < kARegisters; ++i) a[i] = packed[i];
  }

  // A lane's part of B is in this row, and in the columns where it has results. These are it.
  static DEVICE int own_b_row() { return lane_index() / kRowLanes; }
  static DEVICE void b_from_own(uint32_t* b, const uint32_t* own) { b[0] = own[0], b[1] = own[1]; }

  // A product with ones gives every lane the totals of its whole rows.
  template <Number kType>
  static DEVICE void add_to_row_totals(float* totals, const uint32_t* packed) {
    const uint32_t ones[] = {ones_of(kType), ones_of(kType)};
    multiply<kType>(totals, packed, ones, totals);
  }
  static DEVICE float whole_row_total(float total) { return total; }

  // Reads an operand in shared memory, which starts at a multiple of 128 bytes, four registers at a
  // time: 16 rows of 32 bytes as A, or 8 rows of 64 bytes as B for two products.
  template <int kRowBytes, bool kIsA>
  class Reader {
    static constexpr int kRows = kIsA ? 16 : 8;

   public:
    static constexpr int kBytesOfRow = kRowBytes;

    DEVICE explicit Reader(const uint8_t* operand)
        : address_(held(shared_address(operand) + operand_offset(kRowBytes, lane_index() % kRows,
                                                                 lane_index() / kRows * 16))) {}

    // `offset` is in bytes, to a later group of 8 rows or to a like operand.
    DEVICE void load(uint32_t* x, int offset, int byte) const {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                   : "r"((address_ ^ byte % 128) + offset + byte / 128 * 1024)
                   : "memory");
    }

   private:
    uint32_t address_;
  };

  // A thread's share of copies from global to shared memory. The warps take turns with runs of
  // kRunBytes, so that most of a thread's pieces differ by offsets that fit an instruction.
  template <int kWarps, int kLeastBytes>
  class Copier {
   public:
    DEVICE Copier(const void* shared, const uint8_t* global)
        : to_(held(shared_address(shared) + own())), from_(held(global + own())) {}

    // Either one piece for each lane of a warp, or whole turns of all warps.
    template <int kBytes>
    DEVICE void start(int to, int64_t from) const {
      const uint8_t* first = from_ + from;
      asm volatile("" : "+l"(first));
      UNROLL for (int own = 0; own < kBytes / kWarps; own += kWarpBytes) {
        const int byte = own / kRunBytes * kWarps * kRunBytes + own % kRunBytes;
        start_piece(to_ + to + byte, first + byte,
                    kBytes > kWarpBytes || thread_index() < kWarpLanes);
      }
    }

    DEVICE void finish() const { finish_copies(); }
    DEVICE void abandon() const { finish(); }  // a copy must not outlive its thread block

   private:
    static constexpr int kWarpBytes = 16 * kWarpLanes;
    static constexpr int kRunBytes = kLeastBytes / kWarps < 2048 ? 1024 : 2048;

    static DEVICE uint32_t own() {
      return thread_index() / kWarpLanes * kRunBytes + 16 * lane_index();
    }
    static DEVICE void start_piece(uint32_t to, const uint8_t* from, bool is_wanted) {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::
              "r"(to),
          "l"(from), "r"(int(is_wanted))
          : "memory");
    }

    uint32_t to_;
    const uint8_t* from_;
  };

  // A thread's share of copies of kKeys of the caller's rows: a chunk of kCount rows, from `own`
  // on. K and V both keep a row for each key, and the reader transposes V.
  template <int kDim, int kKeys, int kCount>
  struct RowCopier {
    template <class Locate>
    DEVICE void start(const Rows& rows, uint8_t* operand, Position own, Locate position_of) const {
      start_copies<kCount>(rows, position_of, [&](int i) {
        return operand + operand_offset(2 * kDim, own.row + i, 2 * own.channel);
      });
    }
    DEVICE void finish_keys(uint8_t*, Position) const { finish_copies(); }
    DEVICE void finish_values(uint8_t*, Position) const { finish_copies(); }
    DEVICE void abandon() const { finish_copies(); }

    // As a Reader of B with a row for each channel. Each lane gives the address of one of 32 keys.
    class ValueReader {
     public:
      static constexpr int kBytesOfRow = 2 * kKeys;

      DEVICE explicit ValueReader(const uint8_t* operand)
          : address_(held(shared_address(operand) + operand_offset(2 * kDim, lane_index(), 0))) {}

      DEVICE void load(uint32_t* x, int offset, int byte) const {
        const int in_row = offset / kKeys, key = byte / 2;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "r"((address_ ^ in_row % 128) + key * 2 * kDim + in_row / 128 * 1024)
                     : "memory");
      }

     private:
      uint32_t address_;
    };
  };
};

}  // namespace sageattn
