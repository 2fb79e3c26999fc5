"""SageAttention's quantizers. Their results are only for this package's kernels.

Those of q and k round nothing, so their sizes of blocks and warps have no bearing on the result.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from sageattn._integrations import compat

from ._adapters import untraced
from ._kernels import parts
from ._operands import Int8Scales, Unrounded, in_hnd

QueriesAndKeys = tuple[Tensor, Unrounded, Tensor, Unrounded]

_PARTS = 16  # each is held in float32 while the caller still holds v
_SAMPLED_KEYS = 256
_TINY = torch.finfo(torch.float32).tiny


def per_block_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,
    BLKK: int = 64,
    sm_scale: float | None = None,
    tensor_layout: str = "HND",
) -> QueriesAndKeys:
    """As in the original, q's scale includes the softmax's, for scores in base 2."""
    return q, Unrounded(compat.scale_of(q, sm_scale) / math.log(2)), k, Unrounded(mean=km)


def per_warp_int8(
    q: Tensor,
    k: Tensor,
    km: Tensor | None = None,
    BLKQ: int = 128,
    WARPQ: int = 32,
    BLKK: int = 64,
    tensor_layout: str = "HND",
) -> QueriesAndKeys:
    return q, Unrounded(), k, Unrounded(mean=km)


def sub_mean(v: Tensor, tensor_layout: str = "HND") -> tuple[Tensor, Tensor]:
    """v less its mean, in float16, and that mean as (batch, heads, head dim)."""
    v = in_hnd("v", v, tensor_layout)
    mean = v.mean(2)
    return compat.swapped(v.half() - mean[:, :, None].half(), tensor_layout), mean


@untraced
def per_channel_fp8(
    v: Tensor, tensor_layout: str = "HND", scale_max: float = 448.0, smooth_v: bool = True
) -> tuple[Tensor, Int8Scales, Tensor | None]:
    """A byte for each entry, so that the caller can free v. The mean taken from it is 0.

    The bytes are int8, with scales for each channel and each key. E4M3 has four times their error.
    """
    v = in_hnd("v", v, tensor_layout)
    rounded = v.new_empty(v.shape, dtype=torch.int8)
    rows = v.new_empty((*v.shape[:3], 1), dtype=torch.float32)
    channels = _channel_scales(v)
    for heads in parts(_PARTS, v.shape[1], v.numel()):
        part = v[:, heads] / channels[:, heads]
        rows[:, heads] = vector_norm(part, math.inf, 3, keepdim=True).div_(127).clamp_min_(_TINY)
        rounded[:, heads] = part.div_(rows[:, heads]).round_()
        del part  # before the next part allocates
    mean = torch.zeros_like(channels[:, :, 0]) if smooth_v else None
    return compat.swapped(rounded, tensor_layout), Int8Scales(rows, channels), mean


def _channel_scales(v: Tensor) -> Tensor:
    """Each channel's typical size, against the mean channel's, from a sample of an HND v.

    torch's reduction over all keys would allocate a megabyte for each multiprocessor.
    """
    sample = v[:, :, :: max(1, v.shape[2] // _SAMPLED_KEYS)].float().abs()
    sizes = (sample / sample.sum(3, keepdim=True)).nansum(2, keepdim=True)  # keys count equally
    # A channel that is mostly 0 must not be amplified until it crowds out the rest of a row.
    return (sizes / sizes.mean(3, keepdim=True)).nan_to_num_(1).clamp_min_(1 / 4)
