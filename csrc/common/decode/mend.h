// The kernel that follows torch's SDPA, and rewrites the rows on which its fused kernels disagree
// or overflow. A row that sees no key becomes 0. In a row whose largest bias rounds every score
// away, the keys with that bias have equal weights and the others have none.
#pragma once
#include "abi/decode_params.h"
#include "common/base/bits.h"
#include "common/base/reduce.h"

namespace sageattn {

// Each lane reads a few biases of one row, which shows that nearly all rows need no change. The
// whole warp then takes the other rows in turn.
class RowMender {
 public:
  static DEVICE void run(const MendParams& params) {
    const uint32_t warps = block_count() * kMendWarps;
    const uint32_t warp = block_index() * kMendWarps + thread_index() / kWarpLanes;
    // A warp's rows lie far apart, so that a run of padding is spread over many warps.
    const auto row_of = [&](uint32_t lane) { return warp + lane * warps; };
    const uint32_t own = row_of(lane_index());
    const bool is_suspect = own < uint32_t(params.rows) && !RowMender(params, own).looks_plain();
    NO_UNROLL for (uint32_t lanes = lanes_where(is_suspect); lanes; lanes &= lanes - 1) {
      RowMender(params, row_of(lowest_bit(lanes))).mend();
    }
  }

 private:
  static constexpr float kAbsorbingBias = 0x1p26f;  // float32 steps by 8 from here on
  static constexpr int kLooks = 8, kHeld = 8, kLaneChannels = 4;

  DEVICE RowMender(const MendParams& params, uint32_t row) : params_(params), row_(row) {
    const uint32_t queries = params.out.rows, heads = params.heads;
    query_ = row % queries, head_ = row / queries % heads, batch_ = row / queries / heads;
    biases_ = address(params.bias, head_, query_);
  }

  DEVICE uint16_t* address(const Tensor& x, int head, int row) const {
    return x.data + batch_ * x.batch_stride + head * x.head_stride + row * x.row_stride;
  }
  DEVICE float to_float(uint16_t bits) const {
    return params_.out.is_bfloat16 ? bfloat16_to_float(bits) : float16_to_float(bits);
  }
  DEVICE int last_key() const { return params_.v.rows - 1; }
  // Keys past the last act as the last.
  DEVICE float bias(int key) const { return to_float(biases_[minimum(key, last_key())]); }
  // A NaN counts as plain, and stays in SDPA's result.
  static DEVICE bool is_plain(float bias) { return !(absolute(bias) >= kAbsorbingBias); }

  // The diagonal, and then keys from the first to the last.
  DEVICE bool looks_plain() const {
    if (is_plain(bias(query_))) return true;
    bool found = false;
    UNROLL for (int i = 0; i <= kLooks; ++i) found |= is_plain(bias(i * (last_key() / kLooks + 1)));
    return found;
  }

  DEVICE void mend() const {
    float peak = minus_infinity();
    NO_UNROLL for (int first = 0; first <= last_key(); first += kHeld * kWarpLanes) {
      UNROLL for (int i = 0; i < kHeld; ++i) {
        peak = maximum_or_nan(peak, bias(first + i * kWarpLanes + lane_index()));
      }
      if (any_lane(is_plain(peak))) return;
    }
    peak = across_warp(peak, Maximum());
    if (peak == -minus_infinity()) return;  // SDPA's NaN stays
    const float zero = peak == minus_infinity() ? 0 : zero_unless_a_score_is_nan();
    if (params_.lse && lane_index() == 0) params_.lse[row_] = peak + zero;
    NO_UNROLL for (int first = 0; first < params_.v.channels; first += kLaneChannels * kWarpLanes) {
      store_mean(peak, zero, first + lane_index());
    }
  }

  // A bias absorbs every score but a NaN, which must stay visible.
  DEVICE float zero_unless_a_score_is_nan() const {
    const Tensor &q = params_.q, &k = params_.k;
    float zero = 0;
    NO_UNROLL for (int channel = lane_index(); channel < q.channels; channel += kWarpLanes) {
      const auto include = [&](const Tensor& x, int head, int row) {
        zero = multiply_add(to_float(address(x, head, row)[channel * x.channel_stride]), 0, zero);
      };
      include(q, head_, query_);
      NO_UNROLL for (int first = 0; first <= last_key(); first += kHeld) {
        UNROLL for (int held = 0; held < kHeld; ++held) {
          include(k, head_ / params_.group, minimum(first + held, last_key()));
        }
      }
    }
    return across_warp(zero, Add());
  }

  // Of the values whose keys have the peak bias, or 0 if that is -inf.
  DEVICE void store_mean(float peak, float zero, int first_channel) const {
    const Tensor &v = params_.v, &out = params_.out;
    const auto channel = [&](int i) { return first_channel + i * kWarpLanes; };
    const int keys = peak == minus_infinity() ? 0 : v.rows, kv_head = head_ / params_.group;
    const float share = reciprocal(v.rows);  // a plain sum of bfloat16 values could overflow
    float sums[kLaneChannels] = {}, total = 0;
    NO_UNROLL for (int first = 0; first < keys; first += kHeld) {
      UNROLL for (int held = 0; held < kHeld; ++held) {
        const int key = first + held;
        const float weight = key < keys && bias(key) == peak ? share : 0;
        const uint16_t* values = address(v, kv_head, minimum(key, last_key()));
        total += weight;
        UNROLL for (int i = 0; i < kLaneChannels; ++i) {
          const uint16_t bits = values[minimum(channel(i), v.channels - 1) * v.channel_stride];
          sums[i] = multiply_add(weight, to_float(bits), sums[i]);
        }
      }
    }
    UNROLL for (int i = 0; i < kLaneChannels; ++i) {
      if (channel(i) >= out.channels) continue;
      const float mean = keys ? sums[i] / total + zero : 0;
      address(out, head_, query_)[channel(i) * out.channel_stride] =
          out.is_bfloat16 ? pack_bfloat16_in_range(mean, 0) : pack_float16_in_range(mean, 0);
    }
  }

  const MendParams& params_;
  const uint16_t* biases_;
  uint32_t row_;  // over batch, heads and queries together
  int batch_, head_, query_;
};

}  // namespace sageattn
