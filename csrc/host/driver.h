// Loading code objects and launching their kernels, through the GPU driver that torch has loaded.
#pragma once
#include <cstdint>
#include <string>

namespace sageattn {

struct Kernel {
  void* function;
  int threads;       // its launch bound
  int shared_bytes;  // dynamic
};

// One GPU. Thread-safe; failures throw std::runtime_error.
class Gpu {
 public:
  static Gpu& at(int index);

  const std::string& target() const { return target_; }  // as code objects are named: "sm90"
  int multiprocessors() const { return multiprocessors_; }

  // Finds a kernel in a file beside this library. A `resident` kernel has a multiprocessor to
  // itself, and gets all of its shared memory.
  Kernel load(const std::string& file, const std::string& name, bool resident);

  // Queues the kernel on torch's current stream for this GPU.
  void launch(const Kernel& kernel, int blocks, const void* params) const;

 private:
  explicit Gpu(int index);
  void* module(const std::string& file);

  int index_, multiprocessors_, shared_bytes_;
  void* context_;
  std::string target_;
};

}  // namespace sageattn
