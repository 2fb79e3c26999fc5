// The kernels of an RDNA GPU, for one head dim.
#include "mma.h"
// After Mma.
#include "common/kernels.h"

namespace sageattn {

SAGEATTN_RECIPE(fast, WarpFast, WarpLoop)
SAGEATTN_RECIPE(accurate, WarpAccurate, WarpLoop)
#ifdef __GFX12__
SAGEATTN_RECIPE(fp8, WarpFp8, WarpLoop)
#endif

}  // namespace sageattn
