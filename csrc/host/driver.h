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

  int multiprocessors() const { return multiprocessors_; }
  int most_shared_bytes() const { return shared_bytes_; }  // of one thread block

  // Finds a kernel in a file beside this library.
  Kernel load(const std::string& file, const std::string& name, int shared_bytes);

  // Queues the kernel on torch's current stream for this GPU.
  void launch(const Kernel& kernel, int blocks, const void* params) const;

 private:
  explicit Gpu(int index);
  void* module(const std::string& file);

  int index_, multiprocessors_, shared_bytes_;
  void* context_;
};

}  // namespace sageattn
