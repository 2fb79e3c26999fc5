"""Giving an output the memory order of q, on every path."""

import torch
from torch import Tensor

from .types import Result, Shape


def empty_output(q: Tensor, channels: int) -> Tensor:
    """A dense tensor shaped as q but for its channels, with its dimensions in q's order."""
    if channels == q.shape[-1]:
        return torch.empty_like(q)
    order = _channels_innermost(torch.empty_like(q, device="meta").stride())
    return torch.empty_permuted((*q.shape[:-1], channels), order, dtype=q.dtype, device=q.device)


def empty_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def empty_results(q: Tensor, with_lse: bool) -> Result:
    return torch.empty_like(q), empty_lse(q) if with_lse else None


def output_strides(q: Shape, strides: Shape, channels: int) -> Shape:
    """Those of `empty_output`. A meta tensor could tell, but it is slow and imports sympy."""
    if 0 not in q and not _is_dense(q, strides):
        strides = _dense_strides(q, _order_of_empty_like(q, strides))
    if channels == q[-1]:
        return strides
    return _dense_strides((*q[:-1], channels), _channels_innermost(strides))


def with_strides(out: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`out` with these strides, copied only if they order its elements in another way."""
    if all(n == 1 or a == b for n, a, b in zip(out.shape, out.stride(), strides, strict=True)):
        return out.as_strided(out.shape, strides)
    return out.new_empty_strided(out.shape, strides).copy_(out)


def _channels_innermost(strides: Shape) -> list[int]:
    """The dimensions from the outermost in."""
    order: list[int] = []
    for dim in range(len(strides) - 1):  # not sorted(), which cannot trace symbolic strides
        order.insert(len([d for d in order if strides[d] >= strides[dim]]), dim)
    return [*order, len(strides) - 1]


def _dense_strides(shape: Shape, order: list[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(1, shape[dim])
    return tuple(strides)


def _is_dense(shape: Shape, strides: Shape) -> bool:
    dense = _dense_strides(shape, sorted(range(len(shape)), key=lambda dim: -strides[dim]))
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))


def _order_of_empty_like(shape: Shape, strides: Shape) -> list[int]:
    """ATen's infer_dense_strides: an insertion sort that passes over expanded dimensions."""
    order = list(reversed(range(len(shape))))
    for moving in range(1, len(order)):
        for place in reversed(range(moving)):
            inner, outer = order[place], order[moving]
            if 0 in (strides[inner], strides[outer]):
                continue
            if strides[inner] < strides[outer]:
                break
            if (strides[inner], shape[inner]) > (strides[outer], shape[outer]):
                order[place], order[moving], moving = outer, inner, place
    return order[::-1]
