// The kernels of a target's `decode` code object. The platform's `Mma` must be declared first.
#pragma once
#include "common/base/entry.h"
#include "common/cache/vouch.h"
#include "common/decode/byte_feed.h"
#include "common/decode/decode.h"
#include "common/decode/mend.h"
#include "common/decode/merge.h"
#include "common/decode/page_feed.h"

#define SAGEATTN_DECODER(name, dim, ...)                                                 \
  using name##_d##dim = Decoder<dim, __VA_ARGS__, Mma>;                                  \
  SAGEATTN_ENTRY(decode_##name##_d##dim, name##_d##dim::Params, name##_d##dim::kThreads, \
                 name##_d##dim::kResidentBlocks, name##_d##dim)
#define SAGEATTN_DECODERS(dim)                                                     \
  SAGEATTN_DECODER(float16, dim, PageFeed<slice_of(dim), Number::kFloat16, Mma>)   \
  SAGEATTN_DECODER(bfloat16, dim, PageFeed<slice_of(dim), Number::kBfloat16, Mma>) \
  SAGEATTN_DECODER(bytes, dim, ByteFeed<slice_of(dim), Mma>)

namespace sageattn {

SAGEATTN_DECODERS(64)
SAGEATTN_DECODERS(128)
SAGEATTN_DECODERS(512)
// The first is for bandwidth. The others are for the latency of a few rows in many parts.
SAGEATTN_ENTRY(merge, MergeParams, kMergeWarps* kWarpLanes, 6, Merger<1, 2>)
SAGEATTN_ENTRY(merge_splits, MergeParams, kMergeWarps* kWarpLanes, 4, Merger<kMergeWarps, 32>)
SAGEATTN_ENTRY(merge_wide_splits, MergeParams, kMergeWarps* kWarpLanes, 4,
               Merger<kMergeWarps, 16, 2 * kSliceChannels>)
SAGEATTN_ENTRY(mend_rows, MendParams, kMendWarps* kWarpLanes, 6, RowMender)

SAGEATTN_ENTRY(edit, CacheParams, kCacheThreads, 1, Editor)
SAGEATTN_ENTRY(narrow, CacheParams, kCacheThreads, 4, Narrower)
SAGEATTN_ENTRY(widen, CacheParams, kCacheThreads, 3, Widener)
SAGEATTN_ENTRY(survey, VouchParams, kCacheThreads, 1, Surveyor)
SAGEATTN_ENTRY(vouch, VouchParams, kCacheThreads, 4, Voucher)

}  // namespace sageattn
