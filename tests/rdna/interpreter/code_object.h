// An AMDGPU ELF file: what a loader sees of it, and its disassembly.
#pragma once
#include <map>
#include <optional>

#include "metadata.h"

namespace rdna {

// The 64 bytes that hardware starts a kernel from.
struct KernelDescriptor {
  uint32_t lds_bytes, scratch_bytes, kernarg_bytes, reserved;
  int64_t entry_offset;
  uint32_t more_reserved[5], rsrc3, rsrc1, rsrc2;
  uint16_t properties, kernarg_preload;
  uint32_t last_reserved;
};
static_assert(sizeof(KernelDescriptor) == 64);

struct Line {
  uint64_t offset;  // in the image
  int bytes;
  std::string text;
};

class CodeObject {
 public:
  explicit CodeObject(const void* elf);

  std::string target() const;  // such as "gfx1100"
  const Metadata* kernel(const std::string& name) const;

  // The segments, as they lie in a GPU's memory.
  std::vector<uint8_t>& image() { return image_; }
  uint64_t offset_of(const std::string& symbol) const { return symbols_.at(symbol).offset; }

  // Decoding is llvm-objdump's job. Its tables are the compiler's, which AMD maintains.
  std::vector<Line> disassemble(const std::string& function, const std::string& objdump) const;

 private:
  struct Symbol {
    uint64_t offset, bytes;
  };

  std::vector<uint8_t> file_, image_;
  std::map<std::string, Symbol> symbols_;
  std::optional<Metadata> metadata_;
};

}  // namespace rdna
