#include "statement.h"

#include <cstdio>
#include <sstream>

namespace rdna {
namespace {

bool unwrap(std::string& text, const std::string& open, const std::string& close) {
  return text.ends_with(close) && strip_prefix(text, open) && strip_suffix(text, close);
}

std::optional<Operand> parse_register(std::string text) {
  static const std::map<std::string, int> named = {
      {"vcc_lo", kVcc}, {"vcc_hi", kVcc + 1}, {"m0", kM0}, {"exec_lo", kExec}, {"src_scc", kScc}};
  if (named.contains(text)) return scalar_register(named.at(text));
  if (text == "vcc") return Operand{Operand::kScalar, kVcc, 2};
  if (text == "null" || text == "off") return Operand{};

  Operand operand = scalar_register(0);
  if (strip_prefix(text, "ttmp")) {
    operand.index = kFirstTtmp;
  } else if (strip_prefix(text, "v")) {
    operand.kind = Operand::kVector;
  } else if (!strip_prefix(text, "s")) {
    return {};
  }
  int first, last;
  if (std::sscanf(text.c_str(), "[%d:%d]", &first, &last) == 2) {
    operand.count = last - first + 1;
  } else if (std::sscanf(text.c_str(), "%d", &first) != 1) {
    return {};
  }
  operand.index += first;
  operand.is_high_half = text.ends_with(".h");
  return operand;
}

bool is_number(const std::string& text) { return std::isdigit(text[text.starts_with('-')]); }

Operand parse_number(const std::string& text) {
  if (text.find('.') != text.npos) return {.kind = Operand::kReal, .real = std::stof(text)};
  return {.kind = Operand::kInteger, .integer = int64_t(std::stoull(text, nullptr, 0))};
}

std::optional<Operand> parse_operand(std::string text) {
  const bool is_negated =
      unwrap(text, "neg(", ")") || (!is_number(text) && strip_prefix(text, "-"));
  const bool is_absolute = unwrap(text, "|", "|");
  unwrap(text, "lit(", ")");
  std::optional<Operand> operand = is_number(text) ? parse_number(text) : parse_register(text);
  if (operand) operand->is_negated = is_negated, operand->is_absolute = is_absolute;
  return operand;
}

}  // namespace

Statement::Statement(const std::string& text) {
  std::istringstream words(text);
  words >> opcode;
  for (const char* encoding : {"_dpp", "_e32", "_e64"}) strip_suffix(opcode, encoding);
  for (std::string word; words >> word;) {
    strip_suffix(word, ",");
    if (const auto operand = parse_operand(word)) {
      operands.push_back(*operand);
    } else {
      const size_t end = word.find_first_of(":(");
      modifiers[word.substr(0, end)] = end == word.npos ? "" : word.substr(end + 1);
    }
  }
}

std::optional<int> Statement::take_number(const std::string& name) {
  const auto modifier = modifiers.extract(name);
  if (!modifier) return {};
  return std::stoi(modifier.mapped(), nullptr, 0);
}

std::vector<int> Statement::take_list(const std::string& name, std::vector<int> otherwise) {
  const auto modifier = modifiers.extract(name);
  if (!modifier) return otherwise;
  std::vector<int> digits;
  for (const char c : modifier.mapped()) {
    if (std::isdigit(c)) digits.push_back(c - '0');
  }
  return digits;
}

bool strip_prefix(std::string& text, const std::string& prefix) {
  if (!text.starts_with(prefix)) return false;
  text.erase(0, prefix.size());
  return true;
}

bool strip_suffix(std::string& text, const std::string& suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

}  // namespace rdna
