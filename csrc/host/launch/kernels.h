// The kernels that a call launches, loaded once for each GPU.
#pragma once
#include "host/driver/driver.h"
#include "host/launch/variant.h"

namespace sageattn {

// Of one variant and head dim.
struct Kernels {
  Kernel find_sequences, clear, find_mask_peaks, classify_mask, classify_blocks;
  Kernel attend, attend_few_keys, merge_parts;
  // Of quantized recipes only.
  Kernel statistics, pack, queries;
  Kernel project, sketch, split, pool, score, scout, rank, probe, judge, choose;
};

const Kernels& kernels_for(Gpu& gpu, Variant variant, const Format& format);

struct DecodeKernels {
  Kernel decode[3][3];  // [float16, bfloat16 or bytes][head dim up to 64, 128 or 512]
  Kernel merge, merge_splits, merge_wide_splits, mend_rows;
  Kernel edit, narrow, widen, survey, vouch;
};

const DecodeKernels& decode_kernels_for(Gpu& gpu, int target);

}  // namespace sageattn
