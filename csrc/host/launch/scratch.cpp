#include "host/launch/scratch.h"

#include <algorithm>
#include <stdexcept>

namespace sageattn {
bool is_countable(std::initializer_list<int64_t> factors) {
  int64_t product = 1;
  for (const int64_t factor : factors) {
    if (factor < 0 || factor > kMaxCount || (product *= factor) > kMaxCount) return false;
  }
  return true;
}

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

int64_t Sizes::key_tiles() const {
  return offsets ? keys / kTileKeys + samples() : std::max(1, ceil_div(keys, kTileKeys));
}

void check_sizes(const Sizes& sizes) {
  const auto [batch, heads, queries, head_dim, kv_heads, keys, mask_batch, mask_heads, mask_rows,
              offsets, keeps_queries, has_tails] = sizes;
  require(0 < head_dim && head_dim <= kMaxHeadDim, "unsupported head dim");
  require(is_countable({queries}) && is_countable({keys}) && is_countable({offsets}) &&
              is_countable({batch, heads, queries / 64 + 2 + offsets}) &&
              is_countable({batch, kv_heads, keys / 64 + 2 + offsets}) &&
              is_countable({sizes.samples(), kv_heads, kSampleJobs + 2}),
          "too many heads or rows: their blocks must number under 2^30");
  require(batch > 0 && kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
          "q's heads must be a multiple of k's");
  require(!offsets || (batch == 1 && !mask_batch && !keeps_queries),
          "a packed batch has one sample's shape, and no mask");
  if (!mask_batch && !mask_heads && !mask_rows) return;
  require((mask_batch == 1 || mask_batch == batch) && (mask_heads == 1 || mask_heads == heads) &&
              (mask_rows == 1 || (queries > 0 && (mask_rows == queries ||
                                                  mask_rows == ceil_div(queries, kMaskRows)))),
          "the mask's shape does not match");
  require(is_countable({mask_batch, mask_heads, mask_rows}) &&
              is_countable({mask_batch, mask_heads,
                            count_stripes(mask_rows, sizes.mask_row_shift()), sizes.key_tiles()}),
          "the mask is too large: its rows and its blocks must number under 2^30");
}

ScratchLayout::ScratchLayout(const Format& format, const Sizes& sizes) {
  take(sizeof(Counters));
  const int64_t key_tiles = sizes.key_tiles(), planes = sizes.mask_batch * sizes.mask_heads;
  sequences = take(sizes.offsets ? sizes.samples() * sizeof(Sequence) : 0);
  mask_peaks = take(planes * sizes.mask_rows * sizeof(float));
  mask_counts = take(planes * sizes.mask_rows * sizeof(int32_t));
  mask_flags = take(planes * count_stripes(sizes.mask_rows, sizes.mask_row_shift()) * key_tiles);
  mask_visible = take(planes * sizes.mask_rows * key_tiles * sizeof(KeyBits));
  mask_live = take(sizes.mask_batch * live_heads(sizes.mask_heads, sizes.kv_heads) * key_tiles *
                   sizeof(KeyBits));
  statistics = take(sizes.samples() * sizes.kv_heads * format.statistics_bytes);
  const int64_t of_head = key_tiles + (sizes.has_tails ? ceil_div(key_tiles, kTailTiles) : 0);
  const int64_t tile_count = format.is_exact ? 0 : sizes.batch * sizes.kv_heads * of_head;
  k_scales = take(tile_count * sizeof(float));
  tiles = take(tile_count * format.tile_bytes);
  const int64_t slab_count = sizes.batch * sizes.heads * ceil_div(sizes.queries, kWarpRows);
  slabs = take(sizes.keeps_queries ? slab_count * format.slab_bytes : 0);
  const int64_t blocks =
      sizes.queries / format.block_queries + (sizes.offsets ? sizes.samples() : 1);
  guard_blocks = take(format.is_exact ? 0 : sizes.batch * sizes.heads * blocks);
}

}  // namespace sageattn
