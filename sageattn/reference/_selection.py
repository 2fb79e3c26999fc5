"""Choosing the key blocks to compute, in plain PyTorch: what the kernels are tested on."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.masks import Visibility
from .._core.recipes import TILE
from .._core.shapes import repeat_heads
from .._core.sparsity import COMPUTED, ESTIMATED, PROBES, TIERS, Selection, written_tiers
from .._core.types import Options
from . import _guard, _operands, _probing, _scouting
from ._operands import Operands
from ._rounding import in_groups

_STRAY_WEIGHT, _FIRST_TIER_DEMAND, _TIERS_IN_OCTAVE = 1 / 4, 4, 1.5  # as in csrc/abi/sparse.h


def run(
    recipe: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    selection: Selection,
    block_queries: int,
    blocks: Tensor | None = None,
    tripped: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As the native `launch_selected`. `blocks`, if given, replaces the choice."""
    query_order = selection.query_order
    q = _gathered(q, query_order)
    k, v = (_gathered(x, selection.key_order) for x in (k, v))
    operands = _operands.of_call(recipe, q, k, v, mask, options)
    if blocks is None:
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            blocks = _choose(operands, selection, block_queries)
    left_out = blocks == ESTIMATED
    block_of = torch.arange(q.shape[2], device=q.device) // block_queries
    out, lse = _operands.by_query_chunks(
        q, k, lambda rows: operands.attend(rows, left_out[:, :, block_of[rows]])
    )
    if recipe != "exact":
        out, lse = _guard.applied(operands, out, lse, block_queries, tripped)
    if query_order is not None:
        place_of = query_order.argsort(-1)
        out, lse = _gathered(out, place_of), lse.gather(2, place_of)
    return out, lse, blocks


