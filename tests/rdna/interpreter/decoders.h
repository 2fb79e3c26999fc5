// One decoder for each family of instructions. Each returns no step for the opcodes of the others.
#pragma once
#include "wave.h"

namespace rdna {

enum class Generation { kGfx11, kGfx12 };

Step decode_control(Statement& statement);
Step decode_memory(Statement& statement);
Step decode_cross_lane(Statement& statement);
Step decode_wmma(Statement& statement, Generation generation);
Step decode_arithmetic(Statement& statement);
Step decode_dual(Statement& x, Statement& y);

// The shuffle that a statement's DPP modifiers apply to its first source, if it has any.
std::optional<Shuffle> take_dpp(Statement& statement);

}  // namespace rdna
