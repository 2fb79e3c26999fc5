// Warp-level matrix products and the copies that feed them, for sm80 and later.
#pragma once
#include "common/tiles.h"
#include "platform.h"

namespace sageattn {

// D (16 x 8, 4 registers) += A (16 rows, 4 registers) * B^T (8 rows, 2 registers), over 32 bytes of
// each row. Lanes hold D as common/fragment.h describes.
struct Mma {
#define SAGEATTN_MMA(name, Sum, as, shape)                                            \
  static DEVICE void name(Sum* d, const uint32_t* a, const uint32_t* b) {             \
    asm volatile("mma.sync.aligned." shape                                            \
                 " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"             \
                 : as(d[0]), as(d[1]), as(d[2]), as(d[3])                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
  }
  SAGEATTN_MMA(int8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
  SAGEATTN_MMA(uint8_by_int8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
  SAGEATTN_MMA(float16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
#undef SAGEATTN_MMA

  // A for one product, from 16 rows of an operand in shared memory.
  static DEVICE void load_a(uint32_t* a, const uint8_t* rows, int row_bytes, int byte) {
    load(a, rows + operand_offset(row_bytes, lane_index() % 16, byte + lane_index() / 16 * 16));
  }
  // B for two products in a row, from 8 rows.
  static DEVICE void load_b(uint32_t* b, const uint8_t* rows, int row_bytes, int byte) {
    load(b, rows + operand_offset(row_bytes, lane_index() % 8, byte + lane_index() / 8 * 16));
  }

  // 16 bytes from global to shared memory.
  static DEVICE void start_copy(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
  }
  static DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  static DEVICE void load(uint32_t* x, const uint8_t* piece) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(piece))
                 : "memory");
  }
};

}  // namespace sageattn
