"""A caller's own pattern of blocks."""

from typing import Any

import torch
from torch import Tensor

from . import _checks, _shapes, _sparse, _sparse_ops
from ._ops import Variant
from ._options import Options
from ._sparse_ops import STRIPE
from ._visibility import without_repeats

BlockSize = tuple[int, int]  # queries and keys

_SIZES = ((128, 64), (64, 128), (128, 128), (64, 64))
_ROUNDING = 128  # hosts pad the length to a multiple of this before they cut it into blocks


def checked(blocks: Tensor, size: Any, q: Tensor, k: Tensor) -> tuple[Tensor, BlockSize]:
    """The mask as 4-D bool with no entry past the last token, and the size of its blocks."""
    _checks.check_dense("block_mask", blocks)
    if blocks.is_floating_point() or blocks.is_complex():
        raise TypeError(f"block_mask must be bool or integer; got {blocks.dtype}")
    _checks.check_device("block_mask", blocks.device, q.device)
    leading = tuple(q.shape[:2])
    if blocks.dim() < 2 or _shapes.broadcast(leading, blocks.shape[:-2]) != leading:
        raise ValueError(
            "block_mask must be (batch, heads, query blocks, key blocks), where batch and heads "
            f"broadcast to {leading}; got {tuple(blocks.shape)}"
        )
    lengths = q.shape[2], k.shape[2]
    size = _size_of(blocks, _SIZES if size is None else (_checked_size(size),), lengths)
    rows, columns = _counts(lengths, size)
    return blocks[(None,) * (4 - blocks.dim())][..., :rows, :columns].bool(), size


def is_native(mask: Tensor | None) -> bool:
    """Whether `attend` can join this mask to the blocks."""
    return mask is None or (mask.dtype == torch.bool and _sparse.is_key_mask(mask))


def attend(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    with_lse: bool,
    blocks: Tensor,
    size: BlockSize,
    pv_threshold: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    entry = STRIPE, STRIPE if mask is None else 1
    blocks = _refined(blocks, size, entry, q, k)
    if mask is not None:
        blocks = blocks & without_repeats(mask)
    return _sparse_ops.attend_blocks(
        variant, q, k, v, blocks, entry[1], pv_threshold, options, with_lse
    )


def as_attn_mask(
    blocks: Tensor, size: BlockSize, q: Tensor, k: Tensor, mask: Tensor | None
) -> Tensor:
    """With an entry for each query and key, and joined to `mask`."""
    seen = _refined(blocks, size, (1, 1), q, k)
    if mask is None:
        return seen
    return seen & mask if mask.dtype == torch.bool else mask.where(seen, -torch.inf)


def _refined(blocks: Tensor, size: BlockSize, entry: BlockSize, q: Tensor, k: Tensor) -> Tensor:
    blocks = without_repeats(blocks).expand(-1, -1, *blocks.shape[2:])
    rows, columns = _counts((q.shape[2], k.shape[2]), entry)
    repeats = -1, -1, -1, size[0] // entry[0], -1, size[1] // entry[1]
    refined = blocks[:, :, :, None, :, None].expand(repeats).flatten(4, 5).flatten(2, 3)
    return refined[..., :rows, :columns]


def _counts(lengths: tuple[int, int], size: BlockSize) -> tuple[int, int]:
    return (lengths[0] + size[0] - 1) // size[0], (lengths[1] + size[1] - 1) // size[1]


def _checked_size(size: Any) -> BlockSize:
    pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if not all(_checks.is_integer(side) for side in pair):
        raise TypeError(f"block_size must be an integer or a pair (queries, keys); got {size!r}")
    for known in _SIZES:
        if pair == known:
            return known
    raise ValueError(f"block_size must be one of {_SIZES}; got {size!r}")


def _size_of(blocks: Tensor, sizes: tuple[BlockSize, ...], lengths: tuple[int, int]) -> BlockSize:
    # Two sizes fit one shape only on a side of at most 64 tokens, where they mean the same.
    for size in sizes:
        sides = zip(blocks.shape[-2:], lengths, size, strict=True)
        if all(_covers(*side) for side in sides):
            return size
    shapes = ", ".join(f"{_counts(lengths, size)} for block_size={size}" for size in sizes)
    raise ValueError(
        f"with {lengths[0]} queries and {lengths[1]} keys, block_mask's shape must end in "
        f"{shapes}; got {tuple(blocks.shape)}"
    )


def _covers(count: int, length: int, block: int) -> bool:
    padded = (length + _ROUNDING - 1) // _ROUNDING * _ROUNDING
    return length <= count * block <= padded
