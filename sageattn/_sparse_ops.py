"""The native ops of sparse attention. Tensors are 4-D, HND and not empty."""

import torch
from torch import Tensor

from . import _ops
from ._options import Options
from ._recipes import TILE
from ._regrouping import Grouping
from ._selection import Selection

STRIPE = 64  # queries, or keys, of an entry in the block masks that the kernels take

_native = torch.ops.sageattn


def block_queries(variant: _ops.Variant, head_dim: int) -> int:
    """The queries that share one choice of key blocks: 64, 128 or 192. A key block is a tile."""
    return int(_native._block_queries(*variant, head_dim))


def regroup(variant: _ops.Variant, queries: Grouping, keys: Grouping) -> None:
    """Reorder both spans in place, so that similar rows share a block."""
    size = _native._regroup_bytes(queries.rows, keys.rows)
    scratch = keys.rows.new_empty(size, dtype=torch.uint8)
    _native._regroup.default(*queries, *keys, scratch, *variant)


def attend_selected(
    variant: _ops.Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    with_lse: bool,
    selection: Selection,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Output and log-sum-exp in the caller's order, and which blocks were computed.

    That is uint8 (batch, heads, query blocks, key blocks): 0 where hidden, 1 where estimated and 2
    where computed. `mask` and the band apply to places, so with orders the mask is already ordered.
    """
    mask = _ops.compact(mask, q.shape[2], k.shape[2], options)
    to_select = q.new_empty(_native._selection_bytes(q, k, *variant), dtype=torch.uint8)
    out, lse = torch.empty_like(q), _ops.empty_lse(q) if with_lse else None
    blocks = -(-q.shape[2] // block_queries(variant, q.shape[3])), max(1, -(-k.shape[2] // TILE))
    chosen = q.new_empty((*q.shape[:2], *blocks), dtype=torch.uint8)
    scratch = _ops.scratch_for(variant, q, k, mask)
    scalars = *variant, *_ops.scalars(q, options)
    _native._attend_selected.default(
        q, k, v, mask, *selection, out, lse, chosen, scratch, to_select, *scalars
    )
    return out, lse, chosen


def attend_blocks(
    variant: _ops.Variant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    block_keys: int,
    pv_threshold: Tensor | None,
    options: Options,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention under bool `blocks`: (batch or 1, heads or 1, ceil(queries / STRIPE), columns).

    A column stands for `block_keys` keys, STRIPE or 1. `pv_threshold` is float32 (heads,).
    """
    out, lse = torch.empty_like(q), _ops.empty_lse(q) if with_lse else None
    scratch = _ops.scratch_for(variant, q, k, blocks)
    scalars = *variant, *_ops.scalars(q, options)
    _native._attend_blocks.default(
        q, k, v, blocks.contiguous(), block_keys, pv_threshold, out, lse, scratch, *scalars
    )
    return out, lse
