// Which kernels a call runs, and the sizes that they get from their template arguments.
#pragma once
#include <cstdint>
#include <string>

#include "host/driver/driver.h"

namespace sageattn {

// As numbered in sageattn/_ops.py.
enum class RecipeId : int64_t { kFast, kAccurate, kFp8, kExactFloat16, kExactBfloat16, kCount };

// A target is 80 for the code objects named sm80, 1100 for gfx1100, and so on.
constexpr Vendor vendor_of(int target) { return target >= 1000 ? Vendor::kAmd : Vendor::kNvidia; }

struct Variant {
  static constexpr int kPtx = 0, kHopper = 90;
  int target;
  RecipeId recipe;

  Vendor vendor() const { return vendor_of(target); }
  bool is_quantized() const { return recipe <= RecipeId::kFp8; }
};

constexpr int kMaxHeadDim = 256;

struct Format {
  const char* recipe_name;  // in its kernels' names
  int dim;                  // padded
  bool is_exact, has_int8_values;
  int64_t statistics_bytes, tile_bytes, slab_bytes, estimate_bytes;
  int block_queries;   // of a work item
  int shared_bytes;    // dynamic
  bool is_persistent;  // Hopper's loop is: one thread block takes all of each multiprocessor
  bool has_few_keys_kernel;
};

Format format_of(Variant variant, int head_dim);
std::string code_object_of(int target, const std::string& unit);  // such as "d128"

}  // namespace sageattn
