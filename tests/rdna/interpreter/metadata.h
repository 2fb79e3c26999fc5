// The MessagePack document in a code object's note, as far as AMDGPU metadata uses the format.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

namespace rdna {

struct Metadata {
  // Reads one value, and moves `next` past it.
  explicit Metadata(const uint8_t*& next);

  const Metadata* find(const std::string& key) const;
  const Metadata& operator[](const std::string& key) const;

  uint64_t number = 0;
  std::string text;
  std::vector<Metadata> items;  // of an array, or a map's keys and values in turn
};

}  // namespace rdna
