"""The quantizer that goes with the CUDA kernels by default."""

from torch import Tensor

from ..quant import QueriesAndKeys, per_warp_int8


def per_thread_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,
    WARPQ: int = 32,
    BLKK: int = 64,
    WARPK: int = 64,
    sm_scale: float | None = None,
    tensor_layout: str = "HND",
) -> QueriesAndKeys:
    """As in the original, `sm_scale` is not applied here: the kernel takes it."""
    return per_warp_int8(q, k, km)
