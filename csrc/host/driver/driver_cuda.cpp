// NVIDIA's GPUs, through the CUDA driver.
#include "host/driver/driver.h"
#include "host/driver/library.h"

namespace sageattn {
namespace {

constexpr char kUpdateDriver[] = "install a current NVIDIA driver";

// The driver's CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct Launch {
  int grid[3], block[3], shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  int attribute_count;
};

struct Cuda {
  static const Library& library() {
    static const Library driver(os::kCudaDriver, os::open_library, kUpdateDriver);
    return driver;
  }
  static Library torch() {
    return {os::kTorchCuda, os::loaded_library, "install a CUDA build of torch"};
  }
  static std::string describe(int status) {
    const char* text = nullptr;
    library().function<int(int, const char**)>("cuGetErrorString")(status, &text);
    return text ? text : "error " + std::to_string(status);
  }

  template <class... Arguments>
  using Call = CheckedCall<Cuda, Arguments...>;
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
  Call<const Launch*, void*, const void**, void**> launch{"cuLaunchKernelEx"};
};

// The driver's numbers for these attributes and errors.
enum { kMultiprocessors = 16, kMostSharedBytes = 97 };
enum { kMostThreads = 0, kMostDynamicSharedBytes = 8 };
enum { kProgrammaticStreamSerialization = 6 };
enum { kUint16 = 1, kNoInterleave = 0, kSwizzle128 = 3, kL2Promotion128 = 2, kFillZeros = 0 };
enum { kInvalidImage = 200, kNoBinaryForGpu = 209, kInvalidPtx = 218, kPtxTooNew = 222 };

const Cuda& cuda() {
  static const Cuda functions;
  return functions;
}

// A new thread has no context, and the caller's may be another GPU's.
class ContextScope {
 public:
  explicit ContextScope(void* context) { cuda().push_context(context); }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    void* popped;
    cuda().pop_context.unchecked(&popped);
  }
};

class NvidiaGpu : public Gpu {
 public:
  explicit NvidiaGpu(int index) : index_(index) {
    int device;
    cuda().version(&version_);
    cuda().device(&device, index);
    cuda().device_attribute(&multiprocessors_, kMultiprocessors, device);
    cuda().device_attribute(&shared_bytes_, kMostSharedBytes, device);
    cuda().primary_context(&context_, device);
  }

  Kernel load(const std::string& file, const std::string& name, int shared_bytes) override {
    const ContextScope scope(context_);
    Kernel kernel = {nullptr, 0, shared_bytes};
    cuda().function(&kernel.function, module(file), name.c_str());
    cuda().function_attribute(&kernel.threads, kMostThreads, kernel.function);
    cuda().set_function_attribute(kernel.function, kMostDynamicSharedBytes, kernel.shared_bytes);
    return kernel;
  }

  void launch(const Kernel& kernel, int blocks, const void* params) const override {
    const ContextScope scope(context_);
    // Graphs capture an early start from CUDA 12.3 on.
    const bool starts_early = kernel.may_start_early && version_ >= 12030;
    const LaunchAttribute early = {kProgrammaticStreamSerialization, {1}};
    const Launch launch = {{blocks, 1, 1},
                           {kernel.threads, 1, 1},
                           kernel.shared_bytes,
                           current_stream<Cuda>(index_),
                           &early,
                           starts_early};
    cuda().launch(&launch, kernel.function, &params, nullptr);
  }

  bool map_tensor(const TensorBoxes& tensor, void* map) const override {
    // Looked up late: a driver too old to have it must first fail to load our kernels, and say why.
    static const auto encode =
        Cuda::library()
            .function<int(void*, int, uint32_t, const void*, const uint64_t*, const uint64_t*,
                          const uint32_t*, const uint32_t*, int, int, int, int)>(
                "cuTensorMapEncodeTiled");
    const ContextScope scope(context_);
    const uint32_t steps[] = {1, 1, 1, 1};
    return encode(map, kUint16, 4, tensor.data, tensor.sizes, tensor.byte_strides, tensor.box,
                  steps, kNoInterleave, kSwizzle128, kL2Promotion128, kFillZeros) == 0;
  }

 private:
  // This is where a driver older than our compiler shows itself.
  void* load_module(const std::string& file, std::string image) override {
    void* module;
    const int status = cuda().load_module.unchecked(&module, image.data());
    if (status == 0) return module;
    std::string message = "cannot load " + file + ": " + Cuda::describe(status);
    if (status == kInvalidImage || status == kNoBinaryForGpu || status == kInvalidPtx ||
        status == kPtxTooNew) {
      message += ". The driver supports CUDA " + std::to_string(version_ / 1000) + "." +
                 std::to_string(version_ % 1000 / 10) + "; " + kUpdateDriver;
    }
    throw std::runtime_error(message);
  }

  int index_;
  void* context_;
};

}  // namespace

std::unique_ptr<Gpu> open_nvidia_gpu(int index) { return std::make_unique<NvidiaGpu>(index); }

}  // namespace sageattn
