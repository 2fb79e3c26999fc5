// The kernels of one variant and head dim, loaded once for each GPU.
#pragma once
#include "host/driver.h"
#include "host/variant.h"

namespace sageattn {

struct Kernels {
  Kernel find_sequences, clear_live_keys, find_mask_peaks, classify_mask;
  Kernel pack, attend;
  Kernel statistics, queries, sketch, split, pool, score, select;  // of quantized recipes only
};

const Kernels& kernels_for(Gpu& gpu, Variant variant, const Format& format);

}  // namespace sageattn
