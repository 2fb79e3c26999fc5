// The state of one wave, and the rules for touching a register that a load has yet to fill.
#pragma once
#include <algorithm>
#include <functional>

#include "fault.h"
#include "lanes.h"
#include "memory.h"
#include "statement.h"

namespace rdna {

// Memory instructions take effect at once here. The counters say when hardware promises that.
enum Counter { kLoads, kStores, kLdsAccesses, kScalarLoads, kCounters };

struct Ticket {
  Counter counter = kLoads;
  uint32_t number = 0;
};

struct GlobalStore {
  Ticket ticket;
  uint64_t address;
  int size;
};

class WaitCounters {
 public:
  Ticket issue(Counter counter) { return {counter, ++issued_[counter]}; }
  // For an access that other waves may count on after the next barrier.
  Ticket issue_shared(Counter counter) { return last_shared_[counter] = issue(counter); }

  // Scalar loads return in any order, so only a wait for all of them says anything.
  void wait(Counter counter, uint32_t left) {
    if (left >= issued_[counter] || (counter == kScalarLoads && left > 0)) return;
    done_[counter] = std::max(done_[counter], issued_[counter] - left);
  }

  bool is_pending(Ticket ticket) const { return ticket.number > done_[ticket.counter]; }
  bool has_pending_shared() const {
    return std::ranges::any_of(last_shared_, [&](Ticket ticket) { return is_pending(ticket); });
  }

 private:
  std::array<uint32_t, kCounters> issued_ = {}, done_ = {};
  std::array<Ticket, kCounters> last_shared_ = {};
};

class Wave {
 public:
  enum State { kRunning, kAtBarrier, kEnded };

  Wave(int index, GlobalMemory& global, Lds& lds) : index(index), global(global), lds(lds) {
    scalars_.fill(kUndefined);
    for (VectorRegister& x : vectors_) x.fill(kUndefined);
  }

  const int index;  // in its workgroup
  GlobalMemory& global;
  Lds& lds;
  std::array<LocalMemory, kLanes> scratch;
  WaitCounters counters;
  std::vector<GlobalStore> stores;  // since the last barrier
  uint64_t pc = 0;                  // of the next instruction
  State state = kRunning;
  bool has_signalled = false;  // gfx12's barrier, and not yet waited for it

  uint32_t exec() const { return scalars_[kExec].bits; }

  VectorRegister& vector(int number) {
    await(vector_loads_[number]);
    return vectors_[number];
  }
  // Loads of one counter return in order, so they may follow each other into a register.
  VectorRegister& vector_to_load(int number, Ticket load) {
    if (vector_loads_[number].counter != load.counter) await(vector_loads_[number]);
    vector_loads_[number] = load;
    return vectors_[number];
  }

  // One scalar register or a pair, an integer, or `null`.
  Value scalar(const Operand& operand) const {
    if (operand.kind != Operand::kScalar) return {uint64_t(operand.integer)};
    const auto word = [&](int i) {
      await(scalar_loads_[operand.index + i]);
      return scalars_[operand.index + i];
    };
    return operand.count == 1 ? word(0) : joined(word(0), word(1));
  }
  void set_scalar(const Operand& operand, Value x) {
    if (operand.kind == Operand::kNone) return;
    set_scalar(operand.index, x);
    if (operand.count == 2) set_scalar(operand.index + 1, high_word(x));
  }
  void set_scalar(int number, Value x, Ticket load = {}) {
    await(scalar_loads_[number]);
    require(number != kExec || !uint32_t(x.poison), "poison reaches a branch, through EXEC");
    scalars_[number] = {uint32_t(x.bits), uint32_t(x.poison)};
    scalar_loads_[number] = load;
  }

 private:
  void await(Ticket load) const {
    require(!counters.is_pending(load), "missing wait: a register's load is still in flight");
  }

  std::array<VectorRegister, kVectorRegisters> vectors_;
  std::array<Value, kScalarRegisters> scalars_;
  std::array<Ticket, kVectorRegisters> vector_loads_ = {};
  std::array<Ticket, kScalarRegisters> scalar_loads_ = {};
};

// A decoded instruction.
using Step = std::function<void(Wave&)>;

}  // namespace rdna
