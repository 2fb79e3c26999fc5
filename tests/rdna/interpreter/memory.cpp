#include "memory.h"

#include <algorithm>
#include <bit>

namespace rdna {
namespace {

std::string describe(int size, int64_t offset, uint64_t capacity) {
  return std::to_string(size) + " bytes at offset " + std::to_string(offset) + " of " +
         std::to_string(capacity);
}

}  // namespace

void GlobalMemory::add(void* data, uint64_t size, Use use) {
  buffers_.push_back({reinterpret_cast<uint64_t>(data), size, use,
                      std::vector<uint8_t>(use == kOutput ? size : 0, 0xff)});
}

void GlobalMemory::remove(const void* data) {
  const auto known = std::ranges::find(buffers_, reinterpret_cast<uint64_t>(data), &Buffer::first);
  if (known != buffers_.end()) buffers_.erase(known);
}

void GlobalMemory::mark_unordered(uint64_t address, int size, int wave) {
  for (int i = 0; i < size; ++i) unordered_[address + i] = wave;
}

void GlobalMemory::require_ordered(uint64_t address, int size, int wave) const {
  auto byte = unordered_.lower_bound(address);
  for (; byte != unordered_.end() && byte->first < address + size; ++byte) {
    require(byte->second == wave, "missing wait: another wave's store was in flight at a barrier");
  }
}

size_t GlobalMemory::find(uint64_t address, int size, Access access) const {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].allows(address, size, access)) return i;
  }
  const Buffer& nearest = *std::ranges::min_element(buffers_, {}, [&](const Buffer& buffer) {
    return address < buffer.first ? buffer.first - address
                                  : address - std::min(address, buffer.first + buffer.size - 1);
  });
  require(!nearest.allows(address, size, Access::kRead), "write to a read-only buffer");
  fail("out of bounds in global memory: " + describe(size, address - nearest.first, nearest.size) +
       ", in the nearest buffer");
}

void LocalMemory::refuse(uint32_t address, int size) const {
  fail(std::string("out of bounds in ") + name_ + ": " + describe(size, address, data_.size()));
}

void Lds::pass_barrier() {
  std::ranges::fill(writers_, 0);
  std::ranges::fill(users_, 0);
}

void Lds::report_race(uint32_t address, uint32_t waves) {
  fail("LDS race with wave " + std::to_string(std::countr_zero(waves)) + " at offset " +
       std::to_string(address));
}

}  // namespace rdna
