// Which recipes exist, and which mainloop runs each on each family of GPUs. The translation units
// instantiate their kernels from these lists, and the host builds its table of formats from them.
#pragma once
#include "abi/tiling.h"

// A row is X(number, name, recipe, mainloop). Python passes the number to the ops, and the name is
// part of the kernels' names. A SAGEATTN_IF macro drops a row from the other targets.
// clang-format off
#define SAGEATTN_HOPPER_VARIANTS(X)    \
  X(0, fast,     Fast,     HopperLoop) \
  X(1, accurate, Accurate, HopperLoop) \
  X(2, fp8,      Fp8,      HopperLoop)

#define SAGEATTN_WARP_VARIANTS(X)        \
  X(0, fast,     WarpFast,     WarpLoop) \
  X(1, accurate, WarpAccurate, WarpLoop) \
  SAGEATTN_IF_E4M3(X(2, fp8, WarpFp8, WarpLoop))

// For NVIDIA's consumer cards alone, whose float32 sums run at half the rate.
#define SAGEATTN_MMA_VARIANTS(X) \
  SAGEATTN_WARP_VARIANTS(X)      \
  SAGEATTN_IF_GEFORCE(X(5, accurate_fp16_sums, Float16Sums, WarpLoop))

// Every family has these too. They also redo the blocks that trip a quantized recipe's guard.
#define SAGEATTN_EXACT_VARIANTS(X, Loop)               \
  X(3, exact_float16,  Exact<Number::kFloat16>,  Loop) \
  X(4, exact_bfloat16, Exact<Number::kBfloat16>, Loop)
#define SAGEATTN_EXACT_RECIPE(is_bfloat16) (3 + (is_bfloat16))

// A row is X(first target, last target, starts early, variants, loop of the exact ones), and the
// first match counts. A family starts early if its await_earlier_kernels() waits, so that launches
// may overlap.
#define SAGEATTN_FAMILIES(X)                                 \
  X(90,   90,   true,  SAGEATTN_HOPPER_VARIANTS, HopperLoop) \
  X(0,    999,  false, SAGEATTN_MMA_VARIANTS,    WarpLoop)   \
  X(1000, 9999, false, SAGEATTN_WARP_VARIANTS,   WarpLoop)
// clang-format on
