// The three memories. Each checks bounds, and keeps a byte of poison beside each byte it holds.
#pragma once
#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

#include "fault.h"

namespace rdna {

// Where an access lands. `poison` is null in memory that is defined throughout.
struct Bytes {
  uint8_t *data, *poison;
};

enum class Access { kRead, kWrite, kAtomic };

// The buffers of the host that a kernel may touch. Device addresses are host addresses.
class GlobalMemory {
 public:
  enum Use { kInput, kOutput, kInputAndOutput };  // an output is poison until it is written

  void add(void* data, uint64_t size, Use use);
  void remove(const void* data);

  // A store that is in flight at a barrier is not ordered by it, so no other wave of the workgroup
  // may touch its bytes. The compiler does leave such stores, at the end of a loop's body.
  void mark_unordered(uint64_t address, int size, int wave);
  void require_ordered(uint64_t address, int size, int wave) const;
  void start_workgroup() { unordered_.clear(); }

  Bytes at(uint64_t address, int size, Access access) {
    if (recent_ >= buffers_.size() || !buffers_[recent_].allows(address, size, access)) {
      recent_ = find(address, size, access);
    }
    Buffer& buffer = buffers_[recent_];
    return {reinterpret_cast<uint8_t*>(address),
            buffer.use == kOutput ? &buffer.poison[address - buffer.first] : nullptr};
  }

 private:
  struct Buffer {
    uint64_t first, size;
    Use use;
    std::vector<uint8_t> poison;

    bool allows(uint64_t address, uint64_t bytes, Access access) const {
      return bytes <= size && address - first <= size - bytes &&
             (access == Access::kRead || use != kInput);
    }
  };

  size_t find(uint64_t address, int size, Access access) const;

  std::vector<Buffer> buffers_;
  size_t recent_ = 0;
  std::map<uint64_t, int> unordered_;  // the wave that stored each byte
};

// Memory that starts as poison: a workgroup's LDS, or a lane's scratch.
class LocalMemory {
 public:
  LocalMemory() = default;
  LocalMemory(const char* name, uint32_t size) : name_(name), data_(size, 0xff), poison_(data_) {}

  Bytes at(uint32_t address, int size) {
    if (uint64_t(address) + size > data_.size()) refuse(address, size);
    return {&data_[address], &poison_[address]};
  }

 private:
  [[noreturn]] void refuse(uint32_t address, int size) const;

  const char* name_ = "";
  std::vector<uint8_t> data_, poison_;
};

// Between two barriers, a byte that one wave writes belongs to that wave alone. So a race is found
// in whatever order the waves run. Only atomics may share a byte that they change.
class Lds {
 public:
  explicit Lds(uint32_t size) : memory_("LDS", size), writers_(size), users_(size) {}

  template <int kSize>
  Bytes at(uint32_t address, Access access, int wave) {
    const Bytes bytes = memory_.at(address, kSize);
    const uint32_t self = 1u << wave;
    uint32_t *writers = &writers_[address], *users = &users_[address];
    const bool is_plain = access != Access::kAtomic, writes = access != Access::kRead;
    uint32_t rivals = 0;
    for (int i = 0; i < kSize; ++i) rivals |= (is_plain ? writers[i] : 0) | (writes ? users[i] : 0);
    if (rivals & ~self) report_race(address, rivals & ~self);
    for (int i = 0; i < kSize; ++i) {
      users[i] |= is_plain ? self : 0;
      writers[i] |= writes ? self : 0;
    }
    return bytes;
  }

  void pass_barrier();

 private:
  [[noreturn]] static void report_race(uint32_t address, uint32_t waves);

  LocalMemory memory_;
  // For each byte, a mask of waves. An atomic counts as a writer, and not as a user.
  std::vector<uint32_t> writers_, users_;
};

}  // namespace rdna
