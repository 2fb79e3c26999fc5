#include "host/driver.h"

#include <dlfcn.h>

#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <stdexcept>

namespace sageattn {
namespace {

// Nothing here is linked: the library must load where there is no GPU and no CUDA torch.
class Library {
 public:
  Library(const char* name, int flags) : name_(name), handle_(dlopen(name, RTLD_LAZY | flags)) {
    if (!handle_) throw std::runtime_error("cannot open " + name_ + "; is this a CUDA torch?");
  }
  void* symbol(const char* name) const {
    if (void* address = dlsym(handle_, name)) return address;
    throw std::runtime_error(name_ + " has no " + name + "; it needs an update");
  }

 private:
  std::string name_;
  void* handle_;
};

const Library& cuda() {
  static const Library library("libcuda.so.1", 0);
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

// The driver's numbers for these attributes.
enum { kMultiprocessors = 16, kMostSharedBytes = 97 };
enum { kMostThreads = 0, kMostDynamicSharedBytes = 8 };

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
      Library("libtorch_cuda.so", RTLD_NOLOAD).symbol("aoti_torch_get_current_cuda_stream"));
  void* stream;
  if (get(index, &stream) != 0) throw std::runtime_error("cannot get torch's current stream");
  return stream;
}

std::string read_beside_library(const std::string& file) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(&read_beside_library), &self);
  const std::string library = self.dli_fname;
  const std::string path = library.substr(0, library.rfind('/') + 1) + file;
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw std::runtime_error("this build has no kernels for this GPU: missing " + path);
  return {std::istreambuf_iterator<char>(stream), {}};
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
  if (!module) driver().load_module(&module, read_beside_library(file).data());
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
