// The split-KV kernel, for a few queries and a long cache. It is bound by memory: a thread block
// reads one split of one KV head's keys once, for all the query heads that share them.
//
// The warps take turns with steps of 16 keys, and each keeps its next step's loads in flight. At a
// head dim above one slice, a team of warps shares each step by channels, and adds up its scores.
// A feed brings Q, K and V from one kind of cache, and multiplies them.
#pragma once
#include "common/decode/item.h"
#include "common/decode/states.h"
#include "common/softmax/scores.h"

namespace sageattn {

constexpr int slice_of(int dim) { return dim > kSliceChannels ? kSliceChannels : dim; }

template <int kDim, class Feed, class Mma>
class Decoder {
  static constexpr int kWarps = Mma::kDecodeWarps;

 public:
  using Params = typename Feed::Params;
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kResidentBlocks = 8 / kWarps;  // Python's plan of the splits assumes this

  static DEVICE void run(const Params& params) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory<sizeof(Shared)>());
    const DecodeItem item(params, [&](int batch) { return Feed::length(params, batch); });
    const Role role(params);
    Feed feed(params, item, role.slice() * kSlice);
    Sums sums;
    attend(params, item, role, shared, feed, sums);
    if (!std::is_empty_v<typename Feed::Shared>) sync_block();
    publish(sums, feed, item.rows, shared.partials[role.warp]);
    sync_block();
    NO_UNROLL for (int row = role.warp; row < item.rows; row += kWarps) {
      store_row(params, item, role, shared.partials, row);
    }
  }

 private:
  static constexpr bool kHasTeams = kDim > kSliceChannels;
  static constexpr int kSlice = slice_of(kDim);
  static constexpr int kLaneKeys = kDecodeKeys / kRowLanes, kScores = kLaneRows * kLaneKeys;
  static_assert(kDecodeRows == kWarpRows);

  using NegScores = typename Feed::NegScores;
  using Sums = typename Feed::Sums;

  struct Partial {
    float sums[kDecodeRows][(kSlice + Feed::kTallyCount) | 1];  // odd, against bank conflicts
    float totals[kDecodeRows], row_maxima[kDecodeRows];
  };
  using BlockScores = float[kScores][kHasTeams ? kThreads : 1];
  struct Shared {
    union {
      typename Feed::Shared of_feed;
      Partial partials[kWarps];
    };
    BlockScores neg_scores[2];  // of even and odd steps, so that one barrier a step will do
  };
  static_assert(sizeof(Shared) <= decode_shared_bytes(kDim));

  struct Role {
    DEVICE explicit Role(const DecodeParams& params)
        : warp(from_first_lane(thread_index() / kWarpLanes)),
          team_bits(kHasTeams ? 1 + (params.q.channels > 2 * kSlice) : 0) {}

    DEVICE int team_warps() const { return 1 << team_bits; }
    DEVICE int teams() const { return kWarps >> team_bits; }
    DEVICE int team() const { return warp >> team_bits; }
    DEVICE int slice() const { return warp & (team_warps() - 1); }

    int warp, team_bits;
  };

  static DEVICE void attend(const Params& params, const DecodeItem& item, Role role, Shared& shared,
                            Feed& feed, Sums& sums) {
    const int turn = role.teams() * kDecodeKeys, own = role.team() * kDecodeKeys;
    int key = item.first_key + own;
    feed.start(key, turn, shared.of_feed);

    Span seen[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const int query = item.query(lane_row(row)).row, first = item.band.first(query);
      seen[row] = {first, maximum(minimum(item.band.end(query), item.end_key) - first, 0)};
    }

    // All warps make as many steps, because each step has a barrier for the teams.
    NO_UNROLL for (int parity = 0; key - own < item.end_key; key += turn, parity ^= 1) {
      NegScores neg_scores;
      feed.multiply_keys(neg_scores);
      feed.load_keys(key + turn, turn);
      if constexpr (kHasTeams) add_across_team(neg_scores, role, shared.neg_scores[parity]);
      hide(neg_scores, seen, key + feed.lane.key_of(0));
      feed.add_values(neg_scores, key, sums);
      end_scheduling_window();
      feed.load_values(key + turn);
      if (params.prefetches) feed.prefetch(key + 2 * turn);
    }
  }

  // In one order, so that the team's warps agree to the bit.
  static DEVICE void add_across_team(NegScores& neg_scores, Role role, BlockScores& of_block) {
    UNROLL for (int i = 0; i < kScores; ++i) of_block[i][thread_index()] = neg_scores[i];
    sync_block();
    fill(neg_scores, 0);
    NO_UNROLL for (int slice = 0; slice < role.team_warps(); ++slice) {
      const int thread = thread_index() + (slice - role.slice()) * kWarpLanes;
      UNROLL for (int i = 0; i < kScores; ++i) neg_scores[i] += of_block[i][thread];
    }
  }

  // `first_key` is the lane's own.
  static DEVICE void hide(NegScores& neg_scores, const Span (&seen)[kLaneRows], int first_key) {
    UNROLL for (int i = 0; i < kScores; ++i) {
      const int row = i / kLaneKeys, n = i % kLaneKeys;
      const uint32_t past_first = first_key + column_after_first(n) - seen[row].first;
      if (past_first >= uint32_t(seen[row].count))
        neg_scores[element(row, n)] = FloatEncoding::hidden();
    }
  }

  static DEVICE void publish(const Sums& sums, const Feed& feed, int rows, Partial& partial) {
    UNROLL for (int i = 0; i < kLaneRows; ++i) {
      const float total = Mma::whole_row_total(sums.sum[sums.denominator(i)]);
      const int row = lane_row(i);
      UNROLL for (int t = 0; t < Feed::kTallyCount; ++t) {
        const float tally = row_sum(sums.sum[element(i, kSlice / kRowLanes + t)]);
        if (lane_in_row() == 0) partial.sums[row][kSlice + t] = tally;
      }
      if (row >= rows) continue;
      if (lane_in_row() == 0)
        partial.totals[row] = total, partial.row_maxima[row] = sums.lazy_row_max[i];
      UNROLL for (int n = 0; n < kSlice / kRowLanes; ++n) {
        partial.sums[row][feed.channel_of(n)] = sums.sum[element(i, n)];
      }
    }
  }

  // Joins the teams' sums. A row that saw no key gets zeros and -inf. Tallies follow the channels.
  static DEVICE void store_row(const Params& params, const DecodeItem& item, Role role,
                               const Partial (&partials)[kWarps], int row) {
    const auto for_each_team = [&](int slice, auto visit) {
      UNROLL for (int team = 0; team < kWarps; ++team) {
        if (team < role.teams()) visit(team, partials[team * role.team_warps() + slice]);
      }
    };
    float row_max = kLowestFloat, total = 0, weights[kWarps] = {};
    for_each_team(0,
                  [&](int, const Partial& of) { row_max = maximum(row_max, of.row_maxima[row]); });
    for_each_team(0, [&](int team, const Partial& of) {
      weights[team] = power_of_two(of.row_maxima[row] - row_max);
      total = multiply_add(weights[team], of.totals[row], total);
    });

    const Position query = item.query(row);
    const StateRow result(params.results, item.batch, item.kv_head * item.group + query.head,
                          query.row);
    const float normaliser = total == 0 ? 0 : reciprocal(total);
    const int channels = Feed::channels(params), columns = channels + Feed::kTallyCount;
    NO_UNROLL for (int channel = lane_index(); channel < columns; channel += kWarpLanes) {
      const bool is_tally = Feed::kTallyCount && channel >= channels;
      const int column = is_tally ? kSlice + channel - channels : channel % kSlice;
      float sum = 0;
      for_each_team(kHasTeams && !is_tally ? channel / kSlice : 0,
                    [&](int team, const Partial& of) {
                      sum = multiply_add(weights[team], of.sums[row][column], sum);
                    });
      result.store(item.split, channel, sum * normaliser);
    }
    if (lane_index() == 0 && result.has_lse()) {
      *result.lse(item.split) = (row_max + (binary_logarithm(total) - Feed::kLog2Gain)) * kLn2;
    }
  }
};

}  // namespace sageattn
