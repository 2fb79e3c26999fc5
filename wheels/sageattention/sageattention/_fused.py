"""The original's steps from v to E4M3, which write into the caller's buffers.

E4M3 alone has more error than a whole call of sageattn has on most GPUs. So each step frees its
buffer and points that tensor at the 16-bit v, which the kernels then read.
"""

import torch
from torch import Tensor

from ._adapters import untraced


def transpose_pad_permute_cuda(v: Tensor, out: Tensor, tensor_layout: int, /) -> None:
    _point_at(out, v)


def scale_fuse_quant_cuda(
    v: Tensor, out: Tensor, scale: Tensor, keys: int, scale_max: float, tensor_layout: int, /
) -> None:
    _point_at(out, v)
    scale.fill_(torch.nan)  # Anything that reads it expects E4M3, and must not get a picture.


def mean_scale_fuse_quant_cuda(
    v: Tensor,
    out: Tensor,
    mean: Tensor,
    scale: Tensor,
    keys: int,
    scale_max: float,
    tensor_layout: int,
    /,
) -> None:
    scale_fuse_quant_cuda(v, out, scale, keys, scale_max, tensor_layout)
    mean.zero_()


@untraced
def _point_at(buffer: Tensor, v: Tensor) -> None:
    if buffer.untyped_storage().nbytes() != buffer.nbytes:
        raise ValueError("the buffer for v must be a tensor of its own, and not part of another")
    buffer.data = v
