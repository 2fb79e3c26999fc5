"""The quantizer that goes with the two kernels for packed batches."""

from torch import Tensor

from .. import quant
from .._operands import Unrounded


def per_block_int8(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    BLKQ: int = 128,
    BLKK: int = 64,
    sm_scale: float | None = None,
) -> tuple[Tensor, Unrounded, Tensor, Unrounded, None, None]:
    """The last two results stand for the offsets of the scales, of which there are none."""
    return *quant.per_block_int8(q, k, sm_scale=sm_scale), None, None
