// From the syntax of an arithmetic instruction to one or two computations.
#include "../decoders.h"
#include "computation.h"

namespace rdna {
namespace {

template <class Table>
const Operation* find(const Table& table, const std::string& name) {
  const auto known = table.find(name);
  return known == table.end() ? nullptr : &known->second;
}

const Operation* find_vector(const std::string& name) {
  for (const VectorTable* table : {&integer_operations(), &float_operations(), &comparisons()}) {
    if (const Operation* operation = find(*table, name)) return operation;
  }
  return nullptr;
}

const Operation* find_scalar(const std::string& name) {
  if (const Operation* operation = find(scalar_operations(), name)) return operation;
  if (const Operation* operation = find(float_operations(), name)) return operation;
  return find(comparisons(), name);
}

// A constant is printed as a number, and takes its bits from the type that reads it.
Source source_of(Operand operand, Type type) {
  if (operand.kind == Operand::kReal) {
    require(type.bits == 32 || (type.bits == 16 && type.is_float), "unknown kind of constant");
    operand.kind = Operand::kInteger;
    operand.integer =
        type.bits == 16 ? F16::from(operand.real).bits : std::bit_cast<U32>(operand.real);
  } else if (type.bits == 64 && type.is_signed) {
    operand.integer = I32(operand.integer);
  }
  const uint64_t sign = uint64_t(1) << (type.bits - 1);
  return {operand, type.bits, operand.is_high_half ? 16 : 0,
          low_bits(type.bits) & ~(operand.is_absolute ? sign : 0), operand.is_negated ? sign : 0};
}

// Operands come in the order result, flag, sources. `flag_register` serves where none is spelled.
Computation bind(const Operation& operation, const std::vector<Operand>& operands,
                 int flag_register, bool spells_flag) {
  Computation computation = {&operation};
  auto next = operands.begin();
  if (operation.result.bits) computation.result = *next++;
  if (operation.has_flag) computation.flag = spells_flag ? *next++ : scalar_register(flag_register);
  for (const Type type : operation.sources) {
    const Operand implied = type.bits == 1 ? scalar_register(flag_register) : computation.result;
    computation.sources.push_back(source_of(next != operands.end() ? *next++ : implied, type));
  }
  require(next == operands.end(), "too many operands");
  return computation;
}

Computation bind_scalar(const Operation& operation, const std::vector<Operand>& operands) {
  return bind(operation, operands, kScc, false);
}
Computation bind_vector(const Operation& operation, const std::vector<Operand>& operands) {
  return bind(operation, operands, kVcc, true);
}

Step decode_scalar(std::string name, std::vector<Operand> x) {
  static const std::map<std::string, std::string> kShortConstantForms = {{"movk_i32", "mov_b32"},
                                                                         {"cmovk_i32", "cmov_b32"},
                                                                         {"addk_i32", "add_i32"},
                                                                         {"addk_co_i32", "add_i32"},
                                                                         {"mulk_i32", "mul_i32"}};
  const bool has_short_constant = kShortConstantForms.contains(name) || name.starts_with("cmpk_");
  if (has_short_constant && name.ends_with("_i32")) x.at(1).integer = I16(x.at(1).integer);
  if (kShortConstantForms.contains(name)) name = kShortConstantForms.at(name);
  if (strip_prefix(name, "cmpk_")) name = "cmp_" + name;

  const bool saves_exec = strip_suffix(name, "_saveexec_b32");
  const Operation* operation = find_scalar(saves_exec ? name + "_b32" : name);
  if (!operation) return {};
  if (!saves_exec) return scalar_step(bind_scalar(*operation, x));
  const Operand exec = scalar_register(kExec);
  return scalar_step(bind_scalar(*operation, {exec, x.at(1), exec}),
                     bind_scalar(*find_scalar("mov_b32"), {x.at(0), exec}));
}

// A packed instruction is its 16-bit operation twice, and each source picks a half for each.
Step decode_packed(Statement& statement, const std::string& name) {
  const Operation* operation = find_vector(name);
  if (!operation || operation->result.bits != 16 || statement.opcode == "v_pk_fmac_f16") return {};
  const auto half = [&](bool is_high, const char* select, const char* negate) {
    const std::vector<int> picks = statement.take_list(select, std::vector<int>(3, is_high));
    const std::vector<int> negated = statement.take_list(negate, {0, 0, 0});
    std::vector<Operand> x = statement.operands;
    x[0].is_high_half = is_high;
    for (size_t i = 1; i < x.size(); ++i) {
      x[i].is_high_half = picks.at(i - 1), x[i].is_negated = negated.at(i - 1);
    }
    return bind_vector(*operation, x);
  };
  return vector_step(half(false, "op_sel", "neg_lo"), half(true, "op_sel_hi", "neg_hi"));
}

// `op_sel_hi` says which sources are float16, and `op_sel` which half holds them.
Computation bind_mixed(const Operation& operation, Statement& statement) {
  const std::vector<int> is_high = statement.take_list("op_sel", {0, 0, 0});
  const std::vector<int> is_half = statement.take_list("op_sel_hi", {0, 0, 0});
  Computation computation = bind_vector(operation, statement.operands);
  computation.result.is_high_half = statement.opcode == "v_fma_mixhi_f16";
  for (int i = 0; i < 3; ++i) {
    if (!is_half.at(i)) continue;
    Operand operand = statement.operands.at(i + 1);
    operand.is_high_half = is_high.at(i);
    computation.sources[i] = source_of(operand, {16, true});
    computation.sources[i].is_widened = true;
  }
  return computation;
}

// `op_sel` lists the sources and then the result. It repeats what `.h` says, where that is printed.
void take_half_selection(Statement& statement, Computation& computation) {
  const std::vector<int> is_high = statement.take_list("op_sel");
  for (size_t i = 0; i < is_high.size(); ++i) {
    if (!is_high[i]) continue;
    if (i + 1 == is_high.size() && computation.operation->result.bits == 16) {
      computation.result.is_high_half = true;
    } else {
      require(computation.sources.at(i).bits == 16, "unknown modifier op_sel");
      computation.sources[i].shift = 16;
    }
  }
}

std::optional<Computation> bind_statement(Statement& statement, std::string name) {
  if (strip_prefix(name, "cmpx_")) {
    name = "cmp_" + name;
    statement.operands.insert(statement.operands.begin(), scalar_register(kExec));
  }
  if (find_vector(name + " clamp") && statement.take_flag("clamp")) name += " clamp";
  // Here `neg_lo` says which sources are signed.
  if (name == "dot4_i32_iu8" && statement.take_list("neg_lo") == std::vector{1, 1, 0}) {
    name += " signed";
  }
  const Operation* operation = find_vector(name);
  if (!operation) return {};
  for (const Operand& operand : statement.operands) {
    // What an inline constant means as a pair of halves differs between generations.
    require(!name.starts_with("dot2") || operand.kind != Operand::kReal,
            "unknown kind of constant");
  }
  Computation computation = name.starts_with("fma_mix")
                                ? bind_mixed(*operation, statement)
                                : bind_vector(*operation, statement.operands);
  take_half_selection(statement, computation);
  computation.dpp = take_dpp(statement);
  const Type result = operation->result;
  computation.is_clamped = result.is_float && result.bits == 32 && statement.take_flag("clamp");
  return computation;
}

}  // namespace

Step decode_arithmetic(Statement& statement) {
  std::string name = statement.opcode;
  const std::vector<Operand>& x = statement.operands;
  if (strip_prefix(name, "s_") || strip_prefix(name, "v_s_")) return decode_scalar(name, x);
  if (strip_prefix(name, "v_pk_")) return decode_packed(statement, name);
  if (name == "v_swap_b16" || name == "v_swap_b32") {
    const Operation& move = *find_vector(name == "v_swap_b16" ? "mov_b16" : "mov_b32");
    return vector_step(bind_vector(move, {x[0], x[1]}), bind_vector(move, {x[1], x[0]}));
  }
  if (!strip_prefix(name, "v_")) return {};
  const std::optional<Computation> computation = bind_statement(statement, name);
  return computation ? vector_step(*computation) : Step{};
}

Step decode_dual(Statement& x, Statement& y) {
  const auto bind_half = [](Statement& half) {
    std::string name = half.opcode;
    return strip_prefix(name, "v_dual_") ? bind_statement(half, name) : std::nullopt;
  };
  const std::optional<Computation> first = bind_half(x), second = bind_half(y);
  return first && second ? vector_step(*first, second) : Step{};
}

}  // namespace rdna
