// D = A * B + C on 16 x 16 matrices, in the layouts of AMD's matrix instruction calculator.
//
// Lane l holds row l % 16 of A and column l % 16 of B and D. On gfx11 it has all of that row, and
// its register r has row 2 * r + l / 16 of D. On gfx12 it has half, and row r + 8 * (l / 16) of D.
#include "../decoders.h"
#include "formats.h"

namespace rdna {
namespace {

constexpr int kSide = 16, kResultRegisters = 8;

// The order of k is the same in A and B, so it does not matter. Floats hold every element, every
// product, and every sum of 16 integer products exactly.
struct Factor {
  alignas(32) float at[kSide][kSide];  // [k][lane % 16]
  uint32_t poisoned = 0;               // a mask of lane % 16
};

template <class Element>
Factor read_factor(Wave& wave, const Operand& operand, Generation generation) {
  constexpr int kPerWord = 4 / sizeof(Element);
  Factor factor;
  int k = 0;
  for (int i = 0; i < operand.count; ++i) {
    const VectorRegister& x = wave.vector(operand.index + i);
    factor.poisoned |= (x.poisoned | x.poisoned >> kSide) & 0xffff;
    for (int first = 0; first < kLanes; first += kSide) {
      if (first > 0 && generation == Generation::kGfx11) {
        for (int lane = 0; lane < kSide; ++lane) {
          require(x.bits[lane] == x.bits[lane + kSide] || factor.poisoned >> lane & 1,
                  "the half-waves of a gfx11 WMMA operand disagree");
        }
        continue;
      }
      for (int e = 0; e < kPerWord; ++e, ++k) {
        for (int lane = 0; lane < kSide; ++lane) {
          using Code = std::conditional_t<sizeof(Element) == 1, uint8_t, uint16_t>;
          const Code code = x.bits[first + lane] >> 8 * sizeof(Element) * e;
          factor.at[k][lane] = std::bit_cast<Element>(code);
        }
      }
    }
  }
  return factor;
}

using Reader = Factor (*)(Wave&, const Operand&, Generation);

template <class Sum>
void multiply(Wave& wave, const Factor& a, const Factor& b, const Operand& c, const Operand& d,
              Generation generation) {
  VectorRegister sums[kResultRegisters];
  for (int r = 0; r < kResultRegisters; ++r) {
    if (c.kind == Operand::kVector) {
      sums[r] = wave.vector(c.index + r);
    } else {
      sums[r].fill(
          {c.kind == Operand::kReal ? std::bit_cast<uint32_t>(c.real) : uint32_t(c.integer)});
    }
    for (int half = 0; half < 2; ++half) {
      const int row = generation == Generation::kGfx11 ? 2 * r + half : r + 8 * half;
      float products[kSide] = {};
      for (int k = 0; k < kSide; ++k) {
        for (int column = 0; column < kSide; ++column) {
          products[column] += a.at[k][row] * b.at[k][column];
        }
      }
      uint32_t* bits = &sums[r].bits[half * kSide];
      for (int column = 0; column < kSide; ++column) {
        if constexpr (std::is_integral_v<Sum>) {
          bits[column] += int(products[column]);
        } else {
          bits[column] =
              std::bit_cast<uint32_t>(std::bit_cast<float>(bits[column]) + products[column]);
        }
      }
      const uint32_t poisoned = (a.poisoned >> row & 1 ? 0xffff : b.poisoned) << half * kSide;
      for_lanes(poisoned | sums[r].poisoned, [&](int lane) { sums[r].set(lane, kUndefined); });
    }
  }
  for (int r = 0; r < kResultRegisters; ++r)
    copy_lanes(wave.vector(d.index + r), sums[r], kAllLanes);
}

template <class Sum>
Step product(const Statement& statement, Generation generation, Reader read_a, Reader read_b) {
  return [=, x = statement.operands](Wave& wave) {
    require(wave.exec() == kAllLanes, "a WMMA with inactive lanes");
    multiply<Sum>(wave, read_a(wave, x[1], generation), read_b(wave, x[2], generation), x[3], x[0],
                  generation);
  };
}

const std::map<std::string, Reader> kFloatProducts = {
    {"v_wmma_f32_16x16x16_f16", read_factor<Half>},
    {"v_wmma_f32_16x16x16_bf16", read_factor<Bfloat16>},
    {"v_wmma_f32_16x16x16_fp8_fp8", read_factor<E4m3>}};

}  // namespace

Step decode_wmma(Statement& statement, Generation generation) {
  if (statement.opcode == "v_wmma_i32_16x16x16_iu8") {
    const std::vector<int> is_signed = statement.take_list("neg_lo", {0, 0, 0});
    const auto reader = [&](int i) {
      return is_signed[i] ? read_factor<int8_t> : read_factor<uint8_t>;
    };
    return product<int>(statement, generation, reader(0), reader(1));
  }
  const auto known = kFloatProducts.find(statement.opcode);
  if (known == kFloatProducts.end()) return {};
  return product<float>(statement, generation, known->second, known->second);
}

}  // namespace rdna
