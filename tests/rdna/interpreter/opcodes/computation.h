// An operation bound to its operands, and how a wave executes one.
#pragma once
#include "../wave.h"
#include "operation.h"

namespace rdna {

// Reads as (operand >> shift & kept) ^ flipped, which covers halves, abs and neg.
struct Source {
  Operand operand;
  int bits;
  int shift = 0;
  uint64_t kept = ~uint64_t(0), flipped = 0;
  bool is_widened = false;  // and then goes from float16 to float32
};

struct Computation {
  const Operation* operation;
  Operand result, flag;
  std::vector<Source> sources;
  std::optional<Shuffle> dpp;  // of the first source
  bool is_clamped = false;     // a float result, to [0, 1]
};

// Two computations of one instruction both read before either writes.
Step scalar_step(Computation first, std::optional<Computation> second = {});
Step vector_step(Computation first, std::optional<Computation> second = {});

}  // namespace rdna
