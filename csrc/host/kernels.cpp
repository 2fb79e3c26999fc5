#include "host/kernels.h"

#include <map>
#include <mutex>
#include <tuple>

namespace sageattn {

const Kernels& kernels_for(Gpu& gpu, Variant variant, const Format& format) {
  static std::mutex mutex;
  static std::map<std::tuple<Gpu*, int, RecipeId, int>, Kernels> loaded;
  const std::lock_guard lock(mutex);
  const std::tuple key(&gpu, variant.target, variant.recipe, format.dim);
  if (const auto known = loaded.find(key); known != loaded.end()) return known->second;
  const std::string file = code_object_of(variant, format), recipe = format.recipe_name;
  const auto load = [&](const std::string& name, int shared_bytes = 0) {
    return gpu.load(file, "sageattn_" + name, shared_bytes);
  };
  const int attend_bytes = format.is_persistent ? gpu.most_shared_bytes() : format.shared_bytes;
  Kernels kernels = {};
  kernels.find_sequences = load("find_sequences");
  kernels.clear_live_keys = load("clear_live_keys");
  kernels.find_mask_peaks = load("find_mask_peaks");
  kernels.classify_mask = load("classify_mask");
  kernels.pack = load("pack_" + recipe);
  kernels.attend = load("attend_" + recipe, attend_bytes);
  if (!format.is_exact) {
    kernels.statistics = load("statistics"), kernels.queries = load("queries_" + recipe);
    kernels.sketch = load("sketch"), kernels.split = load("split"), kernels.pool = load("pool");
    kernels.score = load("score_" + recipe), kernels.select = load("select");
  }
  return loaded[key] = kernels;
}

}  // namespace sageattn
