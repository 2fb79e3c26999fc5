"""Measuring on sampled queries, called probes, how many tiers of tiles each head must compute."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.recipes import TILE, sampled_ranks
from .._core.shapes import repeat_heads
from .._core.sparsity import POOL, TIERS
from ._operands import Operands

# As in csrc/abi/sparse.h.
_ROW_BUDGETS, _SHOWN_SHARE = 16, 0.5
_STALE_FACTOR, _STALE_ERROR = 1.25, 0.01
_CHANNELS, _PROBES_A_CHUNK = 8, 16


def measure(
    operands: Operands,
    tiers: Tensor,
    is_whole: Tensor,
    probes: int,
    suspects: Tensor | None,
    block_queries: int,
) -> Tensor:
    """(batch, heads, last tier, 2): the relative L1 error of the sample, and of the worst probe.

    The second counts for more where pools hide most attention. Tiles that a mask cuts into take no
    part.
    """
    q = operands.q
    probe = torch.arange(probes, device=q.device)
    places = sampled_ranks(q.shape[2], q.device)[
        probe % 16 * 16 + probe // 16 % 4 * 4 + probe // 64
    ]
    places, is_sampled = places.expand(*q.shape[:2], -1), probe >= 0
    if suspects is not None:
        is_sampled = (probe + probe // 16) % 2 == 0
        places = places.where(is_sampled, suspects[:, :, probe // 2])
    block = places[..., None] // block_queries
    scores, step = operands.scores(q.take_along_dim(places[..., None], 2), operands.keys)
    is_whole = is_whole.expand(tiers.shape).take_along_dim(block, 2)
    scores = (scores * step).where(is_whole[..., None], -math.inf)
    scores = scores - scores.amax((3, 4), keepdim=True).nan_to_num(neginf=0)
    last = torch.arange(TIERS, device=q.device)[:, None]
    is_left_out = tiers.take_along_dim(block, 2)[:, :, :, None] > last

    # Each run of probes takes one chunk of V's channels, and a channel of ones for the total.
    v = pad(operands.v, (0, -q.shape[3] % _CHANNELS, 0, -operands.v.shape[2] % TILE))
    chunks, outs = repeat_heads(v, q).split(_CHANNELS, 3), []
    for index, run in enumerate(probe.split(_PROBES_A_CHUNK)):
        chunk = chunks[index * (2 if q.shape[3] > 128 else 1) % len(chunks)]
        values = torch.unflatten(pad(chunk, (0, 1), value=1), 2, (-1, TILE // POOL, POOL))
        by_pool, left_out = scores[:, :, run].unflatten(4, (-1, POOL)), is_left_out[:, :, run]
        in_full = torch.einsum("bhrtpk,bhtpkc->bhrtc", by_pool.exp2(), values)
        pooled = torch.einsum("bhrtp,bhtpc->bhrtc", by_pool.mean(5).exp2(), values.sum(4))
        sums = (~left_out).float() @ in_full + left_out.float() @ pooled
        outs.append((sums[..., :-1] / sums[..., -1:]).where(sums[..., -1:] != 0, 0))
    out = torch.cat(outs, 2)
    error, size = (out - out[..., -1:, :]).abs().sum(4), out[..., -1:, :].abs().sum(4)
    of_sample, its_size = (x[:, :, is_sampled].sum(2) for x in (error, size))
    of_head = (of_sample / its_size).where(of_sample != 0, 0)
    of_pools = scores.unflatten(4, (-1, POOL)).mean(5).exp2().sum((3, 4)) * POOL
    log2_shown = (of_pools / scores.exp2().sum((3, 4))).nan_to_num(1).log2()[:, :, is_sampled]
    blindness = (_SHOWN_SHARE * torch.exp2(-log2_shown.mean(2, keepdim=True))).clamp_min(1)
    of_row = (error / size * blindness[..., None]).nan_to_num(0, math.inf).amax(2)
    return torch.stack([of_head, of_row], 3)


def limits(errors: Tensor, budget: Tensor) -> Tensor:
    """(batch, heads, 2). With no budget, a plan is stale once it does much worse than at first."""
    per_budget = errors.new_tensor([1, _ROW_BUDGETS])
    when_stale = errors[:, :, 0] * _STALE_FACTOR + _STALE_ERROR * per_budget
    return (budget[:, None] * per_budget).where(budget.isfinite()[:, None], when_stale)


def last_tier(errors: Tensor, limits: Tensor) -> Tensor:
    """(batch, heads): the first from which all are within the limits. The very last is exact."""
    is_within = (errors <= limits[:, :, None]).all(3)
    return (~is_within[..., :-1] * torch.arange(1, TIERS, device=errors.device)).amax(2)
