#include "host/launch/variant.h"

#include "abi/tiling.h"

namespace sageattn {
namespace {

template <int kDim, class Recipe>
constexpr Format format_of(const char* name, Vendor vendor) {
  Format format = {name,
                   kDim,
                   kIsExact<Recipe>,
                   Recipe::kValueType == Number::kInt8,
                   kIsExact<Recipe> ? 0 : sizeof(HeadStatistics<kDim>),
                   Tile<kDim, Recipe>::kBytes,
                   sizeof(QuerySlab<kDim, Recipe>),
                   sizeof(Estimate<kDim>),
                   kHopperQueries<kDim, Recipe>,
                   0,
                   Recipe::kValueKeys == kTileKeys,
                   kHasFewKeysKernel<kDim, Recipe>};
  if constexpr (Recipe::kValueKeys == kStepKeys) {
    if (vendor == Vendor::kAmd) {
      format.block_queries = WaveTiling<kDim, Recipe>::kQueries;
    } else {
      format.block_queries = WarpTiling<kDim, Recipe>::kQueries;
      format.shared_bytes = WarpTiling<kDim, Recipe>::kSharedBytes;
    }
  }
  return format;
}

template <int kDim, Vendor kVendor>
constexpr Format kWarpLoop[] = {
    format_of<kDim, WarpFast>("fast", kVendor),
    format_of<kDim, WarpAccurate>("accurate", kVendor),
    format_of<kDim, WarpFp8>("fp8", kVendor),
    format_of<kDim, Exact<Number::kFloat16>>("exact_float16", kVendor),
    format_of<kDim, Exact<Number::kBfloat16>>("exact_bfloat16", kVendor),
};
template <int kDim>
constexpr Format kHopperLoop[] = {
    format_of<kDim, Fast>("fast", Vendor::kNvidia),
    format_of<kDim, Accurate>("accurate", Vendor::kNvidia),
    format_of<kDim, Fp8>("fp8", Vendor::kNvidia),
};

template <int kDim>
Format format_of(Variant variant) {
  const int recipe = int(variant.recipe);
  if (variant.vendor() == Vendor::kAmd) return kWarpLoop<kDim, Vendor::kAmd>[recipe];
  const bool on_hopper = variant.target == Variant::kHopper && variant.is_quantized();
  return (on_hopper ? kHopperLoop<kDim> : kWarpLoop<kDim, Vendor::kNvidia>)[recipe];
}

}  // namespace

Format format_of(Variant variant, int head_dim) {
  if (head_dim <= 64) return format_of<64>(variant);
  return head_dim <= 128 ? format_of<128>(variant) : format_of<256>(variant);
}

std::string code_object_of(int target, const std::string& unit) {
  const std::string number = std::to_string(target);
  if (vendor_of(target) == Vendor::kAmd) return "gfx" + number + "_" + unit + ".co";
  if (target == Variant::kPtx) return "ptx_" + unit + ".ptx";
  return "sm" + number + "_" + unit + ".cubin";
}

}  // namespace sageattn
