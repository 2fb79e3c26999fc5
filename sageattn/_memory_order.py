"""Giving an output the memory order of q, on every path."""

import torch
from torch import Tensor


def empty_output(q: Tensor, channels: int, device: str | None = None) -> Tensor:
    """A dense tensor shaped as q but for its channels, with its dimensions in q's order."""
    if channels == q.shape[-1]:
        return torch.empty_like(q, device=device)
    like_q = torch.empty_like(q, device="meta")
    order: list[int] = []
    for dim in range(q.dim() - 1):  # not sorted(), which cannot trace symbolic strides
        order.insert(len([d for d in order if like_q.stride(d) >= like_q.stride(dim)]), dim)
    shape = (*q.shape[:-1], channels)
    return torch.empty_permuted(
        shape, [*order, q.dim() - 1], dtype=q.dtype, device=device or q.device
    )


def follow(q: Tensor, out: Tensor) -> Tensor:
    """`out` with the strides of `empty_output`, copied only if its order is another."""
    if out.stride() == q.stride() and out.shape == q.shape:
        return out
    strides = empty_output(q, out.shape[-1], "meta").stride()
    if all(n == 1 or a == b for n, a, b in zip(out.shape, out.stride(), strides, strict=True)):
        return out.as_strided(out.shape, strides)
    return empty_output(q, out.shape[-1]).copy_(out)