def _gathered(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.take_along_dim(order.long()[..., None], 2)


def _choose(operands: Operands, selection: Selection, block_queries: int) -> Tensor:
    """The block map. With a rule, it also writes the selection's tiers and its heads' plans."""
    q, rule, plans = operands.q, selection.rule, selection.head_plans
    is_seen, is_whole = _seen_and_whole(operands, block_queries)
    tiers = written_tiers(selection.tiers, q, operands.k, block_queries)
    most_shares, suspects, oddness = torch.zeros(()), None, tiers.float()
    if selection.probes == PROBES:
        most_shares, best_tiles = _scouting.scout(operands, selection, block_queries)
    if rule is not None:
        log2_mass = _log2_masses(operands, block_queries)
        visible = is_seen, is_whole, block_queries
        tiers.copy_(_ranked(operands, selection, rule, log2_mass, most_shares, *visible))
        oddness = 256 - 2 * log2_mass
    if selection.probes == PROBES:
        block = torch.arange(q.shape[2], device=q.device) // block_queries
        suspects = _scouting.suspects_among(
            oddness.flatten(2).gather(2, block * tiers.shape[3] + best_tiles)
        )

    last = plans.new_zeros(q.shape[:2])
    if selection.probes:
        errors = _probing.measure(
            operands, tiers, is_whole, selection.probes, suspects, block_queries
        )
        if rule is None:
            last = torch.maximum(_probing.last_tier(errors, plans[..., :2]), plans[..., 2])
            last = last.where(plans[..., 3] == block_queries, TIERS)
        else:
            plans[..., :2] = _probing.limits(errors, rule[:, 2])
            last = _probing.last_tier(errors, plans[..., :2]) * rule[:, 2].isfinite()
            plans[..., 2], plans[..., 3] = last, block_queries
    is_estimated = is_whole & (tiers > last[..., None, None])
    return torch.where(is_estimated, ESTIMATED, is_seen * COMPUTED).to(torch.uint8)


def _log2_masses(operands: Operands, block_queries: int) -> Tensor:
    """(batch, heads, query blocks, tiles): the attention that each block's mean query pays."""
    q = operands.q
    means = torch.stack([rows.float().mean(2) for rows in q.split(block_queries, 2)], 2).to(q.dtype)
    masses = []
    for rows in _operands.query_chunks(means, operands.v):
        scores, step = operands.scores(means[:, :, rows], operands.keys)
        top = scores.amax(-1, keepdim=True)
        masses.append((top * step)[..., 0] + torch.exp2((scores - top) * step).sum(-1).log2())
    return torch.cat(masses, 2)


def _seen_and_whole(operands: Operands, block_queries: int) -> tuple[Tensor, Tensor]:
    """Whether any row of a block sees any key of a tile, and whether all see all with no bias."""
    seen, whole, q = [], [], operands.q
    for first in range(0, q.shape[2], block_queries):
        rows = slice(first, first + block_queries)
        bias, peak = _operands.bias_and_peak(operands.visibility, rows, q.device)
        seen.append(in_groups((~bias.isneginf()).any(-2)).any(-1))
        whole.append(in_groups(_operands.is_unbiased(bias, peak).all(-2)).all(-1))
    return torch.stack(seen, -2), torch.stack(whole, -2)


def _recent_tiles(visibility: Visibility, block_queries: int, device: torch.device) -> Tensor:
    """Under a diagonal, a block's first rows look back into the last whole tile."""
    unbounded = visibility._replace(window=(-1, visibility.window[1]))
    ends = unbounded.band(slice(None, None, block_queries), device).sum(-1, keepdim=True)
    tile = torch.arange(-(-visibility.keys // TILE), device=device)
    return (ends < visibility.keys) & (tile == ends // TILE - 1)


def _ranked(
    operands: Operands,
    selection: Selection,
    rule: Tensor,
    log2_mass: Tensor,
    most_shares: Tensor,
    is_seen: Tensor,
    is_whole: Tensor,
    block_queries: int,
) -> Tensor:
    """Each tile's tier. Tier 0 is what `topk` and `cdf` ask for, and later ones are wanted less."""
    topk, cdf, _ = rule.T[..., None, None]
    has_mass = is_whole & log2_mass.isfinite()
    top = log2_mass.where(has_mass, -math.inf).amax(-1, keepdim=True)
    mass = torch.exp2(log2_mass - top).where(has_mass, 0)
    is_free = has_mass & ~_recent_tiles(operands.visibility, block_queries, mass.device)
    if selection.diffuse_heads is not None:
        is_free = is_free & ~repeat_heads(selection.diffuse_heads[..., None, None], mass)
    if selection.pinned_queries is not None:
        is_free = is_free & ~selection.pinned_queries[..., None]
    if selection.pinned_keys is not None:
        is_free = is_free & ~repeat_heads(selection.pinned_keys, mass)[:, :, None]
    is_forced, total = is_seen & ~is_free, mass.sum(-1, keepdim=True)

    # Each free tile is taken if the ones before it fall short.
    ranked, tile_at = mass.where(is_free, -1).sort(dim=-1, descending=True, stable=True)
    count_before = is_forced.sum(-1, keepdim=True) + torch.arange(
        mass.shape[-1], device=mass.device
    )
    mass_before = (mass * is_forced).sum(-1, keepdim=True) + pad(ranked, (1, -1)).cumsum(-1)
    wanted = (topk * is_seen.sum(-1, keepdim=True) + 0.5).floor().clamp_min(1)
    is_taken = (count_before < wanted) | (mass_before < cdf * total) | (cdf >= 1)
    is_taken = torch.empty_like(is_taken).scatter_(-1, tile_at, is_taken)

    demand = torch.maximum(mass / total, _STRAY_WEIGHT * most_shares)
    octaves = (demand * has_mass.sum(-1, keepdim=True) / _FIRST_TIER_DEMAND).log2()
    tier = (1 - _TIERS_IN_OCTAVE * octaves).clamp(1, TIERS - 1)
    return tier.where(is_free & ~is_taken, 0).to(torch.uint8)
