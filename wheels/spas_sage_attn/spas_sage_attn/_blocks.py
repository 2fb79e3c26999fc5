"""SpargeAttn's choice of blocks, from block means. It never waits for the GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from sageattn._integrations import compat

PerHead = float | Tensor

_ENTRIES_AT_ONCE = 2**25


class Rule(NamedTuple):
    similarity: PerHead  # a block whose rows are no more alike than this is always computed
    cdf: PerHead | None
    topk: PerHead | None
    keeps_sink: bool
    block_size: tuple[int, int] = 128, 64  # queries, keys


def choose(q: Tensor, k: Tensor, is_causal: bool, scale: float, rule: Rule) -> Tensor:
    """Bool (batch, heads, query blocks, key blocks), from 4-D HND tensors."""
    batch, heads, queries, head_dim = q.shape
    limits = [
        per_head(name, value, heads, q.device, check)
        for name, value, check in (
            ("simthreshd1", rule.similarity, compat.finite_number),
            ("cdfthreshd", 0 if rule.cdf is None else rule.cdf, compat.probability),
            ("topk", 0 if rule.topk is None else rule.topk, compat.probability),
        )
    ]
    size = rule.block_size
    reached, crossed = causal_blocks(q, k, size) if is_causal else (None, None)
    group, length = heads // k.shape[1], max(queries, k.shape[2])
    entries = batch * group * length * max(head_dim, length // math.prod(size))
    step = max(1, _ENTRIES_AT_ONCE // entries)
    parts = zip(*(x.split(step * group, 1) for x in (q, *limits)), k.split(step, 1), strict=True)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        kept = torch.cat(
            [_choose(*part, size=size, scale=scale, reached=reached) for part in parts], 1
        )
    if rule.keeps_sink:
        kept[..., 0].fill_(True)
    # Without its diagonal, a block's first queries could be left with no key.
    return kept if reached is None or crossed is None else (kept | crossed) & reached


def causal_blocks(q: Tensor, k: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The blocks that a causal mask reaches, and those of them that its edge crosses."""
    first_query = torch.arange(0, q.shape[2], size[0], device=q.device)[:, None]
    first_key = torch.arange(0, k.shape[2], size[1], device=q.device)
    reached = first_key < (first_query + size[0]).clamp_max(q.shape[2])
    return reached, reached & (first_key + size[1] > first_query)


def _choose(
    q: Tensor,
    similarity: Tensor,
    cdf: Tensor,
    topk: Tensor,
    k: Tensor,
    *,
    size: tuple[int, int],
    scale: float,
    reached: Tensor | None,
) -> Tensor:
    mean_q, q_likeness = _pooled(q.float(), size[0])
    mean_k, k_likeness = (
        x.repeat_interleave(q.shape[1] // k.shape[1], 1)
        for x in _pooled(k - k.mean(2, keepdim=True, dtype=torch.float32), size[1])
    )
    is_row_predictable, is_column_predictable = q_likeness > similarity, k_likeness.mT > similarity
    is_ranked = is_column_predictable if reached is None else is_column_predictable & reached
    shares = (mean_q @ mean_k.mT * scale).where(is_ranked, -math.inf).softmax(-1)
    ranked, block_at = shares.sort(dim=-1, descending=True, stable=True)
    rank = torch.arange(ranked.shape[-1], device=q.device)
    is_taken = (ranked.cumsum(-1) <= cdf) | (rank < (topk * len(rank)).floor().clamp_min(1))
    is_taken = torch.empty_like(is_taken).scatter_(-1, block_at, is_taken | ~(cdf < 1))
    return is_taken | ~(is_row_predictable & is_column_predictable)


def _pooled(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each block's mean row, and the mean cosine over all pairs of its rows."""
    length = x.shape[2]
    blocks = pad(x, (0, 0, 0, -length % block)).unflatten(2, (-1, block))
    rows = (length - torch.arange(0, length, block, device=x.device)).clamp_max(block)[:, None]
    mean_direction = normalize(blocks, dim=-1).sum(3) / rows
    return blocks.sum(3) / rows, mean_direction.square().sum(-1, keepdim=True)


def per_head(
    name: str,
    value: PerHead,
    heads: int,
    device: torch.device,
    check: Callable[[str, object], float],
) -> Tensor:
    """float32 (1, heads, 1, 1). `check` is for a value that is not a tensor."""
    if not isinstance(value, Tensor):
        return torch.full((1, heads, 1, 1), check(name, value), dtype=torch.float32, device=device)
    if value.dim() > 1 or value.numel() not in (1, heads):
        raise ValueError(f"{name} must have 1 or {heads} entries; got {tuple(value.shape)}")
    return value.detach().to(device, torch.float32).view(1, -1, 1, 1).expand(1, heads, 1, 1)
