// Loading code objects and launching their kernels, through the GPU driver that torch has loaded.
#pragma once
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace sageattn {

enum class Vendor { kNvidia, kAmd };

struct Kernel {
  void* function;
  int threads;                   // its launch bound
  int shared_bytes;              // dynamic
  bool may_start_early = false;  // while the one before it ends: it then waits for that itself
};

// A 16-bit tensor, from its contiguous dimension outwards, and the box that one copy takes.
struct TensorBoxes {
  const void* data;
  uint64_t sizes[4], byte_strides[3];
  uint32_t box[4];
};

// One GPU. Thread-safe; failures throw std::runtime_error.
class Gpu {
 public:
  static Gpu& at(Vendor vendor, int index);
  virtual ~Gpu() = default;

  int multiprocessors() const { return multiprocessors_; }
  int most_shared_bytes() const { return shared_bytes_; }  // of one thread block

  int driver_version() const { return version_; }

  // Finds a kernel in a file beside this library.
  virtual Kernel load(const std::string& file, const std::string& name, int shared_bytes) = 0;

  // Queues the kernel on torch's current stream for this GPU.
  virtual void launch(const Kernel& kernel, int blocks, const void* params) const = 0;

  // Writes the 128 bytes by which Hopper's TMA knows a tensor. False if it cannot read that one.
  virtual bool map_tensor(const TensorBoxes&, void*) const { return false; }

 protected:
  void* module(const std::string& file);  // loaded once

  int multiprocessors_, shared_bytes_, version_;

 private:
  virtual void* load_module(const std::string& file, std::string image) = 0;

  std::mutex mutex_;
  std::map<std::string, void*> modules_;
};

std::unique_ptr<Gpu> open_nvidia_gpu(int index);
std::unique_ptr<Gpu> open_amd_gpu(int index);

}  // namespace sageattn
