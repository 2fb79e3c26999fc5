// Stands in for the CUDA driver, and for the part of a CUDA torch that names the current stream.
// It runs no kernel: it refuses what a driver would refuse, and logs each launch as JSON.
#include <algorithm>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

#include "abi/params.h"

namespace {

enum { kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201, kNotFound = 500 };
constexpr int kMultiprocessors = 100, kSharedBytes = 200'000, kThreads = 256;

struct Context {
  int gpu;
} contexts[64];

struct Launch {
  int grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes;
  void *stream, *attributes;
  int attribute_count;
};

struct Module {
  Context* context;
  std::string image;
};

struct Function {
  Module* module;
  std::string name;
  int most_shared_bytes;
};

std::vector<Context*> context_stack;
std::ostringstream launches;
int load_status = kSuccess;

template <class Field>
uint64_t read(const char* address) {
  Field field;
  std::memcpy(&field, address, sizeof(field));
  return field;
}

bool is_fatbin(const char* image) { return read<uint32_t>(image) == 0xba55ed50; }

// A fatbin's header has its size, and an ELF file ends with its table of segments or of sections.
size_t size_of(const char* image) {
  if (is_fatbin(image)) return read<uint16_t>(image + 6) + read<uint64_t>(image + 8);
  const auto table_end = [&](int offset, int entry_bytes, int entries) {
    return read<uint64_t>(image + offset) +
           read<uint16_t>(image + entry_bytes) * read<uint16_t>(image + entries);
  };
  return std::max(table_end(32, 54, 56), table_end(40, 58, 60));
}

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

void log(const char* name, const sageattn::Tensor& tensor) {
  launches << ", \"" << name << "\": [" << address(tensor.data) << ", " << tensor.rows << ", "
           << tensor.channels << ", " << tensor.batch_stride << ", " << tensor.head_stride << ", "
           << tensor.row_stride << "]";
}

}  // namespace

extern "C" {

void mock_set_load_status(int status) { load_status = status; }

int mock_pushed_contexts() { return context_stack.size(); }

const char* mock_take_launches() {
  static std::string taken;
  taken = launches.str();
  launches.str("");
  return taken.c_str();
}

// Wider than a Windows `long`.
int aoti_torch_get_current_cuda_stream(int gpu, uint64_t* stream) {
  *stream = (uint64_t{1} << 40) + gpu;
  return kSuccess;
}

int cuDriverGetVersion(int* version) {
  *version = 11080;
  return kSuccess;
}

int cuGetErrorString(int status, const char** text) {
  *text = status == 200 ? "device kernel image is invalid" : nullptr;
  return *text ? kSuccess : kInvalidValue;
}

int cuDeviceGet(int* device, int gpu) {
  *device = gpu;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 16 ? kMultiprocessors : kSharedBytes;
  return attribute == 16 || attribute == 97 ? kSuccess : kInvalidValue;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  *context = &(contexts[device] = {device});
  return kSuccess;
}

int cuCtxPushCurrent_v2(Context* context) {
  context_stack.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(Context** context) {
  if (context_stack.empty()) return kInvalidContext;
  *context = context_stack.back();
  context_stack.pop_back();
  return kSuccess;
}

int cuModuleLoadData(Module** module, const char* image) {
  if (context_stack.empty()) return kInvalidContext;
  *module = new Module{context_stack.back(), {image, size_of(image)}};
  return load_status;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  *function = new Function{module, name, 48 << 10};
  if (is_fatbin(module->image.data())) return kSuccess;  // whose names are compressed
  return module->image.find(name) == std::string::npos ? kNotFound : kSuccess;
}

int cuFuncGetAttribute(int* value, int attribute, Function*) {
  *value = kThreads;
  return attribute == 0 ? kSuccess : kInvalidValue;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  function->most_shared_bytes = value;
  return attribute == 8 && value <= kSharedBytes ? kSuccess : kInvalidValue;
}

int cuTensorMapEncodeTiled() { return context_stack.empty() ? kInvalidContext : kSuccess; }

int cuLaunchKernelEx(const Launch* launch, Function* function, void** arguments, void** extra) {
  const auto [grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, attributes,
              attribute_count] = *launch;
  if (attribute_count != 0) return kInvalidValue;  // a driver this old cannot capture early starts
  if (!function) return kInvalidValue;
  const Module& module = *function->module;
  if (context_stack.empty() || context_stack.back() != module.context) return kInvalidContext;
  if (std::min({grid_x, grid_y, grid_z}) < 1 || block_x * block_y * block_z != kThreads ||
      shared_bytes > function->most_shared_bytes || extra) {
    return kInvalidValue;
  }
  const auto& params = *static_cast<const sageattn::Params*>(arguments[0]);
  launches << "{\"kernel\": \"" << function->name << "\", \"gpu\": " << module.context->gpu
           << ", \"stream\": " << address(stream) << ", \"scale\": " << params.scale
           << ", \"lse\": " << address(params.lse) << ", \"image\": ["
           << address(module.image.data()) << ", " << module.image.size() << "]";
  log("q", params.q);
  log("k", params.k);
  log("v", params.v);
  log("out", params.out);
  launches << "}\n";
  return kSuccess;
}
}
