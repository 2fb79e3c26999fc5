// The split-KV kernel's feed for the 8-bit cache. It works in the stored channels: it rotates the
// queries, and the Voucher rotates the output back. The stored integers are exact in 16 bits, and
// their rows' scales multiply the scores and the weights.
//
// QK is in float16, to which a byte converts most cheaply. PV is in bfloat16, whose range holds a
// weight times any scale.
#pragma once
#include "common/base/row_products.h"
#include "common/cache/convert.h"
#include "common/decode/item.h"
#include "common/softmax/softmax.h"

namespace sageattn {

template <int kSlice, class Mma>
class ByteFeed {
  using Lane = DecodeLane<Mma>;
  static constexpr int kShares = kSlice / (kRowLanes * kShareChannels);  // of a row of K, in a lane
  static constexpr int kProducts = kSlice / kProductColumns;  // and the bytes of a row of V
  struct alignas(kProducts) Run {
    uint32_t pair[kProducts / 4];
  };

 public:
  using Params = ByteDecodeParams;
  using NegScores = float[kLaneRows * Lane::kKeys];
  using Sums = WeightedSums<kSlice + 4 * kRowLanes>;  // a lane's tallies follow its channels
  struct Shared {
    Chunk queries[kDecodeRows][kMaxStoredDim / kChunkChannels];  // float16, with a peak of 1
    float score_scales[kDecodeRows];
    float score_errors[kDecodeRows];  // against a key whose scale is 1
  };
  static constexpr int kTallyCount = kTallies;
  static constexpr float kLog2Gain = kLog2GainOf<Number::kBfloat16>;

  static DEVICE int length(const Params& params, int batch) {
    return occupancy_of(params.cache, batch).length;
  }
  static DEVICE int channels(const Params& params) { return params.cache.width; }

  DEVICE ByteFeed(const Params& params, const DecodeItem& item, int first_channel)
      : params_(params),
        item_(item),
        slots_(params.cache, item.batch, item.kv_head),
        first_channel_(first_channel),
        key_channel_(first_channel + lane_in_row() * kShareChannels),
        value_channel_(first_channel + lane.b_row * kProducts) {}

  DEVICE int channel_of(int n) const { return lane.template channel_of<kProducts>(n); }

  DEVICE void start(int key, int turn, Shared& shared) {
    load_keys(key, turn);
    load_values(key);
    rotate_queries(shared);
    sync_block();
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      map_.scale[row] = shared.score_scales[lane_row(row)];
      score_errors_[row] = shared.score_errors[lane_row(row)];
      UNROLL for (int i = 0; i < 2 * kShares; ++i) {
        const int channel = channel_of_share(i / 2) + i % 2 * kChunkChannels;
        queries_[row][i] = {};
        if (channel < channels(params_)) {
          queries_[row][i] = shared.queries[lane_row(row)][channel / kChunkChannels];
        }
      }
    }
  }

  DEVICE void multiply_keys(NegScores& neg_scores) {
    Chunk keys[Lane::kKeyGroups][2 * kShares];
    UNROLL for (int i = 0; i < Lane::kKeyGroups * kShares * 8; ++i) {
      const int group = i / (kShares * 8), pair = i % (kShares * 8);
      keys[group][pair / 4].pair[pair % 4] =
          stored_float16_pair(keys_[group][pair / 8].pair[pair % 8 / 2], pair % 2);
    }
    multiply_rows<Number::kFloat16, Mma>(neg_scores, queries_, keys);
    UNROLL for (int n = 0; n < Lane::kKeys; ++n) {
      scales_[n] = from_lane(next_scales_, lane.key_of(n));
      UNROLL for (int row = 0; row < kLaneRows; ++row) {
        float& score = neg_scores[element(row, n)];  // an infinite one would count as hidden
        score = nan_if_infinite(score * bfloat16_to_float(scales_[n]));
      }
    }
  }

  // A lane finds the slot and the scales of one key, and the others ask it.
  DEVICE void load_keys(int first_key, int) {
    slot_ = slot_near(first_key + lane_index() % kDecodeKeys);
    UNROLL for (int group = 0; group < Lane::kKeyGroups; ++group) {
      const uint32_t slot = from_lane(slot_, group * kProductColumns + lane.b_row);
      UNROLL for (int i = 0; i < kShares; ++i) {
        read(keys_[group][i], 0, slot, key_channel_, i * kRowLanes * kShareChannels);
      }
    }
    next_scales_ = slots_.scales(slot_);
  }

