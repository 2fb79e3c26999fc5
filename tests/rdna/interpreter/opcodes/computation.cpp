#include "computation.h"

namespace rdna {
namespace {

using Values = std::array<Value, kMostSources>;

// Tries each source with its poisoned bits all clear and all set, and sees what changes.
Flagged<uint64_t> probed_poison(const Operation& operation, const Values& x) {
  const int count = operation.sources.size();
  const auto with_set = [&](int sources) {
    Arguments arguments;
    for (int i = 0; i < count; ++i) {
      arguments[i] = sources >> i & 1 ? x[i].bits | x[i].poison : x[i].bits & ~x[i].poison;
    }
    return operation.one(arguments);
  };
  const Flagged<uint64_t> first = with_set(0);
  Flagged<uint64_t> poison = {0, false};
  for (int sources = 1; sources < 1 << count; ++sources) {
    const Flagged<uint64_t> other = with_set(sources);
    poison = {poison.value | (other.value ^ first.value), poison.flag || other.flag != first.flag};
  }
  return poison;
}

Flagged<uint64_t> poison_of(const Operation& operation, const Values& x) {
  uint64_t any = 0;
  for (const Value& source : x) any |= source.poison;
  if (!any) return {0, false};
  if (operation.spread == kBitwise) return probed_poison(operation, x);
  return {operation.spread == kUpward ? any | -any : ~uint64_t(0), true};
}

Value adjusted(Value x, const Source& source) {
  x = {(x.bits >> source.shift & source.kept) ^ source.flipped,
       x.poison >> source.shift & source.kept};
  if (!source.is_widened) return x;
  return x.poison ? kUndefined : Value{std::bit_cast<U32>(F32(F16{U16(x.bits)}))};
}

struct ScalarOutcome {
  ScalarOutcome(const Wave& wave, const Computation& computation) {
    Values x = {};
    Arguments arguments;
    for (size_t i = 0; i < computation.sources.size(); ++i) {
      const Source& source = computation.sources[i];
      x[i] = adjusted(wave.scalar(source.operand), source);
      arguments[i] = x[i].bits;
    }
    const Flagged<uint64_t> bits = computation.operation->one(arguments);
    const Flagged<uint64_t> poison = poison_of(*computation.operation, x);
    result = {bits.value, poison.value};
    flag = {bits.flag, poison.flag};
    if (computation.operation->result.bits == 16) result = with_half(kUndefined, result, false);
  }

  void write(Wave& wave, const Computation& computation) const {
    wave.set_scalar(computation.result, result);
    wave.set_scalar(computation.flag, flag);
  }

  Value result, flag;
};

void spread_mask(Value mask, VectorRegister& to) {
  for (int lane = 0; lane < kLanes; ++lane) {
    to.bits[lane] = uint32_t(mask.bits) >> lane & 1;
    to.poison[lane] = 1;
  }
  to.poisoned = mask.poison;
}

// Points at the wave's own registers if it can, and else builds the source in `spare`.
WideRegister fetch(Wave& wave, const Source& source, const Shuffle* dpp,
                   VectorRegister (&spare)[2]) {
  const Operand& operand = source.operand;
  if (source.bits == 1) {
    spread_mask(wave.scalar(operand), spare[0]);
    return {spare, nullptr};
  }
  if (operand.kind != Operand::kVector) {
    const Value x = adjusted(wave.scalar(operand), source);
    spare[0].fill(x);
    if (source.bits == 64) spare[1].fill(high_word(x));
    return {spare, source.bits == 64 ? spare + 1 : nullptr};
  }
  const VectorRegister* x = &wave.vector(operand.index);
  if (source.bits == 64) return {x, &wave.vector(operand.index + 1)};
  if (dpp) x = &(spare[1] = shuffled(*x, *dpp, wave.exec()));
  if (uint32_t(source.kept) == ~0u && !source.flipped) return {x, nullptr};

  const uint32_t shift = source.shift, kept = source.kept, flipped = source.flipped;
  for (int lane = 0; lane < kLanes; ++lane)
    spare[0].bits[lane] = (x->bits[lane] >> shift & kept) ^ flipped;
  spare[0].poisoned = 0;
  for_lanes(source.is_widened ? kAllLanes : x->poisoned & wave.exec(),
            [&](int lane) { spare[0].set(lane, adjusted(x->at(lane), source)); });
  return {spare, nullptr};
}

struct VectorOutcome : VectorResult {
  VectorOutcome(Wave& wave, const Computation& computation) : exec(wave.exec()) {
    const auto& operation = static_cast<const VectorOperation&>(*computation.operation);
    VectorRegister spare[kMostSources][2];
    VectorArguments x;
    uint32_t poisoned = 0;
    for (size_t i = 0; i < computation.sources.size(); ++i) {
      const Shuffle* dpp = i == 0 && computation.dpp ? &*computation.dpp : nullptr;
      x[i] = fetch(wave, computation.sources[i], dpp, spare[i]);
      poisoned |= x[i].low->poisoned | (x[i].high ? x[i].high->poisoned : 0);
    }
    operation.all(x, *this);
    if (computation.is_clamped) clamp();
    low.poisoned = high.poisoned = 0;
    for_lanes(poisoned & exec, [&](int lane) { add_poison(operation, x, lane); });
  }

  // A 16-bit result keeps the other half of its register. Inactive lanes get a flag of zero.
  void write(Wave& wave, const Computation& computation) const {
    const int bits = computation.operation->result.bits;
    const Operand& result = computation.result;
    if (bits == 16) {
      VectorRegister& to = wave.vector(result.index);
      for_lanes(exec, [&](int lane) {
        to.set(lane, with_half(to.at(lane), low.at(lane), result.is_high_half));
      });
    }
    if (bits >= 32) copy_lanes(wave.vector(result.index), low, exec);
    if (bits == 64) copy_lanes(wave.vector(result.index + 1), high, exec);
    wave.set_scalar(computation.flag, {flags & exec, poisoned_flags});
  }

 private:
  void clamp() {
    for (uint32_t& bits : low.bits) {
      const float x = std::bit_cast<float>(bits);
      bits = std::bit_cast<uint32_t>(x > 0 ? std::min(x, 1.0f) : 0);
    }
  }

  void add_poison(const Operation& operation, const VectorArguments& x, int lane) {
    Values values = {};
    for (size_t i = 0; i < operation.sources.size(); ++i) {
      values[i] = joined(x[i].low->at(lane), x[i].high ? x[i].high->at(lane) : Value{});
    }
    const Flagged<uint64_t> poison = poison_of(operation, values);
    low.set(lane, {low.bits[lane], poison.value});
    if (operation.result.bits == 64) high.set(lane, {high.bits[lane], poison.value >> 32});
    poisoned_flags |= uint32_t(poison.flag) << lane;
  }

  uint32_t exec, poisoned_flags = 0;
};

template <class Outcome>
Step step_of(const Computation& first, const std::optional<Computation>& second) {
  if (!second) return [first](Wave& wave) { Outcome(wave, first).write(wave, first); };
  return [first, second = *second](Wave& wave) {
    const Outcome x(wave, first), y(wave, second);
    x.write(wave, first);
    y.write(wave, second);
  };
}

}  // namespace

Step scalar_step(Computation first, std::optional<Computation> second) {
  return step_of<ScalarOutcome>(first, second);
}

Step vector_step(Computation first, std::optional<Computation> second) {
  return step_of<VectorOutcome>(first, second);
}

}  // namespace rdna
