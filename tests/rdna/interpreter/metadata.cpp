#include "metadata.h"

#include "fault.h"

namespace rdna {

Metadata::Metadata(const uint8_t*& next) {
  const auto big_endian = [&](int bytes) {
    uint64_t x = 0;
    while (bytes--) x = x << 8 | *next++;
    return x;
  };
  const auto read_items = [&](uint64_t count) {
    while (count--) items.emplace_back(next);
  };
  const auto read_text = [&](uint64_t size) {
    text.assign(next, next + size);
    next += size;
  };
  switch (const int tag = *next++; tag) {
    case 0x00 ... 0x7f:
      number = tag;
      break;
    case 0x80 ... 0x8f:
      read_items(2 * (tag - 0x80));
      break;
    case 0x90 ... 0x9f:
      read_items(tag - 0x90);
      break;
    case 0xa0 ... 0xbf:
      read_text(tag - 0xa0);
      break;
    case 0xc2 ... 0xc3:
      number = tag - 0xc2;
      break;
    case 0xcc ... 0xcf:
      number = big_endian(1 << (tag - 0xcc));
      break;
    case 0xd9 ... 0xdb:
      read_text(big_endian(1 << (tag - 0xd9)));
      break;
    case 0xdc ... 0xdd:
      read_items(big_endian(2 << (tag - 0xdc)));
      break;
    case 0xde ... 0xdf:
      read_items(2 * big_endian(2 << (tag - 0xde)));
      break;
    default:
      fail("unknown MessagePack tag " + std::to_string(tag));
  }
}

const Metadata* Metadata::find(const std::string& key) const {
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (items[i].text == key) return &items[i + 1];
  }
  return nullptr;
}

const Metadata& Metadata::operator[](const std::string& key) const {
  if (const Metadata* value = find(key)) return *value;
  fail("the metadata has no " + key);
}

}  // namespace rdna
