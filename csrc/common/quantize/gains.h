// From a head's statistics to the factor that each channel is multiplied by before rounding.
#pragma once
#include "abi/tiles.h"
#include "common/base/bits.h"

namespace sageattn {

template <int kDim>
DEVICE float joined_peak(const float (&peaks)[kMaxScanParts][kDim], int parts, int channel) {
  float peak = kTiny;
  UNROLL for (int part = 0; part < kMaxScanParts; ++part) {
    peak = maximum_or_nan(peak, peaks[minimum(part, parts - 1)][channel]);
  }
  return peak;
}

// What a channel of V is divided by before it is multiplied by the recipe's limit.
template <class Recipe, int kDim>
DEVICE float value_range(const HeadStatistics<kDim>& statistics, int parts, int channel) {
  const float peak = joined_peak(statistics.value_peak, parts, channel);
  if (Recipe::kValueType == Number::kE4m3) return peak;
  if (Recipe::kValueType == Number::kFloat16) {
    // A power of two leaves V exact, and bfloat16's spare bits zero, which saves power.
    return nan_unless_finite(floor_power_of_two(peak), peak);
  }
  return nan_unless_finite(minimum(statistics.value_size[channel], peak), peak);
}

// int8 V is weighed by a rounded P, and divided by the sum of the unrounded one. That would scale a
// constant channel by the weight that rounding loses, so such a channel is packed without its mean.
template <int kDim>
DEVICE float value_centre(const HeadStatistics<kDim>& statistics, int parts, int channel) {
  const float mean = statistics.value_mean[channel];
  const float peak = joined_peak(statistics.value_peak, parts, channel);
  return absolute(mean) >= kConstantChannel * peak ? mean : 0;
}

// Fixed pseudo-random signs, so that no regular pattern of channels rotates into a single one.
DEVICE float rotation_sign(int channel) { return channel_hash(channel) >> 31 ? -1 : 1; }

// Q is multiplied by this and K divided by it, which leaves K near 1 and both with one profile.
// A channel that is small in K's sample but large in one key counts as large: amplified, that key
// would take the whole int8 range of its tile.
template <int kDim>
DEVICE float balance(const HeadStatistics<kDim>& statistics, int parts, int channel) {
  const float size = statistics.keys.size;
  const float reach =
      joined_peak(statistics.key_peak, parts, channel) - absolute(statistics.centre[channel]);
  const float share = maximum(statistics.keys.share[channel], reach / size * kPeakWeight);
  return rotation_sign(channel) * size * square_root(share / statistics.queries.share[channel]);
}

}  // namespace sageattn
