"""Operands in the formats of SageAttention's private kernels, as a host would make them. HND."""

import torch
from torch.nn.functional import pad

# Within 16 keys of v, the one that is stored at each place.
KEY_ORDER = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]


def groups_of_rows(length, block, warp, threads):
    """The rows that share each scale, in the order of the scales."""
    offsets = {1: [range(8)], 4: [(0, 1), (2, 3), (4, 5), (6, 7)], 8: [(i,) for i in range(8)]}
    return [
        [row for row in range(first, min(first + warp, length)) if row % 8 in own]
        for first in range(0, length + -length % block, warp)
        for own in offsets[threads]
    ]


def in_int8(x, block, warp=None, threads=1):
    """The bytes, their scales, and the numbers that the two stand for."""
    rounded, meant, scales = torch.empty_like(x, dtype=torch.int8), x.float().clone(), []
    for rows in groups_of_rows(x.shape[2], block, warp or block, threads):
        part = meant[:, :, rows]
        peak = part.abs().amax((2, 3)) if rows else meant.new_zeros(x.shape[:2])
        scales.append(peak / 127)
        steps = (part / scales[-1][..., None, None]).round()
        rounded[:, :, rows], meant[:, :, rows] = steps.char(), steps * scales[-1][..., None, None]
    return rounded, torch.stack(scales, 2), meant


def in_e4m3(v, largest):
    """Likewise. The bytes are (batch, heads, head dim, keys padded to 64)."""
    scales = v.float().abs().amax(2, keepdim=True) / largest
    rounded = (v / scales).to(torch.float8_e4m3fn).float()
    stored = pad(rounded.mT, (0, -v.shape[2] % 64)).unflatten(3, (-1, 16))[..., KEY_ORDER]
    return stored.flatten(3).to(torch.float8_e4m3fn), scales[:, :, 0], rounded * scales


def through_buffers(fused, v, tensor_layout=1):
    """What a host gets from the two steps of `_fused`, for a v in that layout."""
    batch, heads, keys, head_dim = (v if tensor_layout else v.transpose(1, 2)).shape
    middle = (heads, head_dim) if tensor_layout else (head_dim, heads)
    transposed = v.new_empty(batch, *middle, keys + -keys % 128)
    fused.transpose_pad_permute_cuda(v, transposed, tensor_layout)
    rounded = v.new_empty(transposed.shape, dtype=torch.float8_e4m3fn)
    scales = v.new_empty(batch, heads, head_dim, dtype=torch.float32)
    fused.scale_fuse_quant_cuda(transposed, rounded, scales, keys, 2.25, tensor_layout)
    return rounded, scales


def uneven(x):
    """Rows of unlike sizes, so that a scale which lands on the wrong row shows."""
    sizes = torch.rand(*x.shape[:3], 1, generator=torch.Generator().manual_seed(x.shape[2]))
    return x * (0.2 + sizes).to(x)
