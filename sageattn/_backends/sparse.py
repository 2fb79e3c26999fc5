"""Running a sparse plan, on the kernels or the reference. Tensors are regular, 4-D and HND."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import grouping, watch
from .._core.grouping import Order, Ranges
from .._core.masks import without_repeats
from .._core.sparsity import (
    PROBES,
    BlockSize,
    Ranking,
    Selection,
    count_blocks,
    empty_ranking,
    written_tiers,
)
from .._core.types import Options, Plan, Result
from ..reference import _regrouping, _selection
from .native import sparse as native

_REFERENCE_BLOCK_QUERIES = 128
_RUN = 127  # entries of a block map whose sum fits in a byte


class Pattern(NamedTuple):
    """How a call finds its blocks."""

    rule: Tensor | None  # None reuses the ranking
    probes: int
    ranking: Ranking | None = None  # which a rule overwrites
    order: Order | None = None
    exact_queries: Ranges = ()
    exact_keys: Ranges = ()


class Selected(NamedTuple):
    out: Tensor
    lse: Tensor | None
    blocks: Tensor
    order: Order | None


def run_selected(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    pattern: Pattern,
) -> Selected:
    rule, probes, ranking, order, exact_queries, exact_keys = pattern
    is_native = plan.backend != "reference"
    rows = native.block_queries(plan, q) if is_native else _REFERENCE_BLOCK_QUERIES

    diffuse_heads = None
    if order is None and plan.regroups:
        sides = grouping.groupings(q, k, mask, exact_queries, exact_keys)
        if probes == PROBES:  # only a budget may keep a whole head dense
            diffuse_heads = k.new_empty(k.shape[:2], dtype=torch.bool)
        if is_native:
            order = native.regroup(plan, *sides, diffuse_heads)
        else:
            order = _regrouping.regrouped(*sides, rows, diffuse_heads)
    if rule is None and ranking and probes == PROBES:
        diffuse_heads = _wholly_computed(ranking.tiers, q, k, rows)
    ranking = ranking or empty_ranking(q, k)
    selection = Selection(rule, probes, *ranking, diffuse_heads=diffuse_heads)
    selection, mask = grouping.arranged(
        q, k, mask, selection, order, exact_queries, exact_keys, rows
    )
    if is_native:
        return Selected(*native.launch_selected(plan, q, k, v, mask, options, selection), order)
    out, lse, blocks = _selection.run(
        plan.recipe.name, q, k, v, mask, options, selection, rows, None, watch.new_entry(q)
    )
    return Selected(
        torch.empty_like(q).copy_(out), lse if options.with_lse else None, blocks, order
    )


def _wholly_computed(tiers: Tensor, q: Tensor, k: Tensor, block_queries: int) -> Tensor:
    """(batch, KV heads): those of which a plan leaves nothing out, so that they need no probes."""
    return written_tiers(tiers, q, k, block_queries).view(*k.shape[:2], -1).amax(2) == 0


def run_block_mask(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    blocks: Tensor,
    size: BlockSize,
) -> Result:
    """`mask` is bool, and the same for every query."""
    entry = native.STRIPE, native.STRIPE if mask is None else 1
    blocks = _refined(blocks, size, entry, q, k)
    if mask is not None:
        blocks = blocks & without_repeats(mask)
    return native.launch_blocks(plan, q, k, v, blocks, entry[1], options)


def as_attn_mask(
    blocks: Tensor, size: BlockSize, q: Tensor, k: Tensor, mask: Tensor | None
) -> Tensor:
    """With an entry for each query and key, and joined to `mask`."""
    seen = _refined(blocks, size, (1, 1), q, k)
    if mask is None:
        return seen
    return seen & mask if mask.dtype == torch.bool else mask.where(seen, -torch.inf)


def _refined(blocks: Tensor, size: BlockSize, entry: BlockSize, q: Tensor, k: Tensor) -> Tensor:
    blocks = without_repeats(blocks).expand(-1, -1, *blocks.shape[2:])
    rows, columns = count_blocks((q.shape[2], k.shape[2]), entry)
    repeats = -1, -1, -1, size[0] // entry[0], -1, size[1] // entry[1]
    refined = blocks[:, :, :, None, :, None].expand(repeats).flatten(4, 5).flatten(2, 3)
    return refined[..., :rows, :columns]


def density(blocks: Tensor) -> Tensor:
    """(batch, heads): the share of computed blocks among those not hidden, or 1 if all are."""
    entries = blocks.flatten(2)
    computed = _sum_of_bytes(entries >> 1)
    seen = _sum_of_bytes(entries) - computed
    return (computed.float() / seen).nan_to_num_(1)


def _sum_of_bytes(entries: Tensor) -> Tensor:
    """A plain sum would first widen every entry to 8 bytes."""
    in_runs = entries.shape[2] // _RUN * _RUN
    runs = entries[..., :in_runs].unflatten(2, (in_runs // _RUN, _RUN)).sum(3, dtype=torch.uint8)
    return torch.cat([runs, entries[..., in_runs:]], 2).sum(2)
