// The kernels of a target's `decode` code object. The platform's `Mma` must be declared first.
#pragma once
#include "common/base/entry.h"
#include "common/decode/decode.h"
#include "common/decode/mend.h"
#include "common/decode/merge.h"

#define SAGEATTN_DECODER(name, type, dim)                                                \
  SAGEATTN_ENTRY(                                                                        \
      decode_##name##_d##dim, DecodeParams, (Decoder<dim, Number::type, Mma>::kThreads), \
      (Decoder<dim, Number::type, Mma>::kResidentBlocks), Decoder<dim, Number::type, Mma>)
#define SAGEATTN_DECODERS(dim) \
  SAGEATTN_DECODER(float16, kFloat16, dim) SAGEATTN_DECODER(bfloat16, kBfloat16, dim)

namespace sageattn {

SAGEATTN_DECODERS(64)
SAGEATTN_DECODERS(128)
SAGEATTN_DECODERS(512)
// The first is for bandwidth. The second is for the latency of a few rows in many parts.
SAGEATTN_ENTRY(merge, MergeParams, kMergeWarps* kWarpLanes, 6, Merger<1, 2>)
SAGEATTN_ENTRY(merge_splits, MergeParams, kMergeWarps* kWarpLanes, 4, Merger<kMergeWarps, 32>)
SAGEATTN_ENTRY(mend_rows, MendParams, kMendWarps* kWarpLanes, 6, RowMender)

}  // namespace sageattn
