// A decoded kernel, and its launches.
#pragma once
#include "code_object.h"
#include "decoders.h"

namespace rdna {

constexpr uint32_t kMostLdsBytes = 64 << 10;

struct Launch {
  std::array<uint32_t, 3> blocks;
  uint32_t threads, dynamic_lds_bytes;
  void** arguments;  // a pointer to each
};

class Kernel {
 public:
  // Fails if any instruction is unknown, whether or not a launch would reach it.
  Kernel(CodeObject& code, const std::string& name, const std::string& objdump);

  uint32_t most_threads() const { return metadata_[".max_flat_workgroup_size"].number; }
  const KernelDescriptor& descriptor() const { return descriptor_; }

  // Runs workgroups one after the other, and each wave from one barrier to the next.
  void run(const Launch& launch, GlobalMemory& global);

  // "NAME\tCOUNT\tTEXT" for each instruction that waves have executed since the last call.
  std::string take_profile();

 private:
  struct Instruction {
    Step step;
    int bytes = 0;
    uint64_t executions = 0;
    std::string text;
  };
  using Block = std::array<uint32_t, 3>;

  void decode(const std::vector<Line>& lines);
  std::vector<uint8_t> kernarg_of(const Launch& launch) const;
  void start(Wave& wave, const Launch& launch, Block block, const void* kernarg) const;
  void run_block(const Launch& launch, Block block, const void* kernarg, GlobalMemory& global);
  void run_to_barrier(Wave& wave, uint64_t& budget);

  std::string name_;
  std::vector<uint8_t>& image_;
  const Metadata& metadata_;
  KernelDescriptor descriptor_;
  Generation generation_;
  uint64_t entry_;                    // its offset in the image
  std::vector<Instruction> program_;  // one for each word from there
};

}  // namespace rdna
