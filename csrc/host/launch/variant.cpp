#include "host/launch/variant.h"

#include <vector>

#include "abi/variants.h"

namespace sageattn {
namespace {

template <int kDim, class Recipe, class FamilyLoop, bool kIsAmd>
constexpr Format make_format(const char* name) {
  using Loop = LoopAt<kDim, Recipe, FamilyLoop>;
  using Tiling = typename Loop::template Tiling<kDim, Recipe, kIsAmd>;
  return {name,
          kDim,
          Recipe::kKeyType,
          Recipe::kValueType,
          kIsExact<Recipe>,
          kIsExact<Recipe> ? 0 : sizeof(HeadStatistics<kDim>),
          Tile<kDim, Recipe>::kBytes,
          sizeof(QuerySlab<kDim, Recipe>),
          sizeof(PartialSlab<kDim>) * Tiling::kQueries / kWarpRows,
          Tiling::kQueries,
          Tiling::kDynamicSharedBytes,
          Loop::kIsPersistent,
          Loop::template kHasFewKeysKernel<kDim, Recipe>};
}

struct Row {
  int recipe;
  Format formats[3];  // for head dims up to 64, 128 and 256
};
struct Family {
  int first_target, last_target;
  bool starts_early;
  std::vector<Row> rows;
};

// The host lists every row of a family. Loading its kernels fails where they were not built.
#define SAGEATTN_IF_E4M3(...) __VA_ARGS__
#define SAGEATTN_IF_GEFORCE(...) __VA_ARGS__
#define ROW(number, name, Recipe, Loop)                                                          \
  {number,                                                                                       \
   {make_format<64, Recipe, Loop, kIsAmd>(#name), make_format<128, Recipe, Loop, kIsAmd>(#name), \
    make_format<256, Recipe, Loop, kIsAmd>(#name)}},
#define FAMILY(first, last, starts_early, VARIANTS, ExactLoop)                               \
  [] {                                                                                       \
    constexpr bool kIsAmd = vendor_of(first) == Vendor::kAmd;                                \
    return Family{                                                                           \
        first, last, starts_early, {VARIANTS(ROW) SAGEATTN_EXACT_VARIANTS(ROW, ExactLoop)}}; \
  }(),
const Family kFamilies[] = {SAGEATTN_FAMILIES(FAMILY)};

// These two return null if there is none.
const Family* family_of(int64_t target) {
  for (const Family& family : kFamilies) {
    if (family.first_target <= target && target <= family.last_target) return &family;
  }
  return nullptr;
}

const Row* row_of(Variant variant) {
  for (const Row& row : family_of(variant.target)->rows) {
    if (row.recipe == variant.recipe) return &row;
  }
  return nullptr;
}

}  // namespace

bool target_exists(int64_t target) { return family_of(target); }
bool Variant::exists() const { return target_exists(target) && row_of(*this); }
Variant Variant::exact(bool is_bfloat16) const {
  return {target, SAGEATTN_EXACT_RECIPE(is_bfloat16)};
}
bool starts_early(int target) { return family_of(target)->starts_early; }

const Format& format_of(Variant variant, int head_dim) {
  return row_of(variant)->formats[(head_dim > 64) + (head_dim > 128)];
}

std::string code_object_of(int target, const std::string& unit) {
  const std::string number = std::to_string(target);
  if (vendor_of(target) == Vendor::kAmd) return "gfx" + number + "_" + unit + ".co";
  if (target == Variant::kPtx) return "ptx_" + unit + ".fatbin";
  return "sm" + number + "_" + unit + ".cubin";
}

}  // namespace sageattn
