// Which kernels a call runs, and the sizes that they get from their template arguments.
#pragma once
#include <cstdint>
#include <string>

#include "abi/recipe.h"
#include "host/driver/driver.h"

namespace sageattn {

// A target is 80 for the code objects named sm80, 1100 for gfx1100, and so on.
constexpr Vendor vendor_of(int target) { return target >= 1000 ? Vendor::kAmd : Vendor::kNvidia; }

bool target_exists(int64_t target);

struct Variant {
  static constexpr int kPtx = 0;
  int target;
  int64_t recipe;  // its number in abi/variants.h

  Vendor vendor() const { return vendor_of(target); }
  bool exists() const;
  Variant exact(bool is_bfloat16) const;  // of the same target
};

constexpr int kMaxHeadDim = 256;

struct Format {
  const char* recipe_name;  // in its kernels' names
  int dim;                  // padded
  Number key_type, value_type;
  bool is_exact;
  int64_t statistics_bytes, tile_bytes, slab_bytes;
  int64_t partial_bytes;  // of one part of a work item
  int block_queries;      // of a work item
  int shared_bytes;       // dynamic, or kAllSharedBytes
  bool is_persistent, has_few_keys_kernel;
};

const Format& format_of(Variant variant, int head_dim);  // of a variant that exists
bool starts_early(int target);
std::string code_object_of(int target, const std::string& unit);  // such as "d128"

}  // namespace sageattn
