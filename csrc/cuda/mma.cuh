// Warp-level matrix products and the copies that feed them, for sm80 and later.
#pragma once
#include "abi/tiling.h"
#include "common/base/fragment.h"
#include "cuda/copy.cuh"

namespace sageattn {

// Four matrices of 8 rows by 16 bytes. If kReplaces, the load waits for the last use of what `x`
// holds: it has a predicate that ptxas cannot know to be true, so it must write the same registers.
// Without that, ptxas would move the loads of a long product ahead until it had to spill.
template <bool kReplaces, bool kTransposes>
DEVICE void load_matrices(uint32_t* x, uint32_t address) {
#define SAGEATTN_LOAD(before, options, access)                          \
  asm volatile("{" before " ldmatrix.sync.aligned.m8n8.x4" options      \
               ".shared.b16 {%0,%1,%2,%3}, [%4];}"                      \
               : access(x[0]), access(x[1]), access(x[2]), access(x[3]) \
               : "r"(address), "r"(block_count())                       \
               : "memory")
#define SAGEATTN_ALWAYS ".reg .pred p; setp.ne.u32 p, %5, 0; @p"
  if constexpr (kReplaces && kTransposes) SAGEATTN_LOAD(SAGEATTN_ALWAYS, ".trans", "+r");
  if constexpr (kReplaces && !kTransposes) SAGEATTN_LOAD(SAGEATTN_ALWAYS, "", "+r");
  if constexpr (!kReplaces && kTransposes) SAGEATTN_LOAD("", ".trans", "=r");
  if constexpr (!kReplaces && !kTransposes) SAGEATTN_LOAD("", "", "=r");
#undef SAGEATTN_ALWAYS
#undef SAGEATTN_LOAD
}

// D (16 x 8, 4 registers) = C + A (16 rows, 4 registers) * B^T (8 rows, 2 registers), over 32 bytes
// of each row. Lanes hold C and D as layout.h describes.
struct Mma {
  template <int kDim, class Recipe>
  using Tiling = WarpTiling<kDim, Recipe>;

  static constexpr int kARegisters = 4, kBRegisters = 2;
  static constexpr int kLoads = __CUDA_ARCH__ == 800 ? 3 : 4;  // of B at a time, with no spills
  static constexpr int kDecodeWarps = 8;
  static constexpr bool kPacesExponentials = true, kHasScalarRegisters = false;

  static constexpr uint32_t kUnitScales = 0x7f7f7f7f;  // four block scales of 1, in UE8M0

#define SAGEATTN_MMA(name, Sum, as, shape, ...)                                                \
  static DEVICE void name(Sum* d, const uint32_t* a, const uint32_t* b, const Sum* c) {        \
    asm volatile("mma.sync.aligned." shape                                                     \
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13}" __VA_ARGS__ ";"   \
                 : "=" as(d[0]), "=" as(d[1]), "=" as(d[2]), "=" as(d[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), as(c[0]), \
                   as(c[1]), as(c[2]), as(c[3]), "r"(kUnitScales));                            \
  }
  SAGEATTN_MMA(int8, int, "r", "m16n8k32.row.col.s32.s8.s8.s32")
  SAGEATTN_MMA(uint8_by_int8, int, "r", "m16n8k32.row.col.s32.u8.s8.s32")
  SAGEATTN_MMA(float16, float, "f", "m16n8k16.row.col.f32.f16.f16.f32")
  SAGEATTN_MMA(bfloat16, float, "f", "m16n8k16.row.col.f32.bf16.bf16.f32")
#if __CUDA_ARCH__ / 100 == 12
  // A GeForce 50 runs only the block-scaled form at the full rate.
  SAGEATTN_MMA(e4m3, float, "f",
               "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0",
               ", %14, {0, 0}, %14, {0, 0}")
#else
  SAGEATTN_MMA(e4m3, float, "f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")  // sm89 and later
#endif
#undef SAGEATTN_MMA

  // D += A * B^T, where D holds a pair of float16 for each of the lane's rows.
  static DEVICE void add_in_float16(uint32_t* d, const uint32_t* a, const uint32_t* b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, "
        "{%0,%1};"
        : "+r"(d[0]), "+r"(d[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }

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
  // time: 32 bytes of 16 rows, as one A or as two Bs.
  template <int kRowBytes, bool kIsA>
  class Reader {
   public:
    static constexpr int kBytesOfRow = kRowBytes;

    DEVICE explicit Reader(const uint8_t* operand) {
      const int lane = lane_index(), row = kIsA ? lane % 16 : lane / 16 * 8 + lane % 8;
      const int piece = kIsA ? lane / 16 : lane / 8 % 2;
      address_ = held(shared_address(operand) + operand_offset(kRowBytes, row, piece * 16));
    }
    // That of a like operand, which then takes no register of its own.
    DEVICE Reader after(int bytes) const {
      Reader later = *this;
      return later.start_ += bytes, later;
    }

    // `offset` is in bytes, to a later group of rows. See load_matrices() for kReplaces.
    template <bool kReplaces = false>
    DEVICE void load(uint32_t* x, int offset, int byte) const {
      load_matrices<kReplaces, false>(
          x, (address_ ^ byte % 128) + start_ + offset + byte / 128 * 1024);
    }

   private:
    uint32_t address_;
    int start_ = 0;
  };

  // A thread's share of copies from global to shared memory. The warps take turns with runs of
  // kRunBytes, so that most of a thread's pieces differ by offsets that fit an instruction.
  template <int kWarps, int kLeastBytes>
  class Copier {
   public:
    // Either part of the first warp's run, or a run for each warp, once or more.
    template <int kBytes>
    DEVICE void start(uint8_t* to, const uint8_t* from) const {
      constexpr bool kIsPart = kBytes < kRunBytes;
      const uint32_t thread = thread_index_anew();
      const uint32_t first = thread / kWarpLanes * kRunBytes + thread % kWarpLanes * 16;
      UNROLL for (int own = 0; own < (kIsPart ? kBytes : kBytes / kWarps); own += kWarpBytes) {
        const int byte = own / kRunBytes * kWarps * kRunBytes + own % kRunBytes;
        start_piece(shared_address(to) + first + byte, from + first + byte,
                    !kIsPart || first < kBytes - own);
      }
    }

    DEVICE void finish() const { finish_copies(); }
    DEVICE void abandon() const { finish(); }  // a copy must not outlive its thread block

   private:
    static constexpr int kWarpBytes = 16 * kWarpLanes;
    static constexpr int kRunBytes = kLeastBytes / kWarps;

    static DEVICE void start_piece(uint32_t to, const uint8_t* from, bool is_wanted) {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::
              "r"(to),
          "l"(from), "r"(int(is_wanted))
          : "memory");
    }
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

    // As a Reader of B with a row for each channel. A lane points at 8 channels of one of 16 keys.
    class ValueReader {
     public:
      static constexpr int kBytesOfRow = 2 * kKeys;

      DEVICE explicit ValueReader(const uint8_t* operand)
          : address_(held(shared_address(operand) +
                          operand_offset(2 * kDim, lane_index() % 16, lane_index() / 16 * 16))) {}

      template <bool kReplaces = false>
      DEVICE void load(uint32_t* x, int offset, int byte) const {
        const int in_row = offset / kKeys, key = byte / 2;
        load_matrices<kReplaces, true>(
            x, (address_ ^ in_row % 128) + key * 2 * kDim + in_row / 128 * 1024);
      }

     private:
      uint32_t address_;
    };
  };
};

}  // namespace sageattn
