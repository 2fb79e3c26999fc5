// An arithmetic opcode is a lambda on one lane's values. Its signature gives the operands' types.
//
// A `bool` is a lane's bit of a mask for vector opcodes, and SCC for scalar ones. Parameters that
// the assembly does not spell out come last: a bool is VCC or SCC, and any other the destination.
#pragma once
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "../lanes.h"
#include "formats.h"

namespace rdna {

// A result with a carry, or with SCC.
template <class T>
struct Flagged {
  T value;
  bool flag;
};

struct Type {
  int bits = 0;  // 1 for a flag, and 0 for nothing
  bool is_float = false, is_signed = false;
};

// Which bits of a result a poisoned bit of a source can reach. Compilers leave undefined bits
// beside defined ones, and then mask or shift them away, so whole values would be too coarse.
enum Spread {
  kEverywhere,
  kUpward,   // as in a sum or a product
  kBitwise,  // each bit of the result follows at most one bit of each source
};

constexpr int kMostSources = 4;
using Arguments = std::array<uint64_t, kMostSources>;

struct WideRegister {
  const VectorRegister *low, *high;
};
using VectorArguments = std::array<WideRegister, kMostSources>;
struct VectorResult {
  VectorRegister low, high;
  uint32_t flags;
};

template <class Lambda, class Signature = decltype(&Lambda::operator())>
struct Adapter;

template <class Lambda, class Result, class... Source>
struct Adapter<Lambda, Result (Lambda::*)(Source...) const> {
  template <class T>
  static constexpr Type kType = {std::is_same_v<T, bool> ? 1 : 8 * int(sizeof(T)),
                                 !std::is_integral_v<T>, std::is_signed_v<T>};
  template <class T>
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;

  static constexpr bool kOnlyFlag = std::is_same_v<Result, bool>;
  static constexpr bool kHasFlag = kOnlyFlag || requires(Result x) { x.flag; };

  static auto flagged(Result x) {
    if constexpr (kOnlyFlag) {
      return Flagged<uint32_t>{0, x};
    } else if constexpr (kHasFlag) {
      return x;
    } else {
      return Flagged<Result>{x, false};
    }
  }
  using Output = decltype(flagged(std::declval<Result>()).value);
  static constexpr Type kResult = kOnlyFlag ? Type{} : kType<Output>;
  static std::vector<Type> sources() { return {kType<Source>...}; }

  template <class T>
  static T from_bits(uint64_t x) {
    if constexpr (std::is_integral_v<T>) {
      return T(x);
    } else {
      return std::bit_cast<T>(Bits<T>(x));
    }
  }
  template <class Get>
  static Flagged<uint64_t> call(Get get) {
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      const auto result = flagged(Lambda()(from_bits<Source>(get(kIndex, sizeof(Source)))...));
      return Flagged<uint64_t>{std::bit_cast<Bits<Output>>(result.value), result.flag};
    }(std::index_sequence_for<Source...>());
  }

  [[gnu::flatten]] static Flagged<uint64_t> one(const Arguments& x) {
    return call([&](int i, int) { return x[i]; });
  }
  [[gnu::flatten]] static void all(const VectorArguments& x, VectorResult& __restrict result) {
    uint32_t flags = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [value, flag] = call([&](int i, int bytes) {
        return x[i].low->bits[lane] | (bytes == 8 ? uint64_t(x[i].high->bits[lane]) << 32 : 0);
      });
      result.low.bits[lane] = value;
      if constexpr (sizeof(Output) == 8) result.high.bits[lane] = value >> 32;
      flags |= uint32_t(flag) << lane;
    }
    result.flags = flags;
  }
};

struct Operation {
  template <class Lambda>
  Operation(Lambda, Spread spread = kEverywhere)
      : result(Adapter<Lambda>::kResult),
        has_flag(Adapter<Lambda>::kHasFlag),
        sources(Adapter<Lambda>::sources()),
        spread(spread),
        one(Adapter<Lambda>::one) {}

  Type result;
  bool has_flag;
  std::vector<Type> sources;
  Spread spread;
  Flagged<uint64_t> (*one)(const Arguments&);
};

struct VectorOperation : Operation {
  template <class Lambda>
  VectorOperation(Lambda lambda, Spread spread = kEverywhere)
      : Operation(lambda, spread), all(Adapter<Lambda>::all) {}

  void (*all)(const VectorArguments&, VectorResult&);
};

// By opcode, without `s_` or `v_`.
using ScalarTable = std::map<std::string, Operation>;
using VectorTable = std::map<std::string, VectorOperation>;
const ScalarTable& scalar_operations();
const VectorTable& integer_operations();
const VectorTable& float_operations();
const VectorTable& comparisons();

// The tables' names for types, which are the suffixes of the opcodes.
using U16 = uint16_t;
using I16 = int16_t;
using U32 = uint32_t;
using I32 = int32_t;
using U64 = uint64_t;
using I64 = int64_t;
using F16 = Half;
using F32 = float;

// Pieces of pseudocode that scalar and vector opcodes share.
inline Flagged<U32> with_carry(U64 wide) { return {U32(wide), wide >> 32 != 0}; }
inline U64 low_bits(U32 count) { return count < 64 ? (U64(1) << count) - 1 : ~U64(0); }
inline I64 sign_extended(U64 x, U32 count) {
  return count == 0 ? 0 : count >= 64 ? x : I64(x << (64 - count)) >> (64 - count);
}
inline I32 leading_zeros(U32 x) { return x ? std::countl_zero(x) : -1; }
inline I32 trailing_zeros(U32 x) { return x ? std::countr_zero(x) : -1; }
inline U32 reversed(U32 x) {
  U32 result = 0;
  for (int bit = 0; bit < 32; ++bit) result |= (x >> bit & 1) << (31 - bit);
  return result;
}

}  // namespace rdna
