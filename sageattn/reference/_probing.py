"""Measuring on sampled queries, called probes, how many tiers of tiles each head must compute."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.recipes import TILE, sampled_ranks
from .._core.shapes import repeat_heads
from .._core.sparsity import POOL, TIERS
from ._operands import Operands

# As in csrc/abi/sparse.h.
_ROW_BUDGETS, _FEW_FAILURES, _TIERS_PER_SPARE = 6, 7, 4
_STALE_FACTOR, _STALE_ERROR = 1.25, 0.01
_CHANNELS, _PROBES_A_CHUNK = 8, 16


class Errors(NamedTuple):
    """Relative L1 errors, for each last tier."""

    of_head: Tensor  # (batch, heads, tiers), of all probes together
    of_probes: Tensor  # (batch, heads, probes, tiers)


def measure(
    operands: Operands, tiers: Tensor, is_whole: Tensor, probes: int, block_queries: int
) -> Errors:
    """Tiles that a mask cuts into take no part."""
    q = operands.q
    probe = torch.arange(probes, device=q.device)
    places = sampled_ranks(q.shape[2], q.device)[
        probe % 16 * 16 + probe // 16 % 4 * 4 + probe // 64
    ]
    block = places // block_queries
    scores, step = operands.scores(q[:, :, places], operands.keys)
    scores = (scores * step).where(is_whole[..., block, :, None], -math.inf)
    scores = scores - scores.amax((3, 4), keepdim=True).nan_to_num(neginf=0)
    is_left_out = tiers[:, :, block, None] > torch.arange(TIERS, device=q.device)[:, None]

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
    of_head = (error.sum(2) / size.sum(2)).where(error.sum(2) != 0, 0)
    return Errors(of_head, (error / size).nan_to_num(0, math.inf))


def limits(errors: Errors, budget: Tensor) -> Tensor:
    """(batch, heads, 2). With no budget, a plan is stale once it does much worse than at first."""
    at_first = torch.stack([errors.of_head[..., 0], errors.of_probes[..., 0].amax(2)], 2)
    per_budget = at_first.new_tensor([1, _ROW_BUDGETS])
    when_stale = at_first * _STALE_FACTOR + _STALE_ERROR * per_budget
    return (budget[:, None] * per_budget).where(budget.isfinite()[:, None], when_stale)


def last_tier(errors: Errors, limits: Tensor) -> Tensor:
    """(batch, heads). The more slowly failing probes die out, the more spare tiers a head takes."""
    failures = (errors.of_probes > limits[..., 1, None, None]).sum(2)
    with_none, with_few = _first_from(failures == 0), _first_from(failures <= _FEW_FAILURES)
    spare = -((with_few - with_none) // _TIERS_PER_SPARE)
    return torch.maximum(_first_from(errors.of_head <= limits[..., :1]), with_none + spare)


def _first_from(holds: Tensor) -> Tensor:
    """The first tier from which a condition holds in all. The very last is the truth itself."""
    return (~holds[..., :-1] * torch.arange(1, TIERS, device=holds.device)).amax(2)
