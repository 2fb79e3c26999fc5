"""Choosing key blocks and estimating the rest, in plain PyTorch: what the kernels are tested on."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.masks import Visibility
from .._core.recipes import TILE
from .._core.shapes import repeat_heads
from .._core.sparsity import COMPUTED, ESTIMATED, Selection
from .._core.types import Options, scale_of
from . import _guard, _operands
from ._operands import ROUNDINGS, Operands, Tail
from ._rounding import in_groups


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
    visibility = Visibility(q.shape[2], k.shape[2], options.is_causal, options.window, mask)
    operands = Operands(ROUNDINGS[recipe], q, k, v, scale_of(q, options.scale), visibility)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        log2_mass = _log2_masses(operands, block_queries)
        if blocks is None:
            is_recent = _recent_tiles(visibility, block_queries, q.device)
            blocks = _choose(
                log2_mass, *_seen_and_whole(operands, block_queries), is_recent, selection
            )
        tail = _estimate(operands, log2_mass, blocks == ESTIMATED)
    block_of = torch.arange(q.shape[2], device=q.device) // block_queries

    def attend_rows(rows: slice) -> tuple[Tensor, Tensor]:
        return operands.attend(rows, Tail(*(x[:, :, block_of[rows]] for x in tail)))

    out, lse = _operands.by_query_chunks(q, k, attend_rows)
    if recipe != "exact":
        is_estimated = tail.left_out.any(3)[:, :, block_of]
        out, lse = _guard.applied(operands, out, lse, block_queries, tripped, is_estimated)
    if query_order is not None:
        place_of = query_order.argsort(-1)
        out, lse = _gathered(out, place_of), lse.gather(2, place_of)
    return out, lse, blocks


def _gathered(x: Tensor, order: Tensor | None) -> Tensor:
    return x if order is None else x.take_along_dim(order.long()[..., None], 2)


def _log2_masses(operands: Operands, block_queries: int) -> Tensor:
    """(batch, heads, query blocks, tiles): the attention that each block's mean query pays."""
    q = operands.q
    means = torch.stack([rows.float().mean(2) for rows in q.split(block_queries, 2)], 2).to(q.dtype)
    masses = []
    for rows in _operands.query_chunks(means, operands.v):
        scores, step = operands.scores(means[:, :, rows])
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


def _choose(
    log2_mass: Tensor, is_seen: Tensor, is_whole: Tensor, is_recent: Tensor, selection: Selection
) -> Tensor:
    topk, cdf, floor = selection.rule.T[..., None, None]
    is_free = is_whole & ~log2_mass.isnan()
    mass, _ = _relative(log2_mass, is_free)
    is_free = is_free & ~is_recent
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
    is_taken |= mass >= floor * total / is_whole.sum(-1, keepdim=True)
    return torch.where(is_free & ~is_taken, ESTIMATED, is_seen * COMPUTED).to(torch.uint8)


def _estimate(operands: Operands, log2_mass: Tensor, left_out: Tensor) -> Tail:
    """One partial result for each query block."""
    mass, top = _relative(log2_mass, left_out)
    total = mass.sum(-1, keepdim=True)
    mean_values = repeat_heads(in_groups(operands.v.mT / TILE).sum(-1).mT, mass)
    value = (mass / total @ mean_values).where(total != 0, 0)
    return Tail(left_out, top + total.log2(), value)


def _relative(log2_mass: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The masses that count, as shares of their row's largest, and the log2 of that one."""
    top = log2_mass.where(counts, -math.inf).amax(-1, keepdim=True)
    return torch.exp2(log2_mass - top).where(counts, 0), top
