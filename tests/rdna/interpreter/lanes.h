// What registers hold: bits, and beside them the poison that marks bits nobody has defined.
#pragma once
#include <array>
#include <bit>
#include <cstdint>

namespace rdna {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = ~0u;
using Lanes = std::array<uint32_t, kLanes>;

struct Value {
  uint64_t bits = 0, poison = 0;
};
constexpr Value kUndefined = {0x7fc1dead, 0xffffffff};

inline Value joined(Value low, Value high) {
  return {low.bits | high.bits << 32, low.poison | high.poison << 32};
}
inline Value high_word(Value x) { return {x.bits >> 32, x.poison >> 32}; }

// `old` with the low half of `half` in one of its halves.
inline Value with_half(Value old, Value half, bool is_high) {
  const auto merge = [&](uint64_t whole, uint64_t part) {
    return is_high ? (whole & 0xffff) | (part & 0xffff) << 16
                   : (whole & 0xffff0000) | (part & 0xffff);
  };
  return {merge(old.bits, half.bits), merge(old.poison, half.poison)};
}

struct alignas(32) VectorRegister {
  Lanes bits;
  Lanes poison;       // meaningful only in the lanes of `poisoned`, so clean code never reads it
  uint32_t poisoned;  // a mask of lanes

  Value at(int lane) const { return {bits[lane], poisoned >> lane & 1 ? poison[lane] : 0}; }
  void set(int lane, Value x) {
    bits[lane] = x.bits;
    poison[lane] = x.poison;
    poisoned = (poisoned & ~(1u << lane)) | uint32_t(poison[lane] != 0) << lane;
  }
  void fill(Value x) {
    bits.fill(x.bits);
    poisoned = uint32_t(x.poison) ? kAllLanes : 0;
    if (poisoned) poison.fill(x.poison);
  }
};

template <class Visit>
void for_lanes(uint32_t mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

// The lane that each lane reads.
using Shuffle = std::array<uint8_t, kLanes>;

// Hardware gives zero or a stale value for an inactive lane. No shuffle of ours may rely on that.
inline VectorRegister shuffled(const VectorRegister& x, const Shuffle& from, uint32_t active) {
  VectorRegister result;
  for (int lane = 0; lane < kLanes; ++lane) result.bits[lane] = x.bits[from[lane]];
  result.poisoned = 0;
  if (x.poisoned || active != kAllLanes) {
    for_lanes(active, [&](int lane) {
      result.set(lane, active >> from[lane] & 1 ? x.at(from[lane]) : kUndefined);
    });
  }
  return result;
}

inline void copy_lanes(VectorRegister& to, const VectorRegister& from, uint32_t mask) {
  if (mask == kAllLanes && !from.poisoned) {
    to.bits = from.bits;
    to.poisoned = 0;
  } else {
    for_lanes(mask, [&](int lane) { to.set(lane, from.at(lane)); });
  }
}

}  // namespace rdna
