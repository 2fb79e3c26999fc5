// The kernels that a call launches, loaded once for each GPU.
#pragma once
#include "host/driver/driver.h"
#include "host/launch/variant.h"

namespace sageattn {

// Of one variant and head dim.
struct Kernels {
  Kernel find_sequences, clear, find_mask_peaks, classify_mask;
  Kernel attend, attend_few_keys;
  Kernel statistics, pack, queries, sketch, split, pool, score,
      select;  // of quantized recipes only
};

const Kernels& kernels_for(Gpu& gpu, Variant variant, const Format& format);

struct DecodeKernels {
  Kernel decode[2][3];  // [is bfloat16][head dim up to 64, 128 or 512]
  Kernel merge, merge_splits, mend_rows;
};

const DecodeKernels& decode_kernels_for(Gpu& gpu, int target);

}  // namespace sageattn
