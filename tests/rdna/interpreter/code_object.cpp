#include "code_object.h"

#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <span>
#include <sstream>

#include "fault.h"

namespace rdna {
namespace {

constexpr uint32_t kMetadataNote = 32;

template <class T>
std::span<const T> table_at(const std::vector<uint8_t>& file, uint64_t offset, uint64_t count) {
  return {reinterpret_cast<const T*>(&file[offset]), count};
}

// Runs a shell command with these bytes as its standard input.
std::string output_of(const std::string& command, const std::vector<uint8_t>& input) {
  const int file = memfd_create("code_object", 0);
  const bool is_written = write(file, input.data(), input.size()) == ssize_t(input.size());
  FILE* pipe = popen((command + " </dev/fd/" + std::to_string(file)).c_str(), "r");
  close(file);
  require(pipe, "cannot start a shell");
  std::string output;
  char block[4096];
  while (const size_t size = std::fread(block, 1, sizeof(block), pipe)) output.append(block, size);
  if (pclose(pipe) != 0 || !is_written) fail("cannot run " + command);
  return output;
}

// From "\tTEXT // OFFSET: WORD WORD <LABEL>".
std::optional<Line> parse_line(const std::string& text) {
  const size_t comment = text.find("//");
  if (!text.starts_with('\t') || comment == text.npos) return {};
  std::istringstream encoding(text.substr(comment + 2));
  Line line = {0, 0, text.substr(1, text.find_last_not_of(' ', comment - 1))};
  char colon;
  encoding >> std::hex >> line.offset >> colon;
  for (uint32_t word; encoding >> word;) line.bytes += 4;
  return line;
}

}  // namespace

CodeObject::CodeObject(const void* elf) {
  const auto* bytes = static_cast<const uint8_t*>(elf);
  const auto& header = *static_cast<const Elf64_Ehdr*>(elf);
  require(std::memcmp(elf, ELFMAG, SELFMAG) == 0 && header.e_machine == EM_AMDGPU &&
              header.e_type == ET_DYN,
          "not a linked AMDGPU code object");
  file_.assign(bytes, bytes + header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));

  for (const auto& segment : table_at<Elf64_Phdr>(file_, header.e_phoff, header.e_phnum)) {
    if (segment.p_type != PT_LOAD) continue;
    image_.resize(std::max(image_.size(), segment.p_vaddr + segment.p_memsz));
    std::memcpy(&image_[segment.p_vaddr], &file_[segment.p_offset], segment.p_filesz);
  }
  const auto sections = table_at<Elf64_Shdr>(file_, header.e_shoff, header.e_shnum);
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type == SHT_DYNSYM) {
      const auto* names =
          reinterpret_cast<const char*>(&file_[sections[section.sh_link].sh_offset]);
      const uint64_t count = section.sh_size / sizeof(Elf64_Sym);
      for (const auto& symbol : table_at<Elf64_Sym>(file_, section.sh_offset, count)) {
        symbols_[names + symbol.st_name] = {symbol.st_value, symbol.st_size};
      }
    } else if (section.sh_type == SHT_NOTE) {
      const auto& note = table_at<Elf64_Nhdr>(file_, section.sh_offset, 1)[0];
      const uint8_t* document =
          &file_[section.sh_offset + sizeof(note) + (note.n_namesz + 3) / 4 * 4];
      if (note.n_type == kMetadataNote) metadata_.emplace(document);
    }
  }
  require(metadata_.has_value(), "the code object has no metadata");
}

std::string CodeObject::target() const {
  const std::string& triple = (*metadata_)["amdhsa.target"].text;
  return triple.substr(triple.find("gfx"));
}

const Metadata* CodeObject::kernel(const std::string& name) const {
  for (const Metadata& kernel : (*metadata_)["amdhsa.kernels"].items) {
    if (kernel[".name"].text == name) return &kernel;
  }
  return nullptr;
}

std::vector<Line> CodeObject::disassemble(const std::string& function,
                                          const std::string& objdump) const {
  const Symbol symbol = symbols_.at(function);
  // Without real-true16, the high half of v0 prints as v128 in the short encodings.
  std::istringstream listing(output_of(
      "'" + objdump +
          "' -d -z --mattr=+real-true16 --start-address=" + std::to_string(symbol.offset) +
          " --stop-address=" + std::to_string(symbol.offset + symbol.bytes) + " -",
      file_));
  std::vector<Line> lines;
  for (std::string text; std::getline(listing, text);) {
    if (const auto line = parse_line(text)) lines.push_back(*line);
  }
  return lines;
}

}  // namespace rdna
