// One instruction, as the disassembler prints it.
#pragma once
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace rdna {

// Scalar registers past the general ones. All but SCC have the ISA's numbers.
constexpr int kVcc = 106, kFirstTtmp = 108, kM0 = 125, kExec = 126, kScc = 128;
constexpr int kScalarRegisters = 129, kVectorRegisters = 256;

struct Operand {
  enum Kind { kNone, kScalar, kVector, kInteger, kReal };  // `null` and `off` are kNone
  Kind kind = kNone;
  int index = 0, count = 1;  // of registers
  int64_t integer = 0;
  float real = 0;
  bool is_high_half = false, is_absolute = false, is_negated = false;
};

inline Operand scalar_register(int index) { return {Operand::kScalar, index}; }

// Decoders take the modifiers that they implement. Any that is left over is a failure.
struct Statement {
  explicit Statement(const std::string& text);

  std::string opcode;  // without the suffixes that only name an encoding
  std::vector<Operand> operands;
  std::map<std::string, std::string> modifiers;  // from `name`, `name:value` and `name(value)`

  bool take_flag(const std::string& name) { return modifiers.erase(name); }
  std::optional<int> take_number(const std::string& name);
  std::vector<int> take_list(const std::string& name, std::vector<int> otherwise = {});
};

// These two remove the affix if it is there.
bool strip_prefix(std::string& text, const std::string& prefix);
bool strip_suffix(std::string& text, const std::string& suffix);

}  // namespace rdna
