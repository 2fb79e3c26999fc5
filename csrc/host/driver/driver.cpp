#include "host/driver/driver.h"

#include <fstream>
#include <iterator>
#include <stdexcept>

#include "host/driver/os.h"

namespace sageattn {
namespace {

std::string read_beside_library(const std::string& file) {
  std::ifstream stream(os::own_path().replace_filename(file), std::ios::binary);
  if (!stream) throw std::runtime_error("cannot read the kernels " + file + "; reinstall sageattn");
  return {std::istreambuf_iterator<char>(stream), {}};
}

}  // namespace

Gpu& Gpu::at(Vendor vendor, int index) {
  static std::mutex mutex;
  static std::map<std::pair<Vendor, int>, std::unique_ptr<Gpu>> gpus;
  const std::lock_guard lock(mutex);
  std::unique_ptr<Gpu>& gpu = gpus[{vendor, index}];
  if (!gpu) gpu = vendor == Vendor::kAmd ? open_amd_gpu(index) : open_nvidia_gpu(index);
  return *gpu;
}

void* Gpu::module(const std::string& file) {
  const std::lock_guard lock(mutex_);
  void*& module = modules_[file];
  if (!module) module = load_module(file, read_beside_library(file));
  return module;
}

}  // namespace sageattn
