// Branches, waits and barriers.
#include <set>

#include "../decoders.h"

namespace rdna {
namespace {

// These bear on timing, hazards and caches, none of which is modelled.
const std::set<std::string> kHints = {
    "buffer_gl0_inv", "buffer_gl1_inv", "s_clause",         "s_delay_alu",
    "s_nop",          "s_setprio",      "s_sleep",          "s_set_inst_prefetch_distance",
    "s_wait_alu",     "s_wait_bvhcnt",  "s_wait_samplecnt", "s_waitcnt_depctr",
    "v_nop"};

struct Condition {
  int tested;
  bool is_nonzero;
};
const std::map<std::string, Condition> kBranches = {
    {"s_cbranch_scc0", {kScc, false}},   {"s_cbranch_scc1", {kScc, true}},
    {"s_cbranch_vccz", {kVcc, false}},   {"s_cbranch_vccnz", {kVcc, true}},
    {"s_cbranch_execz", {kExec, false}}, {"s_cbranch_execnz", {kExec, true}}};

// Where the last operand holds each counter's limit.
struct Field {
  Counter counter;
  int shift;
};
const std::map<std::string, std::vector<Field>> kWaits = {
    {"s_waitcnt_vscnt", {{kStores, 0}}},
    {"s_wait_loadcnt", {{kLoads, 0}}},
    {"s_wait_storecnt", {{kStores, 0}}},
    {"s_wait_dscnt", {{kLdsAccesses, 0}}},
    {"s_wait_kmcnt", {{kScalarLoads, 0}}},
    {"s_wait_loadcnt_dscnt", {{kLoads, 8}, {kLdsAccesses, 0}}},
    {"s_wait_storecnt_dscnt", {{kStores, 8}, {kLdsAccesses, 0}}}};

Step wait_for(std::map<Counter, int> limits) {
  return [limits](Wave& wave) {
    for (const auto& [counter, left] : limits) wave.counters.wait(counter, left);
  };
}

// gfx11 has one counter for LDS and scalar loads. Its limit holds for each of them.
Step decode_waitcnt(Statement& statement) {
  std::map<Counter, int> limits;
  if (const auto left = statement.take_number("vmcnt")) limits[kLoads] = *left;
  if (const auto left = statement.take_number("lgkmcnt")) {
    limits[kLdsAccesses] = limits[kScalarLoads] = *left;
  }
  statement.take_number("expcnt");
  return wait_for(limits);
}

// One clean bit that is set decides a test for zero.
bool is_nonzero(Value x) {
  if (x.bits & ~x.poison) return true;
  require(!x.poison, "poison reaches a branch");
  return false;
}

Step decode_branch(const Statement& statement) {
  const auto distance = [&] { return 4 * int16_t(statement.operands.at(0).integer); };
  if (statement.opcode == "s_branch") return [by = distance()](Wave& wave) { wave.pc += by; };
  if (const auto branch = kBranches.find(statement.opcode); branch != kBranches.end()) {
    return [when = branch->second, by = distance()](Wave& wave) {
      if (is_nonzero(wave.scalar(scalar_register(when.tested))) == when.is_nonzero) wave.pc += by;
    };
  }
  if (statement.opcode == "s_getpc_b64") {
    return [to = statement.operands.at(0)](Wave& wave) { wave.set_scalar(to, {wave.pc}); };
  }
  if (statement.opcode == "s_setpc_b64") {
    return [from = statement.operands.at(0)](Wave& wave) {
      require(!wave.scalar(from).poison, "poison reaches a branch");
      wave.pc = wave.scalar(from).bits;
    };
  }
  return {};
}

void signal_barrier(Wave& wave) {
  require(!wave.counters.has_pending_shared(),
          "missing wait: an LDS access or an atomic is still in flight at a barrier");
  for (const auto& [ticket, address, size] : wave.stores) {
    if (wave.counters.is_pending(ticket)) wave.global.mark_unordered(address, size, wave.index);
  }
  wave.stores.clear();
  require(!wave.has_signalled, "a barrier is signalled twice");
  wave.has_signalled = true;
}

void wait_at_barrier(Wave& wave) {
  require(wave.has_signalled, "a wait for a barrier that was not signalled");
  wave.has_signalled = false;
  wave.state = Wave::kAtBarrier;
}

Step decode_barrier(const Statement& statement) {
  if (statement.opcode == "s_barrier") {
    return [](Wave& wave) { signal_barrier(wave), wait_at_barrier(wave); };
  }
  constexpr int16_t kWorkgroupBarrier = -1;
  if (statement.operands.empty() || int16_t(statement.operands[0].integer) != kWorkgroupBarrier) {
    return {};
  }
  if (statement.opcode == "s_barrier_signal") return signal_barrier;
  if (statement.opcode == "s_barrier_wait") return wait_at_barrier;
  return {};
}

}  // namespace

Step decode_control(Statement& statement) {
  const std::string& opcode = statement.opcode;
  const bool frees_registers =
      opcode == "s_sendmsg" && statement.modifiers["sendmsg"].starts_with("MSG_DEALLOC_VGPRS");
  if (kHints.contains(opcode) || frees_registers) {
    statement.modifiers.clear();
    return [](Wave&) {};
  }
  if (opcode == "global_inv" || opcode == "global_wb") {
    statement.take_flag("scope");
    const Counter counter = opcode == "global_inv" ? kLoads : kStores;
    return [counter](Wave& wave) { wave.counters.issue(counter); };
  }
  if (opcode == "s_endpgm") return [](Wave& wave) { wave.state = Wave::kEnded; };
  if (opcode == "s_waitcnt") return decode_waitcnt(statement);
  if (const auto wait = kWaits.find(opcode); wait != kWaits.end()) {
    std::map<Counter, int> limits;
    for (const auto [counter, shift] : wait->second) {
      limits[counter] = statement.operands.back().integer >> shift & 63;
    }
    return wait_for(limits);
  }
  return opcode.starts_with("s_barrier") ? decode_barrier(statement) : decode_branch(statement);
}

}  // namespace rdna
