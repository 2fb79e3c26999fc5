// The split-KV kernel, for a few queries and a long cache. It is bound by memory: a thread block
// reads one split of one KV head's keys once, for all the query heads that share them.
//
// The warps take turns with steps of 16 keys, and each keeps its next step's loads in flight. At a
// head dim above one slice, a team of warps shares each step by channels, and adds up its scores.
#pragma once
#include "common/decode/operands.h"
#include "common/decode/states.h"
#include "common/schedule/pages.h"
#include "common/schedule/sequences.h"
#include "common/softmax/softmax.h"

namespace sageattn {

template <int kDim, Number kType, class Mma>
class Decoder {
  static constexpr int kWarps = Mma::kDecodeWarps;

 public:
  static constexpr int kThreads = kWarps * kWarpLanes;
  static constexpr int kResidentBlocks = 8 / kWarps;  // Python's plan of the splits assumes this

  static DEVICE void run(const DecodeParams& params) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory<sizeof(Shared)>());
    const Item item(params);
    const Role role(params);
    Operands operands(role.slice() * kSlice);
    Sums sums;
    attend(params, item, role, shared, operands, sums);
    publish(sums, operands, item.rows, shared.partials[role.warp]);
    sync_block();
    NO_UNROLL for (int row = role.warp; row < item.rows; row += kWarps) {
      store_row(params, item, role, shared.partials, row);
    }
  }

 private:
  static constexpr bool kHasTeams = kDim > kSliceChannels;
  static constexpr int kSlice = kHasTeams ? kSliceChannels : kDim;
  static constexpr int kLaneKeys = kDecodeKeys / kRowLanes, kScores = kLaneRows * kLaneKeys;
  static constexpr float kLog2Gain = kLog2GainOf<kType>;
  static_assert(kDecodeRows == kWarpRows);

  using Operands = DecodeOperands<kSlice, kType, Mma>;
  using NegScores = typename Operands::NegScores;
  using Sums = WeightedSums<kSlice>;

  struct Partial {
    float sums[kDecodeRows][kSlice + 1];  // padded against bank conflicts
    float totals[kDecodeRows], row_maxima[kDecodeRows];
  };
  using BlockScores = float[kScores][kHasTeams ? kThreads : 1];
  struct Shared {
    Partial partials[kWarps];
    BlockScores neg_scores[2];  // of even and odd steps, so that one barrier a step will do
  };
  static_assert(sizeof(Shared) <= decode_shared_bytes(kDim));

  // A thread block's rows and keys. Blocks that read the same or neighbouring bytes run together.
  struct Item {
    DEVICE explicit Item(const DecodeParams& params) {
      uint32_t index = block_index();
      const auto next_digit = [&](uint32_t base) {
        const int digit = index % base;
        return index /= base, digit;
      };
      first_row = next_digit(params.row_blocks) * kDecodeRows;
      kv_head = next_digit(params.kv_heads), split = next_digit(params.splits), batch = index;
      group = uint32_t(params.query_heads) / params.kv_heads;
      rows = minimum(params.q.rows * int(group) - first_row, kDecodeRows);

      const int capacity = params.pages.columns * params.pages.keys;
      const int length = minimum(maximum(params.lengths[batch], 0), capacity);
      band = Band(params.q.rows, length, params.window_left, params.window_right, false);
      const int first = band.first(query(0).row) / kDecodeKeys * kDecodeKeys;
      const int end = band.end(query(rows - 1).row);
      const int share =
          ceil_div(maximum(end - first, 0), params.splits * kDecodeKeys) * kDecodeKeys;
      first_key = first + split * share, end_key = minimum(first_key + share, end);
    }

    // Its head counts from the group's first.
    DEVICE Position query(int row) const {
      return {int((first_row + row) / group), 0, int((first_row + row) % group)};
    }

    int batch, kv_head, split, first_row, rows, first_key, end_key;
    uint32_t group;
    Band band;
  };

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

  static DEVICE void attend(const DecodeParams& params, const Item& item, Role role, Shared& shared,
                            Operands& operands, Sums& sums) {
    const int turn = role.teams() * kDecodeKeys, own = role.team() * kDecodeKeys;
    const auto page_at = [&](int key) {
      return page_of(params.pages, item.batch, key, item.end_key);
    };
    const auto rows_at = [&](const Tensor& tensor, int page, int key) {
      return page_rows(params.pages, tensor, page, item.kv_head, key, item.end_key);
    };
    int key = item.first_key + own, page = page_at(key), next_page = page_at(key + turn);
    const Rows queries(params.q, item.batch, item.kv_head * item.group, {0, params.q.rows});
    operands.load_queries(queries, [&](int row) { return item.query(row); });
    operands.load_keys(rows_at(params.k, page, key), key);
    operands.load_values(rows_at(params.v, page, key), key, item.band.first(item.query(0).row));
    operands.flip_queries(params.query_flip);

    Span seen[kLaneRows];
    UNROLL for (int row = 0; row < kLaneRows; ++row) {
      const int query = item.query(lane_row(row)).row, first = item.band.first(query);
      seen[row] = {first, maximum(minimum(item.band.end(query), item.end_key) - first, 0)};
    }

    // All warps make as many steps, because each step has a barrier for the teams.
    NO_UNROLL for (int parity = 0; key - own < item.end_key; key += turn, parity ^= 1) {
      NegScores neg_scores;
      operands.multiply_keys(neg_scores);
      page = next_page, next_page = page_at(key + 2 * turn);
      operands.load_keys(rows_at(params.k, page, key + turn), key + turn);
      if constexpr (kHasTeams) add_across_team(neg_scores, role, shared.neg_scores[parity]);
      hide(neg_scores, seen, key + operands.key_of(0));

      uint32_t p[kScores / 2];
      exponentiate(p, neg_scores, params.score_scale, sums);
      Mma::template add_to_row_totals<kType>(sums.sum + sums.denominator(0), p);
      operands.add_values(sums.sum, p);
      end_scheduling_window();
      operands.load_values(rows_at(params.v, page, key + turn), key + turn);
      if (!params.prefetches) continue;
      const int later = key + 2 * turn;
      operands.prefetch(rows_at(params.k, next_page, later), later, role.slice() * kSlice);
      operands.prefetch(rows_at(params.v, next_page, later), later, role.slice() * kSlice);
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

  static DEVICE void exponentiate(uint32_t (&p)[kScores / 2], NegScores& neg_scores,
                                  float score_scale, Sums& sums) {
    ScoreMap map;
    fill(map.scale, score_scale);
    Exponentials<FloatEncoding, kLaneKeys>(neg_scores, map, kLog2Gain, sums)
        .template pack<kType>(p);
  }

  static DEVICE void publish(const Sums& sums, const Operands& operands, int rows,
                             Partial& partial) {
    UNROLL for (int i = 0; i < kLaneRows; ++i) {
      const float total = Mma::whole_row_total(sums.sum[sums.denominator(i)]);
      const int row = lane_row(i);
      if (row >= rows) continue;
      if (lane_in_row() == 0)
        partial.totals[row] = total, partial.row_maxima[row] = sums.lazy_row_max[i];
      UNROLL for (int n = 0; n < kSlice / kRowLanes; ++n) {
        partial.sums[row][operands.channel_of(n)] = sums.sum[element(i, n)];
      }
    }
  }

  // Joins the teams' sums. A row that saw no key gets zeros and -inf.
  static DEVICE void store_row(const DecodeParams& params, const Item& item, Role role,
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
    NO_UNROLL for (int channel = lane_index(); channel < params.q.channels; channel += kWarpLanes) {
      float sum = 0;
      for_each_team(kHasTeams ? channel / kSlice : 0, [&](int team, const Partial& of) {
        sum = multiply_add(weights[team], of.sums[row][channel % kSlice], sum);
      });
      result.store(item.split, channel, sum * normaliser);
    }
    if (lane_index() == 0 && result.has_lse()) {
      *result.lse(item.split) = (row_max + (binary_logarithm(total) - kLog2Gain)) * kLn2;
    }
  }
};

}  // namespace sageattn
