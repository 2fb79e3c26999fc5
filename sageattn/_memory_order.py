"""Giving an output the memory order of q, on every path."""

import functools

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


def follow(q: Tensor, out: Tensor) -> Tensor:
    """`out` with the strides of `empty_output`, copied only if its order is another."""
    if torch.compiler.is_compiling() or type(q) is not Tensor:  # strides may be symbolic
        return empty_output(q, out.shape[-1]).copy_(out)
    shape, strides = out.shape, out.stride()
    wanted = _output_strides(q.shape, q.stride(), shape[-1])
    if strides == wanted:
        return out
    if all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True)):
        return out.as_strided(shape, wanted)
    return out.new_empty_strided(shape, wanted).copy_(out)


@functools.lru_cache(maxsize=1024)
def _output_strides(shape: torch.Size, strides: tuple[int, ...], channels: int) -> tuple[int, ...]:
    return empty_output(torch.empty_strided(shape, strides, device="meta"), channels).stride()
