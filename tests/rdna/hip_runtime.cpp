// A stand-in for ROCm torch's libtorch_hip.so and the HIP runtime behind it. A launch runs at once,
// in the interpreter, on the host's memory. hipGetErrorString says what the interpreter refused.
#include <list>
#include <mutex>
#include <utility>

#include "interpreter/kernel.h"

namespace {

using namespace rdna;

// HIP's numbers.
enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidConfiguration = 9,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailure = 719,
};
enum { kMultiprocessorCount = 63, kMaxSharedMemoryPerBlock = 74, kWarpSize = 87 };
enum { kMaxThreadsPerBlock = 0, kSharedSizeBytes = 1, kLocalSizeBytes = 3 };

constexpr int kMultiprocessors = 8;

// Its address serves as the handle of its default stream.
struct Device {
  std::string target;
  void* last_stream = nullptr;  // of a launch
};

struct Function {
  int device;
  Kernel kernel;
};

struct Module {
  int device;
  CodeObject code;
  std::map<std::string, Function> functions;
};

std::mutex mutex;
std::string objdump;
std::map<int, Device> devices;
std::list<Module> modules;
GlobalMemory memory;
thread_local int current_device = 0;
thread_local std::map<int, void*> chosen_streams;  // torch too keeps one for each thread and device
thread_local std::string last_error;
thread_local Status last_status = kSuccess;

struct Refusal {
  Status status;
  std::string why;
};

void check(bool holds, Status status, const std::string& why) {
  if (!holds) throw Refusal{status, why};
}

Device& device_at(int index) {
  check(devices.contains(index), kInvalidDevice, "invalid device ordinal");
  return devices.at(index);
}

void* current_stream(int index) {
  Device& device = device_at(index);
  return chosen_streams[index] ? chosen_streams[index] : &device;
}

int attribute_of(const std::map<int, uint32_t>& attributes, int which) {
  check(attributes.contains(which), kInvalidValue, "unknown attribute " + std::to_string(which));
  return attributes.at(which);
}

// Serialises a call, and turns what it throws into a status.
template <class Body>
int call(Body body, Status of_fault = kInvalidValue) {
  const std::lock_guard lock(mutex);
  try {
    body();
    return kSuccess;
  } catch (const Refusal& refusal) {
    last_error = refusal.why;
    return last_status = refusal.status;
  } catch (const std::exception& fault) {
    last_error = fault.what();
    return last_status = of_fault;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* hipGetErrorString(int status) { return status ? last_error.c_str() : "no error"; }

int hipGetLastError() { return std::exchange(last_status, kSuccess); }

int hipGetDeviceCount(int* count) {
  return call([&] { *count = devices.size(); });
}
int hipDeviceGet(int* device, int index) {
  return call([&] { device_at(index), *device = index; });
}
int hipDriverGetVersion(int* version) {
  return call([&] { *version = 70200000; });
}
int hipGetDevice(int* index) {
  return call([&] { *index = current_device; });
}
int hipSetDevice(int index) {
  return call([&] { device_at(index), current_device = index; });
}
int hipDeviceGetAttribute(int* value, int which, int index) {
  return call([&] {
    device_at(index);
    *value = attribute_of({{kMultiprocessorCount, kMultiprocessors},
                           {kMaxSharedMemoryPerBlock, kMostLdsBytes},
                           {kWarpSize, kLanes}},
                          which);
  });
}

int hipModuleLoadData(Module** module, const void* elf) {
  const auto load = [&] {
    CodeObject code(elf);
    const std::string& target = device_at(current_device).target;
    check(code.target() == target, kNoBinaryForGpu,
          "code for " + code.target() + " on a " + target);
    *module = &modules.emplace_back(current_device, std::move(code));
  };
  return call(load, kInvalidImage);
}
int hipModuleUnload(Module* module) {
  return call([&] { modules.remove_if([&](const Module& other) { return &other == module; }); });
}
int hipModuleGetFunction(Function** function, Module* module, const char* name) {
  const auto decode = [&] {
    check(module->code.kernel(name), kNotFound, std::string("no kernel named ") + name);
    if (!module->functions.contains(name)) {
      module->functions.emplace(name, Function{module->device, {module->code, name, objdump}});
    }
    *function = &module->functions.at(name);
  };
  return call(decode, kInvalidImage);
}
int hipFuncGetAttribute(int* value, int which, Function* function) {
  return call([&] {
    const Kernel& kernel = function->kernel;
    *value = attribute_of({{kMaxThreadsPerBlock, kernel.most_threads()},
                           {kSharedSizeBytes, kernel.descriptor().lds_bytes},
                           {kLocalSizeBytes, kernel.descriptor().scratch_bytes}},
                          which);
  });
}

int hipModuleLaunchKernel(Function* function, unsigned blocks_x, unsigned blocks_y,
                          unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                          unsigned threads_z, unsigned lds_bytes, void* stream, void** arguments,
                          void** extra) {
  const auto launch = [&] {
    Kernel& kernel = function->kernel;
    check(function->device == current_device, kInvalidHandle, "the kernel is another device's");
    check(stream == current_stream(current_device), kInvalidHandle, "not torch's current stream");
    device_at(current_device).last_stream = stream;
    check(!extra && threads_y == 1 && threads_z == 1, kInvalidValue,
          "only blocks of one dimension and arguments by pointer are modelled");
    // HIP counts a grid in threads, with 32 bits.
    check(blocks_x && blocks_y && blocks_z && threads_x && threads_x <= kernel.most_threads() &&
              uint64_t(blocks_x) * threads_x <= UINT32_MAX &&
              uint64_t(kernel.descriptor().lds_bytes) + lds_bytes <= kMostLdsBytes,
          kInvalidConfiguration, "invalid configuration argument");
    kernel.run({{blocks_x, blocks_y, blocks_z}, threads_x, lds_bytes, arguments}, memory);
  };
  return call(launch, kLaunchFailure);
}

int32_t aoti_torch_get_current_cuda_stream(int32_t index, void** stream) {
  return call([&] { *stream = current_stream(index); });
}

// The rest is for tests.

int rdna_set_disassembler(const char* path) {
  return call([&] { objdump = path; });
}
int rdna_add_device(const char* target) {
  return call([&] { devices.emplace(devices.size(), Device{target}); });
}
// Null stands for the default stream.
int rdna_set_stream(int index, void* stream) {
  return call([&] { device_at(index), chosen_streams[index] = stream; });
}
int rdna_last_stream(int index, void** stream) {
  return call([&] { *stream = device_at(index).last_stream; });
}
int rdna_map(void* data, uint64_t bytes, GlobalMemory::Use use) {
  return call([&] { memory.add(data, bytes, use); });
}
int rdna_unmap(void* data) {
  return call([&] { memory.remove(data); });
}
int rdna_take_profile(const char** text) {
  return call([&] {
    thread_local std::string profile;
    profile.clear();
    for (Module& module : modules) {
      for (auto& [name, function] : module.functions) profile += function.kernel.take_profile();
    }
    *text = profile.c_str();
  });
}

}  // extern "C"
#pragma GCC visibility pop
