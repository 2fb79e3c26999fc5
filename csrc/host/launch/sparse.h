// The launches that sparse attention adds to a call, and their scratch memory.
#pragma once
#include "host/launch/kernels.h"
#include "host/launch/scratch.h"

namespace sageattn {

struct RegroupLayout : Parts {
  RegroupLayout(int padded_dim, const Sizes& sizes);
  int64_t projections[2], sketches[2], labels[2];
};

// `params` has q, k, and the groupings' inputs.
void launch_regrouping(int gpu_index, Variant variant, const Sizes& sizes, Params params,
                       uint8_t* scratch);

struct SelectionLayout : Parts {
  SelectionLayout(const Format& format, const Sizes& sizes, int64_t probes);
  int64_t query_blocks;  // of one head
  int64_t round_heads;   // whose selection is under way at once
  int64_t estimated, suspects, query_means, key_pools, value_pools, demands, tiles_of_keys,
      probed_tiles, verdicts;
};

// `selection` has the caller's tensors and its number of probes. This gives it the rest.
void place_selection(const Format& format, const SelectionLayout& layout, uint8_t* scratch,
                     Selection& selection);
// Packs the tails and chooses the tiles, once K is packed.
void launch_selection(const Gpu& gpu, const Kernels& kernels, const Format& format, Params params);

}  // namespace sageattn
