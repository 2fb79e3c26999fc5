// AMD's GPUs, through the HIP runtime that torch is linked to. It is never opened by name: that
// changes with each release, and may find a second copy that knows none of torch's streams.
#include <list>

#include "host/driver/driver.h"
#include "host/driver/library.h"

namespace sageattn {
namespace {

struct Hip {
  static const Library& torch() {
    static const Library library(os::kTorchHip, os::loaded_library,
                                 "install a ROCm build of torch");
    return library;
  }
  static const Library& library() { return torch(); }
  // HIP also keeps the error for the thread, where torch would take it for its next launch's.
  static std::string describe(int status) {
    const char* text = library().function<const char*(int)>("hipGetErrorString")(status);
    library().function<int()>("hipGetLastError")();
    return text ? text : "error " + std::to_string(status);
  }

  template <class... Arguments>
  using Call = CheckedCall<Hip, Arguments...>;
  using Size = unsigned;
  Call<int*> version{"hipDriverGetVersion"};
  Call<int*> get_device{"hipGetDevice"};
  Call<int> set_device{"hipSetDevice"};
  Call<int*, int, int> device_attribute{"hipDeviceGetAttribute"};
  Call<void**, const void*> load_module{"hipModuleLoadData"};
  Call<void**, void*, const char*> function{"hipModuleGetFunction"};
  Call<int*, int, void*> function_attribute{"hipFuncGetAttribute"};
  Call<void*, Size, Size, Size, Size, Size, Size, Size, void*, const void**, void**> launch{
      "hipModuleLaunchKernel"};
};

// HIP's numbers for these attributes.
enum { kMultiprocessors = 63, kMostSharedBytes = 74 };
enum { kMostThreads = 0 };

const Hip& hip() {
  static const Hip functions;
  return functions;
}

// Modules and launches belong to the thread's current device, which may be another.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : index_(index) {
    hip().get_device(&callers_);
    if (callers_ != index_) hip().set_device(index_);
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (callers_ != index_) hip().set_device.unchecked(callers_);
  }

 private:
  int index_, callers_;
};

class AmdGpu : public Gpu {
 public:
  explicit AmdGpu(int index) : index_(index) {
    hip().version(&version_);
    hip().device_attribute(&multiprocessors_, kMultiprocessors, index);
    hip().device_attribute(&shared_bytes_, kMostSharedBytes, index);
  }

  Kernel load(const std::string& file, const std::string& name, int shared_bytes) override {
    const DeviceScope scope(index_);
    Kernel kernel = {nullptr, 0, shared_bytes};
    hip().function(&kernel.function, module(file), name.c_str());
    hip().function_attribute(&kernel.threads, kMostThreads, kernel.function);
    return kernel;
  }

  void launch(const Kernel& kernel, int blocks, const void* params) const override {
    if (int64_t(blocks) * kernel.threads > UINT32_MAX) {
      throw std::runtime_error("the call needs more threads than HIP can count; split its batch");
    }
    const DeviceScope scope(index_);
    hip().launch(kernel.function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes,
                 current_stream<Hip>(index_), &params, nullptr);
  }

 private:
  void* load_module(const std::string& file, std::string image) override {
    void* module;
    const std::string& kept = images_.emplace_back(std::move(image));
    if (const int status = hip().load_module.unchecked(&module, kept.data())) {
      images_.pop_back();
      throw std::runtime_error("cannot load " + file + ": " + Hip::describe(status));
    }
    return module;
  }

  int index_;
  std::list<std::string> images_;  // HIP does not promise to copy them
};

}  // namespace

std::unique_ptr<Gpu> open_amd_gpu(int index) { return std::make_unique<AmdGpu>(index); }

}  // namespace sageattn
