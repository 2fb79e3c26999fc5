"""The errors of a caller's own pattern of blocks."""

from typing import Any

from torch import Tensor

from .._core import checks, shapes
from .._core.sparsity import BlockSize, count_blocks

_SIZES = ((128, 64), (64, 128), (128, 128), (64, 64))
_ROUNDING = 128  # hosts pad the length to a multiple of this before they cut it into blocks


def checked(blocks: Tensor, size: Any, q: Tensor, k: Tensor) -> tuple[Tensor, BlockSize]:
    """The mask as 4-D bool with no entry past the last token, and the size of its blocks."""
    checks.check_dense("block_mask", blocks)
    if blocks.is_floating_point() or blocks.is_complex():
        raise TypeError(f"block_mask must be bool or integer; got {blocks.dtype}")
    checks.check_device("block_mask", blocks.device, q.device)
    leading = tuple(q.shape[:2])
    if blocks.dim() < 2 or shapes.broadcast(leading, blocks.shape[:-2]) != leading:
        raise ValueError(
            "block_mask must be (batch, heads, query blocks, key blocks), where batch and heads "
            f"broadcast to {leading}; got {tuple(blocks.shape)}"
        )
    lengths = q.shape[2], k.shape[2]
    size = _size_of(blocks, _SIZES if size is None else (_checked_size(size),), lengths)
    rows, columns = count_blocks(lengths, size)
    return blocks[(None,) * (4 - blocks.dim())][..., :rows, :columns].bool(), size


def _checked_size(size: Any) -> BlockSize:
    pair = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
    if not all(checks.is_integer(side) for side in pair):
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
    endings = ", ".join(f"{count_blocks(lengths, size)} for block_size={size}" for size in sizes)
    raise ValueError(
        f"with {lengths[0]} queries and {lengths[1]} keys, block_mask's shape must end in "
        f"{endings}; got {tuple(blocks.shape)}"
    )


def _covers(count: int, length: int, block: int) -> bool:
    padded = (length + _ROUNDING - 1) // _ROUNDING * _ROUNDING
    return length <= count * block <= padded
