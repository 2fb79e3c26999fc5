// What there is to compute: work items, the key blocks of each, and which of those need masking.
#pragma once
#include "common/params.h"
#include "common/tiles.h"
#include "platform.h"

namespace sageattn {

// One block of one head's queries.
struct alignas(16) Work {
  int batch, head, kv_head, first_query;
};

template <int kQueries>
DEVICE int count_work(const Params& params) {
  return params.batch * params.query_heads * ceil_div(params.q.rows, kQueries);
}

// Items go through a few heads at a time, whose tiles stay in L2, and through the last queries
// first: under a causal mask those take longest, and short items should end the kernel.
template <int kQueries>
DEVICE Work work_at(const Params& params, int item) {
  const uint32_t from_end = count_work<kQueries>(params) - 1 - item;
  const uint32_t round_items = params.heads_per_round * ceil_div(params.q.rows, kQueries);
  const uint32_t first_head = from_end / round_items * params.heads_per_round;
  const uint32_t heads =
      minimum(params.heads_per_round, params.batch * params.query_heads - int(first_head));
  const uint32_t in_round = from_end % round_items, head = first_head + in_round % heads;
  const uint32_t query_heads = params.query_heads, group = query_heads / params.kv_heads;
  return {int(head / query_heads), int(head % query_heads), int(head / group),
          int(in_round / heads * kQueries)};
}

// Query i sees keys 0 to visible_keys(i) - 1. Causal masks start at the top left, as SDPA's do.
DEVICE int visible_keys(const Params& params, int query) {
  return params.is_causal ? minimum(query + 1, params.k.rows) : params.k.rows;
}

// The tiles that a block of queries visits. There is always one, even if all of it is hidden.
class KeyBlocks {
 public:
  DEVICE KeyBlocks(const Params& params, int first_query, int queries)
      : count_(maximum(1, ceil_div(visible_keys(params, first_query + queries - 1), kTileKeys))),
        unmasked_(visible_keys(params, first_query) / kTileKeys) {}

  DEVICE int count() const { return count_; }
  DEVICE int tile(int i) const { return i; }
  DEVICE bool needs_mask(int i) const { return i >= unmasked_; }

 private:
  int count_, unmasked_;
};

}  // namespace sageattn
