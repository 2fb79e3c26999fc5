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
  const Kernels kernels = {load("find_sequences"),
                           load("clear_live_keys"),
                           load("find_mask_peaks"),
                           load("classify_mask"),
                           load("statistics"),
                           load("pack_" + recipe),
                           load("queries_" + recipe),
                           load("attend_" + recipe, attend_bytes),
                           load("sketch"),
                           load("split"),
                           load("pool"),
                           load("score_" + recipe),
                           load("select")};
  return loaded[key] = kernels;
}

}  // namespace sageattn
