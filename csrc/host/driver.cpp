#include "host/driver.h"

#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <stdexcept>

#include "host/os.h"

namespace sageattn {
namespace {

// Nothing here is linked: the library must load where there is no GPU and no CUDA torch.
class Library {
 public:
  Library(const char* name, void* (*open)(const char*), const char* remedy)
      : name_(name), remedy_(remedy), handle_(open(name)) {
    if (!handle_) throw std::runtime_error("cannot open " + name_ + "; " + remedy_);
  }
  void* symbol(const char* name) const {
    if (void* address = os::find_symbol(handle_, name)) return address;
    throw std::runtime_error(name_ + " has no " + name + "; " + remedy_);
  }

 private:
  std::string name_, remedy_;
  void* handle_;
};

constexpr char kUpdateDriver[] = "install a current NVIDIA driver";

const Library& cuda() {
  static const Library library(os::kCudaDriver, os::open_library, kUpdateDriver);
  return library;
}

std::string describe(int status) {
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(cuda().symbol("cuGetErrorString"))(status, &text);
  return text ? text : "error " + std::to_string(status);
}

// A driver function that throws when it fails.
template <class... Arguments>
class Call {
 public:
  explicit Call(const char* name)
      : name_(name), unchecked(reinterpret_cast<int (*)(Arguments...)>(cuda().symbol(name))) {}
  void operator()(Arguments... arguments) const {
    if (const int status = unchecked(arguments...)) {
      throw std::runtime_error(std::string(name_) + " failed: " + describe(status));
    }
  }

 private:
  const char* name_;

 public:
  int (*const unchecked)(Arguments...);
};

struct Driver {
  using Size = unsigned;
  Call<int*> version{"cuDriverGetVersion"};
  Call<int*, int> device{"cuDeviceGet"};
  Call<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Call<void**, int> primary_context{"cuDevicePrimaryCtxRetain"};
  Call<void*> push_context{"cuCtxPushCurrent_v2"};
  Call<void**> pop_context{"cuCtxPopCurrent_v2"};
  Call<void**, const void*> load_module{"cuModuleLoadData"};
  Call<void**, void*, const char*> function{"cuModuleGetFunction"};
  Call<int*, int, void*> function_attribute{"cuFuncGetAttribute"};
  Call<void*, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Call<void*, Size, Size, Size, Size, Size, Size, Size, void*, const void**, void**> launch{
      "cuLaunchKernel"};
};

// The driver's numbers for these attributes and errors.
enum { kMultiprocessors = 16, kMostSharedBytes = 97 };
enum { kMostThreads = 0, kMostDynamicSharedBytes = 8 };
enum { kInvalidImage = 200, kNoBinaryForGpu = 209, kInvalidPtx = 218, kPtxTooNew = 222 };

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// A new thread has no context, and the caller's may be another GPU's.
class ContextScope {
 public:
  explicit ContextScope(void* context) { driver().push_context(context); }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    void* popped;
    driver().pop_context.unchecked(&popped);
  }
};

void* current_stream(int index) {
  static const auto get = reinterpret_cast<int32_t (*)(int32_t, void**)>(
      Library(os::kTorchCuda, os::loaded_library, "install a CUDA build of torch")
          .symbol("aoti_torch_get_current_cuda_stream"));
  void* stream;
  if (get(index, &stream) != 0) throw std::runtime_error("cannot get torch's current stream");
  return stream;
}

std::string read_beside_library(const std::string& file) {
  std::ifstream stream(os::own_path().replace_filename(file), std::ios::binary);
  if (!stream) throw std::runtime_error("cannot read the kernels " + file + "; reinstall sageattn");
  return {std::istreambuf_iterator<char>(stream), {}};
}

// This is where a driver older than our compiler shows itself.
void* load_module(const std::string& file) {
  void* module;
  const int status = driver().load_module.unchecked(&module, read_beside_library(file).data());
  if (status == 0) return module;
  std::string message = "cannot load " + file + ": " + describe(status);
  if (status == kInvalidImage || status == kNoBinaryForGpu || status == kInvalidPtx ||
      status == kPtxTooNew) {
    int version;
    driver().version(&version);
    message += ". The driver supports CUDA " + std::to_string(version / 1000) + "." +
               std::to_string(version % 1000 / 10) + "; " + kUpdateDriver;
  }
  throw std::runtime_error(message);
}

std::mutex table_mutex;

}  // namespace

Gpu& Gpu::at(int index) {
  static std::map<int, Gpu> gpus;
  const std::lock_guard lock(table_mutex);
  const auto known = gpus.find(index);
  return (known != gpus.end() ? known : gpus.emplace(index, Gpu(index)).first)->second;
}

Gpu::Gpu(int index) : index_(index) {
  int device;
  driver().device(&device, index);
  driver().device_attribute(&multiprocessors_, kMultiprocessors, device);
  driver().device_attribute(&shared_bytes_, kMostSharedBytes, device);
  driver().primary_context(&context_, device);
}

void* Gpu::module(const std::string& file) {
  static std::map<std::pair<int, std::string>, void*> modules;
  const std::lock_guard lock(table_mutex);
  void*& module = modules[{index_, file}];
  if (!module) module = load_module(file);
  return module;
}

Kernel Gpu::load(const std::string& file, const std::string& name, int shared_bytes) {
  const ContextScope scope(context_);
  Kernel kernel = {nullptr, 0, shared_bytes};
  driver().function(&kernel.function, module(file), name.c_str());
  driver().function_attribute(&kernel.threads, kMostThreads, kernel.function);
  driver().set_function_attribute(kernel.function, kMostDynamicSharedBytes, kernel.shared_bytes);
  return kernel;
}

void Gpu::launch(const Kernel& kernel, int blocks, const void* params) const {
  const ContextScope scope(context_);
  driver().launch(kernel.function, blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes,
                  current_stream(index_), &params, nullptr);
}

}  // namespace sageattn
