"""Giving an output the memory order of q, on every path."""

import torch
from torch import Tensor


def empty_output(q: Tensor, channels: int) -> Tensor:
    """A dense tensor shaped as q but for its channels, with its dimensions in q's order."""
    if channels == q.shape[-1]:
        return torch.empty_like(q)
    like_q = torch.empty_like(q, device="meta")
    order: list[int] = []
    for dim in range(q.dim() - 1):  # not sorted(), which cannot trace symbolic strides
        order.insert(len([d for d in order if like_q.stride(d) >= like_q.stride(dim)]), dim)
    shape = (*q.shape[:-1], channels)
    return torch.empty_permuted(shape, [*order, q.dim() - 1], dtype=q.dtype, device=q.device)


def with_strides(out: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`out` with these strides, copied only if they order its elements in another way."""
    if all(n == 1 or a == b for n, a, b in zip(out.shape, out.stride(), strides, strict=True)):
        return out.as_strided(out.shape, strides)
    return out.new_empty_strided(out.shape, strides).copy_(out)
