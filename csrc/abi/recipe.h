// The numbers that define each recipe. sageattn.reference states the same arithmetic in PyTorch.
#pragma once

namespace sageattn {

constexpr float kTiny = 0x1p-110f;        // the smallest magnitude that gets a scale of its own
constexpr float kHuge = 0x1p100f;         // caps a row's scale; its softmax is one-hot long before
constexpr float kLeastShare = 1.0f / 16;  // a channel counts as at least this much of the mean
constexpr float kPeakWeight = 1.0f / 12;  // and as at least this much of its own peak

constexpr float kHidingDepth = 8192;          // a bias this far below its row's peak hides its key
constexpr float kLargestPlainPeak = 0x1p16f;  // a larger one rounds away part of the score it joins

constexpr int kTileKeys = 128;  // that share one scale of K

constexpr float kConstantChannel = 0.8f;  // a mean of this much of the peak is taken out of int8 V

// The guard's limits, which docs/recipes.md explains. Noise is the rounding error of a score.
constexpr float kMostRowNoise = 0.112f;  // of one query
constexpr float kMostNoise = 0.066f;     // as the root mean square over kNoiseGroup queries
constexpr int kNoiseGroup = 64;
constexpr int kEnoughChannels = 64;    // of K; with fewer, the noise counts for more
constexpr float kE4m3Noise = 0.0265f;  // the relative error of rounding to E4M3
// Where V varies in few channels, an output needs this much of one channel's variation.
constexpr float kFewChannels = 9, kLeastNarrowOutput = 1.2f;
constexpr float kFewestChannels = 3.4f;  // with fewer still, no output is served
// Any output needs a share of what equal weights would leave of V's variation.
constexpr float kLeastOutput = 0.65f;
constexpr int kFewestKeys =
    64;  // that a window or a mask's row counts as having, for those weights

enum class Number { kInt8, kE4m3, kFloat16, kBfloat16 };
constexpr int bytes_of(Number type) { return type < Number::kFloat16 ? 1 : 2; }

// For the guard, each quantized recipe also has these:
// - kDroppedSteps is the step to which a product of Q and K is cut, or 0.
// - A row of V needs entries of kLeastValue in V's rounded units, on average.
// - It also needs kLeastValueShare of the size of all of its tile's rows together. If it takes most
//   of the weight, P's format can lose the other rows, which are then 7% of it at most.

// int8 Q and K, E4M3 P and V.
struct Fast {
  static constexpr Number kKeyType = Number::kInt8, kValueType = Number::kE4m3;
  static constexpr bool kIsInSteps = false;
  static constexpr float kValueLimit = 448;
  // Rounding adds at most 8 to an int8 row's norm, so every score lies within +-2^18.
  static constexpr float kNormLimit = 503.5f;
  static constexpr float kDroppedSteps = 256, kLeastValue = 0x1p-5f, kLeastValueShare = 2.5e-4f;
};

// int8 Q and K, float16 P and V.
struct Accurate {
  static constexpr Number kKeyType = Number::kInt8, kValueType = Number::kFloat16;
  static constexpr bool kIsInSteps = false;
  static constexpr float kValueLimit = 0x1p15f;  // for the power of two under a channel's peak
  static constexpr float kNormLimit = 0x1p15f;   // above the norm of any row
  static constexpr float kDroppedSteps = 0, kLeastValue = 2, kLeastValueShare = 0;
};

// E4M3 Q and K, float16 P and V.
struct Fp8 : Accurate {
  static constexpr Number kKeyType = Number::kE4m3;
};

// The same recipes for the warp-level loop, whose V is one operand for each step.
template <class Recipe>
struct InSteps : Recipe {
  static constexpr bool kIsInSteps = true;
};
using WarpAccurate = InSteps<Accurate>;
using WarpFp8 = InSteps<Fp8>;

// The same as WarpAccurate, but that each step is summed in float16. V leaves room for that.
struct Float16Sums : WarpAccurate {
  static constexpr float kValueLimit = 8, kLeastValue = 0x1p-11f;
};

// int8 Q and K, unsigned 8-bit P, and int8 V with a scale per channel and one per key.
struct WarpFast : WarpAccurate {
  static constexpr Number kValueType = Number::kInt8;
  static constexpr float kValueLimit = 1;  // for a channel's typical size; row scales do the rest
  static constexpr float kLeastLog2Size = -2;  // of a channel, relative to the mean channel
  static constexpr float kLeastValue = 8;
};

// The caller's own numbers, with no statistics and no scales.
template <Number kType>
struct Exact {
  static constexpr Number kKeyType = kType, kValueType = kType;
  static constexpr bool kIsInSteps = false;
};
template <class Recipe>
constexpr bool kIsExact = bytes_of(Recipe::kKeyType) == 2;

// The keys that the warp-level loop takes at a time: as many as shared memory and registers hold.
template <int kDim, class Recipe>
constexpr int kStepKeysOf = kIsExact<Recipe> && kDim > 64                        ? 32
                            : Recipe::kValueType == Number::kInt8 && kDim <= 128 ? kTileKeys
                                                                                 : 64;

}  // namespace sageattn
