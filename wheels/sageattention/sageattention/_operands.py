"""The operands of SageAttention's private kernels, and how each is widened to 16 bits.

sageattn quantizes inside its own call, and rounding twice would add error. So this package's
quantizers pass their inputs on unrounded wherever memory allows. Operands that a host has
quantized itself are read in the original's formats.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sageattn._integrations import compat

PER_BLOCK, PER_WARP, PER_THREAD = 1, 2, 3  # the kernels' `qk_quant_gran`


class Unrounded(NamedTuple):
    """In place of the scales of a q or k that is still in 16 bits. It means factor * (x - mean)."""

    factor: float = 1.0
    mean: Tensor | None = None


class Int8Scales(NamedTuple):
    """In place of the scales of a v that `per_channel_fp8` has rounded to int8. Both are HND."""

    rows: Tensor
    channels: Tensor


Scales = Tensor | Unrounded
ValueScales = Tensor | Int8Scales | None


class Operand(NamedTuple):
    """An HND tensor that means data * each of its scales + offset."""

    data: Tensor
    scales: tuple[Tensor, ...] = ()
    offset: Tensor | None = None

    def widened(self, heads: slice, dtype: torch.dtype) -> Tensor:
        x = self.data[:, heads]
        if self.scales:
            x = x.to(dtype) if x.is_floating_point() else x  # torch promotes no 8-bit float
            for scale in self.scales[:-1]:
                x = x * scale[:, heads]
            x = torch.mul(x, self.scales[-1][:, heads], out=torch.empty_like(x, dtype=dtype))
        return (x if self.offset is None else x + self.offset[:, heads]).to(dtype)


def in_hnd(name: str, x: Tensor, tensor_layout: str) -> Tensor:
    compat.choice("tensor_layout", tensor_layout, ("HND", "NHD"))
    compat.check_dense(name, x)
    if x.dim() != 4:
        raise ValueError(f"{name} must be 4-D; got {tuple(x.shape)}")
    return compat.swapped(x, tensor_layout)


def queries_or_keys(name: str, x: Tensor, scales: Scales, block: int, threads: int) -> Operand:
    """An int8 `x` has `threads` scales for each warp, and the warps share a block's rows equally.

    In every 8 rows of a warp, each of its threads takes an equal run.
    """
    if isinstance(scales, Unrounded) and _is_wide(x):
        return Operand(x)
    if isinstance(scales, Unrounded) or x.dtype != torch.int8:
        raise TypeError(f"{name} must be int8 with a tensor of scales, or as a quantizer gave it")
    warps, spare = divmod(scales.shape[-1], threads * max(1, -(-x.shape[2] // block)))
    if scales.shape[:-1] != x.shape[:2] or spare or warps not in (1, 2, 4, 8):
        raise ValueError(
            f"{name}'s scales do not fit {x.shape[2]} rows in blocks of {block}, with "
            f"(batch, heads) = {tuple(x.shape[:2])}; got {tuple(scales.shape)}"
        )
    row = torch.arange(x.shape[2], device=x.device)
    place = row // (block // warps) * threads + row % 8 // (8 // threads)
    return Operand(x, (scales[:, :, place, None],))


def values(
    v: Tensor, scales: ValueScales, mean: Tensor | None, keys: int, tensor_layout: str
) -> Operand:
    """`mean` is (batch, heads, head dim). Hosts pad v, so rows beyond `keys` are dropped."""
    v, offset = in_hnd("v", v, tensor_layout), None if mean is None else mean[:, :, None]
    if isinstance(scales, Int8Scales):
        return Operand(v[:, :, :keys], (scales.rows[:, :, :keys], scales.channels), offset)
    if _is_wide(v):
        return Operand(v[:, :, :keys], (), offset)
    if v.dtype != torch.float8_e4m3fn or scales is None or scales.shape != v.shape[:3]:
        raise TypeError("an 8-bit v must be float8_e4m3fn, with (batch, heads, head dim) scales")
    # The original transposes v, and of every 16 keys it stores key 8a + 2b + c at 4b + 2a + c.
    in_order = torch.unflatten(v, 3, (-1, 4, 2, 2)).transpose(4, 5).flatten(3).mT
    return Operand(in_order[:, :, :keys], (scales[:, :, None],), offset)


def _is_wide(x: Tensor) -> bool:
    return x.is_floating_point() and x.element_size() > 1
