"""The native ops of sparse attention. Tensors are 4-D, HND and not empty."""

import torch
from torch import Tensor

from ..._core import memory_order, watch
from ..._core.grouping import Grouping, Order
from ..._core.recipes import TILE
from ..._core.sparsity import Selection
from ..._core.types import Options, Plan, Result
from .attention import compact, scalars, scratch_for, variant_of
from .library import ops

STRIPE = 64  # queries, or keys, of an entry in the block masks that the kernels take


def block_queries(plan: Plan, q: Tensor) -> int:
    """The queries that share one choice of key blocks: 128 or 192. A key block is a tile."""
    return int(ops._block_queries(*variant_of(plan, q.dtype), q.shape[3]))


def regroup(plan: Plan, queries: Grouping, keys: Grouping, diffuse_heads: Tensor | None) -> Order:
    """Reorder both spans in place. Heads that it marks in `diffuse_heads` keep their order."""
    scratch = keys.rows.new_empty(ops._regroup_bytes(queries.rows, keys.rows), dtype=torch.uint8)
    variant = variant_of(plan, keys.rows.dtype)
    ops._regroup.default(*queries, *keys, diffuse_heads, scratch, *variant)
    return queries.order, keys.order


def launch_selected(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    selection: Selection,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Output and log-sum-exp in the caller's order, and which blocks were computed.

    That is uint8 (batch, heads, query blocks, key blocks): 0 where hidden, 1 where estimated and 2
    where computed. With orders there is no band, and `mask` is already in the order of the keys.
    """
    variant, mask = variant_of(plan, q.dtype), compact(mask, q.shape[2], k.shape[2], options)
    to_select = ops._selection_bytes(q, k, selection.probes, *variant)
    out, lse = memory_order.empty_results(q, options.with_lse)
    blocks = -(-q.shape[2] // block_queries(plan, q)), max(1, -(-k.shape[2] // TILE))
    chosen = q.new_empty((*q.shape[:2], *blocks), dtype=torch.uint8)
    written = out, lse, chosen, scratch_for(variant, q, k, mask, more=to_select)
    numbers = *variant, *scalars(q, options), watch.new_entry(q), options.stored_variance
    ops._attend_selected.default(q, k, v, mask, *selection, *written, *numbers)
    return out, lse, chosen


def launch_blocks(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    block_keys: int,
    options: Options,
) -> Result:
    """Attention under bool `blocks`: (batch or 1, heads or 1, ceil(queries / STRIPE), columns).

    A column stands for `block_keys` keys, STRIPE or 1.
    """
    variant, (out, lse) = variant_of(plan, q.dtype), memory_order.empty_results(q, options.with_lse)
    scratch = scratch_for(variant, q, k, blocks)
    numbers = *variant, *scalars(q, options), watch.new_entry(q) if plan.qk_dtype else None
    ops._attend_blocks.default(
        q, k, v, blocks.contiguous(), block_keys, out, lse, scratch, *numbers
    )
    return out, lse
