#include "host/launch/kernels.h"

#include <map>
#include <mutex>
#include <tuple>

#include "abi/decode_params.h"
#include "abi/tiling.h"

namespace sageattn {
namespace {

// Each `load`, being a type of its own, has its own table.
template <class Key, class Load>
const auto& loaded_once(const Key& key, Load load) {
  static std::mutex mutex;
  static std::map<Key, decltype(load())> loaded;
  const std::lock_guard lock(mutex);
  const auto known = loaded.find(key);
  return known != loaded.end() ? known->second : loaded[key] = load();
}

Kernel load_kernel(Gpu& gpu, int target, const std::string& unit, const std::string& name,
                   int shared_bytes) {
  Kernel kernel = gpu.load(code_object_of(target, unit), "sageattn_" + name, shared_bytes);
  kernel.may_start_early = starts_early(target);
  return kernel;
}

Kernels load_kernels(Gpu& gpu, int target, const Format& format) {
  const std::string unit = "d" + std::to_string(format.dim);
  const std::string recipe = format.recipe_name;
  const auto load = [&](const std::string& name, int shared_bytes = 0) {
    return load_kernel(gpu, target, unit, name, shared_bytes);
  };
  const int attend_bytes =
      format.shared_bytes == kAllSharedBytes ? gpu.most_shared_bytes() : format.shared_bytes;
  Kernels kernels = {};
  kernels.find_sequences = load("find_sequences");
  kernels.clear = load("clear");
  kernels.find_mask_peaks = load("find_mask_peaks");
  kernels.classify_mask = load("classify_mask");
  kernels.classify_blocks = load("classify_blocks");
  kernels.attend = load("attend_" + recipe, attend_bytes);
  if (format.is_persistent) kernels.merge_parts = load("merge_" + recipe);
  if (format.has_few_keys_kernel) {
    kernels.attend_few_keys = load("attend_" + recipe + "_few_keys", attend_bytes);
  }
  if (!format.is_exact) {
    kernels.pack = load("pack_" + recipe);
    kernels.statistics = load("statistics");
    const std::string keys = format.key_type == Number::kInt8 ? "int8" : "e4m3";
    kernels.queries = load("queries_" + (format.value_type == Number::kE4m3 ? recipe : keys));
    kernels.project = load("project"), kernels.sketch = load("sketch");
    kernels.split = load("split"), kernels.pool = load("pool");
    kernels.score = load("score_" + keys), kernels.scout = load("scout_" + keys);
    kernels.rank = load("rank"), kernels.probe = load("probe_" + keys);
    kernels.judge = load("judge"), kernels.choose = load("choose");
  }
  return kernels;
}

DecodeKernels load_decode_kernels(Gpu& gpu, int target) {
  const auto load = [&](const std::string& name, int shared_bytes = 0) {
    return load_kernel(gpu, target, "decode", name, shared_bytes);
  };
  DecodeKernels kernels = {{},
                           load("merge"),
                           load("merge_splits"),
                           load("merge_wide_splits"),
                           load("mend_rows"),
                           load("edit"),
                           load("narrow"),
                           load("widen"),
                           load("survey"),
                           load("vouch")};
  int kind = 0;
  for (const std::string name : {"decode_float16_d", "decode_bfloat16_d", "decode_bytes_d"}) {
    Kernel* next = kernels.decode[kind++];
    for (const int dim : {64, 128, 512}) {
      const bool is_static = vendor_of(target) == Vendor::kAmd;
      *next++ = load(name + std::to_string(dim), is_static ? 0 : decode_shared_bytes(dim));
    }
  }
  return kernels;
}

}  // namespace

const Kernels& kernels_for(Gpu& gpu, Variant variant, const Format& format) {
  return loaded_once(std::tuple(&gpu, variant.target, variant.recipe, format.dim),
                     [&] { return load_kernels(gpu, variant.target, format); });
}

const DecodeKernels& decode_kernels_for(Gpu& gpu, int target) {
  return loaded_once(std::tuple(&gpu, target), [&] { return load_decode_kernels(gpu, target); });
}

}  // namespace sageattn
