// The numbers and the records of sparse attention. docs/contributing/sparse.md explains the steps.
#pragma once
#include <cstdint>

#include "abi/recipe.h"

namespace sageattn {

// A tile that a block of queries leaves out counts as its pools: the means of runs of its keys, and
// of their values. The pools of kTailTiles tiles are packed as one more tile, called a tail tile.
constexpr int kPoolKeys = 32, kTilePools = kTileKeys / kPoolKeys,
              kTailTiles = kTileKeys / kTilePools;
constexpr float kLog2PoolKeys = 5;

constexpr int kSketchDim = 16;
struct alignas(16) PackedSketch {
  uint32_t pairs[kSketchDim / 2];  // of float16, so that a long call's sketches fit in L2
};
// A head is diffuse, and has nothing to skip, if its sketches miss this share of the variance of
// its scores. The last kHeldOut directions of a sketch measure that.
constexpr float kDiffuseShare = 0.6f;
constexpr int kHeldOut = 6;

constexpr int kScannedQueries = 64, kScannedTiles = 8;  // by one thread block

// A tile's demand is its share of the mean query's attention, or kStrayWeight of the share that any
// one query gives one of its pools, or gives its own key there. Tier 1 ends below kFirstTierDemand
// times the mean tile's.
constexpr int kTiers = 32;
constexpr float kStrayWeight = 1.0f / 4, kFirstTierDemand = 4, kTiersInOctave = 1.5f;

constexpr int kProbes = 256, kFewProbes = 64;  // for a budget, and for a plan that has none
// Half of a budget's probes are suspects. Each is the query, in its run of places, whose best tile
// is least wanted by its block: by the block's mean query, or by a plan's tiers.
constexpr int kSuspects = kProbes / 2;
// No probe's own error may be over kRowBudgets budgets. Where pools show less than kShownShare of
// the probes' attention, most of it goes to single keys that they hide. A few rows that no probe
// stands for then fail by far more than the probes do, so that limit falls in proportion.
constexpr float kRowBudgets = 16, kShownShare = 0.5f;
// A plan with no budget may reach kStaleFactor times its first error, plus kStaleError.
constexpr float kStaleFactor = 1.25f, kStaleError = 0.01f;

// A block of queries computes its heaviest tiles until it has both a `topk` share of their number
// and a `cdf` share of their mass. A head adds tiers until its error is at most `max_error`.
struct Rule {
  float topk, cdf, max_error;
};
enum class Choice : uint8_t { kHidden, kEstimated, kComputed };

struct alignas(8) Demand {
  float mass;        // log2 of the mean query's sum of exponentials; the ranker makes it a share
  float most_share;  // of any query, for any of the tile's pools
};

// A suspect's offset in its run has the low bits of a word, and how unusual it is has the others.
constexpr int kSuspectOffsetBits = 22;

// Attention over some keys alone, in 8 channels of bfloat16.
struct PartialResult {
  uint32_t pairs[4];
  float log2_mass;
};
struct alignas(8) ProbedTile {
  PartialResult of[2];  // in full, and by its pools
};
// A probe's L1 error with each last tier. The very last has none, and holds its output's L1 norm.
struct Verdict {
  float of[kTiers];
  float log2_shown;  // the mass of all pools, over that of all keys
};
// Relative L1 errors: of all probes together, and of the worst, as weighed for its limit.
struct Errors {
  float of_head, of_row;
};
// What a plan keeps of a head, beside its tiers.
struct HeadPlan {
  Errors limits;
  float last_tier;      // of the call that made it. No later call computes fewer tiers.
  float block_queries;  // of the kernel that it was made for
};

}  // namespace sageattn