  DEVICE void add_values(NegScores& neg_scores, int first_key, Sums& sums) const {
    if (params_.mask.data) hide_masked(neg_scores, first_key);
    const Exponentials<FloatEncoding, Lane::kKeys> p(neg_scores, map_, kLog2Gain, sums);
    constexpr int kPairs = kLaneRows * Lane::kKeys / 2;
    uint32_t weights[kPairs], scaled_weights[kPairs] = {};
    p.template pack<Number::kBfloat16>(weights);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      if (row > 0 && item_.rows <= row * kWarpRows / kLaneRows) break;  // as with one token
      UNROLL for (int n = 0; n < Lane::kKeys; n += 2) {
        const int i = n / 2 * kLaneRows + row;
        const auto scaled = [&](int half) {
          const bool is_seen = neg_scores[element(row, n + half)] != FloatEncoding::hidden();
          const float weight = bfloat16_to_float(weights[i] >> 16 * half);
          return tallied(weight, is_seen ? scales_[n + half] : 0, row, sums) / kByteUnit;
        };
        const float low = scaled(0), high = scaled(1);
        scaled_weights[i] = pack_pair<Number::kBfloat16>(low, high);
      }
    }
    Mma::template add_to_row_totals<Number::kBfloat16>(sums.sum + sums.denominator(0), weights);
    Lane::template add_values<Number::kBfloat16, kProducts>(
        sums.sum, scaled_weights, [&](int product, int n) {
          return bytes_as_bfloat16(values_[n].pair[product / 4], values_[n + 1].pair[product / 4],
                                   product % 4);
        });
  }

  // Of the keys that load_keys() took last.
  DEVICE void load_values(int) {
    UNROLL for (int n = 0; n < Lane::kKeys; ++n) {
      read(values_[n], 1, from_lane(slot_, lane.key_of(n)), value_channel_);
    }
  }

  // Two lanes take a key, and each one a line of 128 bytes.
  DEVICE void prefetch(int first_key) const {
    const int own = lane_index();
    const uint32_t slot = slot_near(first_key + own / 2);
    prefetch_to_l2(slots_.bytes(own % 2, slot, minimum(first_channel_, channels(params_) - 1)));
    if (own % kDecodeKeys == 0) prefetch_to_l2(&slots_.scales(slot));
  }

  const Lane lane = {};

 private:
  // Two bytes of a stored word, as the integers that they stand for. From 1024 on, float16 counts
  // in ones.
  static DEVICE uint32_t stored_float16_pair(uint32_t word, int pair) {
    constexpr uint32_t kHighBytesOf1024 = 0x64646464, kMinus1152 = 0xe480e480;
    return multiply_add_float16x2(select_bytes(word, kHighBytesOf1024, pair ? 0x4342 : 0x4140),
                                  ones_of(Number::kFloat16), kMinus1152);
  }

  DEVICE int channel_of_share(int i) const { return key_channel_ + i * kRowLanes * kShareChannels; }

  // The split's last key stands in for those after it, which are hidden.
  DEVICE uint32_t slot_near(int key) const {
    return slots_.of(maximum(minimum(key, item_.end_key - 1), 0));
  }

  // What it leaves out meets a query's channel of 0, or is not stored.
  template <class Bytes>
  DEVICE void read(Bytes& bytes, int side, uint32_t slot, int channel, int offset = 0) const {
    load_once_if(channel + offset < channels(params_), bytes,
                 slots_.bytes(side, slot, channel) + offset);
  }

  DEVICE void rotate_queries(Shared& shared) const {
    const ByteCache& cache = params_.cache;
    constexpr int kThreads = Mma::kDecodeWarps * kWarpLanes;
    NO_UNROLL for (int first = 0; first < kDecodeRows * cache.row_lanes; first += kThreads) {
      const int row = (first + thread_index()) / cache.row_lanes;
      const Position query = item_.query(row);
      RowShare share(cache);
      share.load(item_.queries(params_), query.row, query.head);
      share.rotate();
      UNROLL for (int i = 0; i < kShareChannels; ++i) share.x[i] *= share.gain(i);
      const float peak = maximum_or_nan(share.peak(), kTiny), unit = reciprocal(peak);
      const float norm = square_root(share.squares(unit));
      if (row >= kDecodeRows || !share.holds_channels()) continue;
      uint32_t* pairs = shared.queries[row][share.first_byte() / kChunkChannels].pair;
      UNROLL for (int i = 0; i < kShareChannels / 2; ++i) {
        pairs[i] = pack_pair<Number::kFloat16>(share.x[2 * i] * unit, share.x[2 * i + 1] * unit) ^
                   params_.query_flip;
      }
      if (share.first_byte() != 0) continue;
      const float score_scale = peak * params_.score_scale * cache.rotated_channels();
      shared.score_scales[row] = score_scale;
      shared.score_errors[row] = score_scale * norm * (kLn2 * kStepError);
    }
  }

  DEVICE void hide_masked(NegScores& neg_scores, int first_key) const {
    const CacheMask& mask = params_.mask;
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const Position query = item_.query(minimum(lane_row(row), item_.rows - 1));
      const uint8_t* entries = mask.data + item_.batch * mask.batch_stride +
                               (item_.kv_head * item_.group + query.head) * mask.head_stride +
                               query.row * mask.row_stride;
      UNROLL for (int n = 0; n < Lane::kKeys; ++n) {
        const int column = first_key + lane.key_of(n) - slots_.occupancy.length + mask.columns;
        if (uint32_t(column) >= uint32_t(mask.columns) || !entries[column]) {
          neg_scores[element(row, n)] = FloatEncoding::hidden();
        }
      }
    }
  }

  // Returns the weight times its value's scale. The weight of a key whose score is far off says
  // nothing, so that key makes the variance infinite, or NaN.
  DEVICE float tallied(float weight, uint32_t scales, int row, Sums& sums) const {
    const float error = score_errors_[row] * bfloat16_to_float(scales);
    const float scaled = weight * bfloat16_to_float(scales >> 16);
    const auto add = [&](Tally tally, float a, float b) {
      float& sum = sums.sum[element(row, kSlice / kRowLanes + tally)];
      sum = multiply_add(a, b, sum);
    };
    add(kScoreVariance, weight, error > kMostKeyNoise ? -minus_infinity() : error * error);
    add(kValueScale, scaled, 1);
    add(kValueLog, scaled,
        binary_logarithm(maximum(scaled, 0x1p-126f)) + (sums.lazy_row_max[row] - kLog2Gain));
    return scaled;
  }

  const Params& params_;
  const DecodeItem& item_;
  const Slots slots_;
  int first_channel_, key_channel_, value_channel_;
  ScoreMap map_;
  float score_errors_[kLaneRows];
  uint32_t scales_[Lane::kKeys], slot_, next_scales_;
  Chunk queries_[kLaneRows][2 * kShares], keys_[Lane::kKeyGroups][kShares] = {};
  Run values_[Lane::kKeys] = {};
};

}  // namespace sageattn
