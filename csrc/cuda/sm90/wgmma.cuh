// Hopper's asynchronous matrix products: a warpgroup computes 64 rows of A * B^T.
#pragma once
#include "abi/tiles.h"
#include "cuda/sm90/barrier.cuh"

namespace sageattn {

constexpr int kGroupRows = 64;
constexpr int kSliceBytes = 32;  // of each operand row, per instruction

// An operand in shared memory, laid out by operand_offset() from a multiple of 1024 bytes.
template <int kRowBytes>
class Operand {
 public:
  static constexpr int kSlices = kRowBytes / kSliceBytes;

  DEVICE explicit Operand(const void* first) : start_(shared_address(first) / 16) {}

  // The start and the distance to the next 8 rows, in units of 16 bytes, and the kind of swizzle.
  DEVICE uint64_t descriptor(int slice) const {
    return at(operand_offset(kRowBytes, 0, slice * kSliceBytes));
  }
  DEVICE uint64_t at(uint32_t offset) const {
    constexpr uint32_t kSwizzle = strip_bytes(kRowBytes) == 128 ? 1 : 2;
    constexpr uint64_t kHigh = 8 * kRowBytes / 16 | kSwizzle << 30;
    return kHigh << 32 | (start_ + offset / 16);
  }

 private:
  uint32_t start_;
};

// A tile of 16-bit rows as the TMA writes it: in strips of 64 channels, each laid out as an operand
// with 128-byte rows. A product reads it either way round.
struct Strips {
  static constexpr int kChannels = 64, kBytes = kTileKeys * 128;

  static constexpr uint32_t offset(uint32_t key, uint32_t channel) {
    return channel / kChannels * kBytes + operand_offset(128, key, channel % kChannels * 2);
  }
  // 16 channels of all keys.
  DEVICE uint64_t of_channels(int slice) const { return operand.at(offset(0, 16 * slice)); }
  // 16 keys of all channels, for a transposing product. It also needs the distance between strips.
  DEVICE uint64_t of_keys(int slice) const {
    return operand.at(offset(16 * slice, 0)) + (kBytes / 16 << 16);
  }

  Operand<128> operand;
};

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillRunning>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Inline assembly names every accumulator register, once in its text and once as an operand.
// clang-format off
#define TEXT_4 "%0,%1,%2,%3"
#define TEXT_32 TEXT_4 ",%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20," \
                "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TEXT_36 TEXT_32 ",%32,%33,%34,%35"
#define TEXT_64 TEXT_36 ",%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52," \
                "%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TEXT_68 TEXT_64 ",%64,%65,%66,%67"
#define FROM_4(as, x, i) as(x[i]), as(x[i + 1]), as(x[i + 2]), as(x[i + 3])
#define FROM_16(as, x, i) FROM_4(as, x, i), FROM_4(as, x, i + 4), FROM_4(as, x, i + 8), \
                          FROM_4(as, x, i + 12)
#define BIND_4(as, x) FROM_4(as, x, 0)
#define BIND_32(as, x) FROM_16(as, x, 0), FROM_16(as, x, 16)
#define BIND_36(as, x) BIND_32(as, x), FROM_4(as, x, 32)
#define BIND_64(as, x) FROM_16(as, x, 0), FROM_16(as, x, 16), FROM_16(as, x, 32), FROM_16(as, x, 48)
#define BIND_68(as, x) BIND_64(as, x), FROM_4(as, x, 64)

// A product that overwrites `d` binds it write-only, which frees its registers until then.
#define WGMMA(count, type, shape, inputs, options, ...)                                       \
  if (accumulate) {                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned." shape " {" TEXT_##count "}, " inputs ", 1"   \
                 options ";" : BIND_##count("+" type, d) : __VA_ARGS__);                      \
  } else {                                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned." shape " {" TEXT_##count "}, " inputs ", 0"   \
                 options ";" : BIND_##count("=" type, d) : __VA_ARGS__);                      \
  }

// 128 columns, with both operands in shared memory: int8 for integer sums, and E4M3 for floats.
DEVICE void wgmma(int (&d)[64], uint64_t a, uint64_t b, bool accumulate) {
  WGMMA(64, "r", "m64n128k32.s32.s8.s8", "%64, %65", "", "l"(a), "l"(b))
}
DEVICE void wgmma(float (&d)[64], uint64_t a, uint64_t b, bool accumulate) {
  WGMMA(64, "f", "m64n128k32.f32.e4m3.e4m3", "%64, %65", ", 1, 1", "l"(a), "l"(b))
}

// With A in registers: E4M3, float16 or bfloat16. A 16-bit B may be transposed.
#define WGMMA_COLUMNS(columns, count, inputs, transposes)                                      \
  if constexpr (kColumns == columns && kType == Number::kE4m3) {                               \
    WGMMA(count, "f", "m64n" #columns "k32.f32.e4m3.e4m3", inputs, ", 1, 1", BIND_4("r", a),   \
          "l"(b))                                                                              \
  } else if constexpr (kColumns == columns && kType == Number::kFloat16) {                     \
    WGMMA(count, "f", "m64n" #columns "k16.f32.f16.f16", inputs, ", 1, 1, " transposes,        \
          BIND_4("r", a), "l"(b), "n"(int(kTransposes)))                                       \
  } else if constexpr (kColumns == columns) {                                                  \
    WGMMA(count, "f", "m64n" #columns "k16.f32.bf16.bf16", inputs, ", 1, 1, " transposes,      \
          BIND_4("r", a), "l"(b), "n"(int(kTransposes)))                                       \
  }
template <Number kType, int kColumns, bool kTransposes = false>
DEVICE void wgmma(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  static_assert(kColumns % 64 <= 8 && kColumns % 8 == 0 && 0 < kColumns && kColumns <= 136);
  WGMMA_COLUMNS(8, 4, "{%4,%5,%6,%7}, %8", "%9")
  WGMMA_COLUMNS(64, 32, "{%32,%33,%34,%35}, %36", "%37")
  WGMMA_COLUMNS(72, 36, "{%36,%37,%38,%39}, %40", "%41")
  WGMMA_COLUMNS(128, 64, "{%64,%65,%66,%67}, %68", "%69")
  WGMMA_COLUMNS(136, 68, "{%68,%69,%70,%71}, %72", "%73")
}
// clang-format on

}  // namespace sageattn
