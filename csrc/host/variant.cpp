#include "host/variant.h"

#include "common/tiles.h"

namespace sageattn {
namespace {

template <int kDim, class Recipe>
constexpr Format format_of(const char* name) {
  Format format = {name,
                   kDim,
                   kIsExact<Recipe>,
                   Recipe::kValueType == Number::kInt8,
                   kIsExact<Recipe> ? 0 : sizeof(HeadStatistics<kDim>),
                   Tile<kDim, Recipe>::kBytes,
                   sizeof(QuerySlab<kDim, Recipe>),
                   0,
                   0};
  if constexpr (Recipe::kValueKeys == kStepKeys) {
    format.block_queries = WarpTiling<kDim, Recipe>::kQueries;
    format.shared_bytes = WarpTiling<kDim, Recipe>::kSharedBytes;
  }
  return format;
}

template <int kDim>
Format format_of(Variant variant) {
  static constexpr Format kHopperLoop[] = {
      format_of<kDim, Fast>("fast"),
      format_of<kDim, Accurate>("accurate"),
      format_of<kDim, Fp8>("fp8"),
  };
  static constexpr Format kWarpLoop[] = {
      format_of<kDim, WarpFast>("fast"),
      format_of<kDim, WarpAccurate>("accurate"),
      format_of<kDim, WarpFp8>("fp8"),
      format_of<kDim, Exact<Number::kFloat16>>("exact_float16"),
      format_of<kDim, Exact<Number::kBfloat16>>("exact_bfloat16"),
  };
  const bool on_hopper = variant.target == Variant::kHopper && variant.recipe <= RecipeId::kFp8;
  return (on_hopper ? kHopperLoop : kWarpLoop)[int(variant.recipe)];
}

}  // namespace

Format format_of(Variant variant, int head_dim) {
  if (head_dim <= 64) return format_of<64>(variant);
  return head_dim <= 128 ? format_of<128>(variant) : format_of<256>(variant);
}

std::string code_object_of(Variant variant, const Format& format) {
  const std::string suffix = "_d" + std::to_string(format.dim);
  const std::string number = std::to_string(variant.target);
  if (variant.vendor() == Vendor::kAmd) return "gfx" + number + suffix + ".co";
  if (variant.target == Variant::kPtx) return "ptx" + suffix + ".ptx";
  return "sm" + number + suffix + ".cubin";
}

}  // namespace sageattn
