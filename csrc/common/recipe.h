// The numbers that define each recipe. sageattn/reference.py states the same arithmetic in PyTorch.
#pragma once

namespace sageattn {

constexpr float kTiny = 0x1p-110f;  // the smallest magnitude that gets a scale of its own
constexpr float kHuge = 0x1p100f;   // a row's score step saturates here, long after it is one-hot
constexpr float kLeastShare = 1.0f / 16;  // of the mean, that a channel's magnitude counts as
constexpr float kPeakWeight = 1.0f / 12;  // of its peak, likewise

// int8 Q and K, E4M3 P and V.
struct Fast {
  static constexpr int kValueBytes = 1;
  static constexpr float kValueLimit = 448;
  // Rounding adds at most 8 to an int8 row's norm, so every score lies within +-2^18.
  static constexpr float kNormLimit = 503.5f;
};

// int8 Q and K, float16 P and V.
struct Accurate {
  static constexpr int kValueBytes = 2;
  static constexpr float kValueLimit = 0x1p15f;
  static constexpr float kNormLimit = 0x1p15f;  // out of any row's reach
};

}  // namespace sageattn
