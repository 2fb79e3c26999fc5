// Reading and writing one row of partial results, at any strides.
#pragma once
#include "abi/decode_params.h"
#include "platform.h"

namespace sageattn {

class StateRow {
 public:
  DEVICE StateRow(const States& states, int batch, int head, int row) : states_(states) {
    const auto offset = [&](const int64_t* strides) {
      return batch * strides[1] + head * strides[2] + row * strides[3];
    };
    output_ = offset(states.output_strides), lse_ = offset(states.lse_strides);
  }

  DEVICE bool has_lse() const { return states_.lses; }
  DEVICE float* lse(int part) const { return states_.lses + lse_ + part * states_.lse_strides[0]; }

  // The parts from `first` on that come before `end`. They are decoded later, so that
  // many loads can be in flight.
  template <int kParts, int kCount>
  DEVICE void load(uint32_t (&bits)[kParts][kCount], int first, int end,
                   const int (&channels)[kCount]) const {
    const auto load_as = [&](auto zero) {
      UNROLL for (int c = 0; c < kCount; ++c) {
        const auto* next = &output<decltype(zero)>(first, channels[c]);
        UNROLL for (int i = 0; i < kParts; ++i, next += states_.output_strides[0]) {
          bits[i][c] = i < end - first ? *next : zero;
        }
      }
    };
    states_.type == StateType::kFloat32 ? load_as(uint32_t()) : load_as(uint16_t());
  }
  // Calls `visit` with the function from those bits to their value.
  template <class Visit>
  DEVICE void with_decoder(Visit visit) const {
    const int shift = states_.type == StateType::kBfloat16 ? 16 : 0;
    if (states_.type == StateType::kFloat16) {
      visit([](uint32_t bits) { return float16_to_float(bits); });
    } else {
      visit([=](uint32_t bits) { return as_float(bits << shift); });
    }
  }

  // Rounds as IEEE 754 does.
  DEVICE void store(int part, int channel, float x) const {
    if (states_.type == StateType::kFloat32) {
      output<float>(part, channel) = x;
    } else {
      output<uint16_t>(part, channel) = states_.type == StateType::kFloat16
                                            ? pack_float16_in_range(x, 0)
                                            : pack_bfloat16_in_range(x, 0);
    }
  }

 private:
  template <class T>
  DEVICE T& output(int part, int channel) const {
    const int64_t* strides = states_.output_strides;
    return static_cast<T*>(states_.outputs)[output_ + part * strides[0] + channel * strides[4]];
  }

  const States& states_;
  int64_t output_, lse_;
};

}  // namespace sageattn
