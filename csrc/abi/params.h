// The one argument of the attention kernels. The host compiles it too, so types have fixed widths.
#pragma once
#include <cstdint>

#include "abi/sparse.h"

namespace sageattn {

constexpr uint32_t kPairSignBits = 0x80008000;  // of two 16-bit floats in one word

// A caller's 16-bit [batch, head, row, channel] tensor. Strides count elements.
struct Tensor {
  uint16_t* data;
  int64_t batch_stride, head_stride, row_stride, channel_stride;
  int32_t rows, channels;
  int32_t is_bfloat16;
  int32_t is_chunked;  // every run of 8 channels is contiguous and 16-byte aligned
};

struct Span {
  int32_t first, count;
};
// The rows of one sample.
struct alignas(16) Sequence {
  Span queries, keys;
};

// One bit for each key of a tile.
struct alignas(16) KeyBits {
  uint32_t word[4];
};

enum class MaskType : int32_t { kNone, kBool, kFloat16, kBfloat16, kFloat32 };

// A caller's [batch, head, row, key] mask. Each of the first three sizes is 1 or the call's own,
// and a "plane" index runs over the first two.
struct Mask {
  const void* data;
  int64_t batch_stride, head_stride, row_stride;  // keys are contiguous
  int32_t batch, heads, rows;
  MaskType type;
  int32_t entry_bytes;
  int16_t row_shift;     // an entry stands for 2^row_shift queries
  int16_t is_of_blocks;  // and for half a tile, in place of one key

  // What mask_scan.h finds in it.
  float* peaks;      // [plane, row]: the largest bias; null for a bool mask
  int32_t* counts;   // [plane, row]: of its visible keys; null for a mask of one row
  uint8_t* flags;    // [plane, block of rows, tile]
  KeyBits* visible;  // [plane, tile, row]
  uint32_t* runs;    // [plane, row, tile]: in place of that for blocks, a bit for each 4 keys
  KeyBits* live;     // [batch, KV head or 1, tile]: visible to any query
};

// What regrouping needs of Q or of K.
struct Grouping {
  int32_t* order;          // [batch, head, place]
  const Span* spans;       // [batch, head]: the places that may move
  uint16_t* projections;   // [KV head, kSketchDim, padded channel], in the rows' type
  PackedSketch* sketches;  // [batch, head, row]
  uint32_t* labels;        // [batch, head, place]
  int64_t block_rows;
};

// Sparse attention. A "block" index runs over batch, heads and blocks of queries together.
struct Selection {
  const Rule* rules;              // [head]
  const uint8_t* pinned_queries;  // [block], or null
  const uint8_t* pinned_keys;     // [KV head, tile], or null
  uint8_t* tiers;                 // [block, tile]
  HeadPlan* head_plans;           // [batch, head]
  uint32_t* suspects;             // [batch, head, suspect]
  Choice* chosen;                 // [block, tile], for the caller
  uint32_t* estimated;    // [block, tail tile]: a bit for each tile left out. Null if dense.
  uint16_t* query_means;  // [block, padded channel]
  uint16_t *key_pools, *value_pools;  // [KV head, pool, padded channel]

  // For one round of heads.
  Demand* demands;           // [head, block of queries, tile]
  uint32_t* tiles_of_keys;   // [head, row of k], for a budget
  ProbedTile* probed_tiles;  // [head, probe, tile]
  Verdict* verdicts;         // [head, probe]
  int32_t first_head, round_heads;

  int64_t tile_bytes;
  int32_t block_queries, query_blocks;
  int32_t probes;       // of each head, or 0
  int32_t reuses_plan;  // the tiers and the heads' plans are inputs
};

// A cache whose k and v are [page, head, key, channel]. A contiguous one has one page per sample.
struct Pages {
  const int32_t* table;  // [sample, column], or null if sample i has page i
  int64_t table_stride;
  int32_t count, columns;
  int32_t keys;  // of a page: a multiple of 16 if there are several columns
};

// Where a quantized kernel reports the queries that it cannot serve. See quantize/guard.h.
struct Guard {
  uint8_t* blocks;  // [batch, head, block of queries], or null if no exact kernel follows
  int32_t* any_block;
  uint8_t* heads;  // [batch, head], or null if the caller did not ask
  int32_t block_queries;
  int32_t is_redoing;  // this launch is the exact one, and computes only the marked blocks
};

// The last work items of a Hopper call may have their keys cut into parts. See sm90/split.cuh.
struct Split {
  void* partials;  // [part, item, 16 queries]
  int32_t items, parts;
};

struct Params {
  Tensor q, k, v, out;
  Mask mask;
  float* lse;  // [batch, head, query], or null

  // [batch, head, place]: the row of q and out, or of k and v, that takes each place. Blocks, bands
  // and masks are made of places. Null if each row takes its own.
  const int32_t *query_order, *key_order;
  Selection selection;
  Grouping groupings[2];   // of Q and K
  int32_t level;           // of their trees
  int32_t segment_warps;   // that split one segment together
  int32_t cut_keys;        // if not 0, each run of twice so many keys is halved instead
  uint8_t* diffuse_heads;  // [KV head], or null: those that stay dense

  // A packed batch has these. Its samples share the rows of tensors whose batch stride is 0.
  const int32_t *query_offsets, *key_offsets;
  Sequence* sequences;  // [batch]

  // Scratch memory, laid out in tiles.h. A "KV head" index runs over batch and heads together.
  int32_t* items_claimed;
  Guard guard;
  void* statistics;  // [KV head]
  float* k_scales;   // [KV head, tile]
  uint8_t* tiles;    // [KV head, tile]
  void* slabs;       // [batch, head, 16 queries] if Q is quantized ahead, or null

  int32_t batch, query_heads, kv_heads;
  int32_t key_tiles;          // of one head of `k`; at least one, even with no keys
  int32_t scan_parts;         // thread blocks that share the scan of one head's K, or V
  int32_t interleaved_heads;  // whose query blocks take turns in the order of work items
  int32_t has_int8_values;
  int32_t follows_packing;  // the same call launched the pack kernel
  int32_t packs_pools;      // k and v are the pools of the keys that the statistics describe
  int32_t is_causal;
  int32_t window_left, window_right;
  float scale;        // the caller's
  float score_scale;  // |scale| * log2(e), over the gain of the two rotations

  // An exact call on a cache has these. Each sample's keys number at most k.rows.
  const int32_t* key_counts;  // [batch]
  Pages pages;

  // [batch, head], or null: the variance that the scores have already, from keys stored in 8 bits.
  const float* stored_variance;

  Split split;
};

// The argument of the Hopper mainloop, whose tensor memory accelerator (TMA) reads the caller's
// tensors. A map describes one in boxes of some rows by 64 channels.
struct MappedParams : Params {
  struct alignas(64) Map {
    uint8_t bytes[128];
  } k_map, v_map, bias_map;
  // The rows of those boxes, or 0 with no such map. An exact recipe maps k and v, and one with
  // E4M3 P maps a 16-bit mask, if the strides allow it.
  int32_t box_keys, bias_rows;
};

static_assert(sizeof(Tensor) == 56 && sizeof(Mask) == 104 && sizeof(Params) == 840 &&
                  sizeof(MappedParams) == 1344,
              "host and device must agree");

}  // namespace sageattn
