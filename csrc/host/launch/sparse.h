// The launches that sparse attention adds to a call, and their scratch memory.
#pragma once
#include "host/launch/kernels.h"
#include "host/launch/scratch.h"

namespace sageattn {

struct RegroupLayout : Parts {
  RegroupLayout(int padded_dim, const Sizes& sizes);
  int64_t sketches[2], labels[2];
};

// `params` has q, k, and the groupings' inputs.
void launch_regrouping(int gpu_index, Variant variant, const Sizes& sizes, Params params,
                       uint8_t* scratch);

struct SelectionLayout : Parts {
  SelectionLayout(const Format& format, const Sizes& sizes);
  int64_t query_blocks;  // of one head
  int64_t round_heads;   // whose weights are held at once
  int64_t estimates, query_means, slabs, value_means, weights;
};

// `selection` has its inputs and `chosen`. This gives it the rest.
void place_selection(const Format& format, const Sizes& sizes, uint8_t* scratch,
                     Selection& selection);
// Fills `chosen` and the estimates, once K is packed.
void launch_selection(const Gpu& gpu, const Kernels& kernels, const Format& format, Params params);

}  // namespace sageattn
