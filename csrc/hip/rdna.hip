// The kernels of an RDNA GPU, for one head dim.
#include "mma.h"
// After Mma.
#include "common/kernels.h"

namespace sageattn {

SAGEATTN_WARP_VARIANTS(SAGEATTN_QUANTIZED_ATTENTION)
SAGEATTN_EXACT_VARIANTS(SAGEATTN_ATTENTION, WarpLoop)

}  // namespace sageattn
