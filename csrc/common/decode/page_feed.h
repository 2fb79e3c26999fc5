// The split-KV kernel's feed for a 16-bit cache. A warp loads its share of Q, K and V from the
// caller's tensors straight into the registers of matrix operands. The channels of the output are
// independent, so V too is loaded in whole runs. A step's keys lie in one page.
#pragma once
#include "common/base/row_products.h"
#include "common/decode/item.h"
#include "common/schedule/pages.h"
#include "common/softmax/softmax.h"

namespace sageattn {

template <int kSlice, Number kType, class Mma>
class PageFeed {
  using Lane = DecodeLane<Mma>;
  static constexpr int kChunks = kSlice / (kRowLanes * kChunkChannels);
  static constexpr int kProducts = kSlice / kProductColumns;
  static constexpr int kRun = kProducts < kChunkChannels ? kProducts : kChunkChannels;
  struct alignas(2 * kRun) Run {
    uint32_t pair[kRun / 2];
  };

 public:
  using Params = DecodeParams;
  using NegScores = float[kLaneRows * Lane::kKeys];
  using Sums = WeightedSums<kSlice>;
  struct Shared {};
  static constexpr int kTallyCount = 0;
  static constexpr float kLog2Gain = kLog2GainOf<kType>;

  static DEVICE int length(const Params& params, int batch) {
    return minimum(maximum(params.lengths[batch], 0), params.pages.columns * params.pages.keys);
  }
  static DEVICE int channels(const Params& params) { return params.q.channels; }

  DEVICE PageFeed(const Params& params, const DecodeItem& item, int first_channel)
      : params_(params),
        item_(item),
        first_channel_(first_channel),
        key_channel_(first_channel + lane_channel(0)),
        value_channel_(first_channel + Lane::template channel_in<kRun>(0, lane.b_row)) {}

  DEVICE int channel_of(int n) const { return lane.template channel_of<kRun>(n); }

  DEVICE void start(int key, int turn, Shared&) {
    page_ = page_at(key), next_page_ = page_at(key + turn);
    const Rows queries = item_.queries(params_);
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const Position query = item_.query(lane_row(row));
      UNROLL for (int i = 0; i < kChunks; ++i) {
        const int channel = key_channel_ + i * kRowLanes * kChunkChannels;
        queries_[row][i] = queries.at({query.row, channel, query.head});
      }
    }
    read_keys(key);
    load_values(key, item_.first_seen());
    UNROLL for (int i = 0; i < kLaneRows * kChunks; ++i) {
      UNROLL for (uint32_t& pair : queries_[i / kChunks][i % kChunks].pair) {
        pair ^= params_.query_flip;
      }
    }
  }

  DEVICE void multiply_keys(NegScores& neg_scores) const {
    multiply_rows<kType, Mma>(neg_scores, queries_, keys_);
  }

  DEVICE void load_keys(int key, int turn) {
    page_ = next_page_, next_page_ = page_at(key + turn);
    read_keys(key);
  }

  DEVICE void add_values(NegScores& neg_scores, int, Sums& sums) const {
    ScoreMap map;
    fill(map.scale, params_.score_scale);
    uint32_t p[kLaneRows * Lane::kKeys / 2];
    Exponentials<FloatEncoding, Lane::kKeys>(neg_scores, map, kLog2Gain, sums)
        .template pack<kType>(p);
    Mma::template add_to_row_totals<kType>(sums.sum + sums.denominator(0), p);
    Lane::template add_values<kType, kProducts>(sums.sum, p, [&](int product, int n) {
      const auto of_key = [&](int i) {
        return values_[i][product / kRun].pair[product % kRun / 2];
      };
      return pack_halves(product % 2, of_key(n), of_key(n + 1));
    });
  }

  // Keys before `first_seen` may hold a NaN, which a weight of zero would not keep out.
  DEVICE void load_values(int first_key, int first_seen = INT32_MIN) {
    const Rows values = rows_at(params_.v, page_, first_key);
    UNROLL for (int n = 0; n < Lane::kKeys; ++n) {
      const int key = first_key + lane.key_of(n), row = key < first_seen ? kNoRow : key;
      values.read_once(values_[n], RunPattern<1, kRun * kProductColumns>{{row}, value_channel_});
    }
  }

  // Two lanes take a key, and each one a line of 128 bytes.
  DEVICE void prefetch(int first_key) const {
    const auto prefetch_from = [&](const Tensor& tensor) {
      const int own = lane_index();
      rows_at(tensor, next_page_, first_key)
          .template prefetch<64>({first_key + own / 2, first_channel_ + own % 2 * 64});
    };
    prefetch_from(params_.k), prefetch_from(params_.v);
  }

  const Lane lane = {};

 private:
  DEVICE int page_at(int key) const {
    return page_of(params_.pages, item_.batch, key, item_.end_key);
  }
  DEVICE Rows rows_at(const Tensor& tensor, int page, int key) const {
    return page_rows(params_.pages, tensor, page, item_.kv_head, key, item_.end_key);
  }

  DEVICE void read_keys(int first_key) {
    const Rows keys = rows_at(params_.k, page_, first_key);
    UNROLL for (int group = 0; group < Lane::kKeyGroups; ++group) {
      const int key = first_key + group * kProductColumns + lane.b_row;
      keys.read_once(keys_[group], RunPattern<1, kRowLanes * kChunkChannels>{{key}, key_channel_});
    }
  }

  const Params& params_;
  const DecodeItem& item_;
  int first_channel_, key_channel_, value_channel_;
  int page_, next_page_;  // of the keys last loaded, and of those one turn later
  Chunk queries_[kLaneRows][kChunks], keys_[Lane::kKeyGroups][kChunks];
  Run values_[Lane::kKeys][kProducts / kRun];
};

}  // namespace sageattn
