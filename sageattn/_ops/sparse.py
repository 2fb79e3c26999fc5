"""One sparse call, from checked arguments to its results: sparse where that can run, else dense.

Tensors are regular, 4-D and HND.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import sparse
from .._core import grouping, settings, tracing
from .._core.sparsity import Ranking, empty_ranking
from .._core.types import Options, SparseCall
from . import attention, define, dispatch


class Sparsity(NamedTuple):
    """The arguments that only a sparse call has, as the op takes them."""

    rule: Tensor | None = None  # None with a block mask, or a ranking to reuse
    probes: int = 0
    tiers: Tensor | None = None
    head_plans: Tensor | None = None
    is_default_rule: bool = False
    regroup: bool | None = None
    query_order: Tensor | None = None
    key_order: Tensor | None = None
    exact_queries: Sequence[int] = ()  # starts and stops in turn
    exact_keys: Sequence[int] = ()
    block_mask: Tensor | None = None
    block_queries: int = 0
    block_keys: int = 0
    with_density: bool = False
    with_order: bool = False
    with_ranking: bool = False


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? rule, int probes, Tensor? tiers, "
    "Tensor? head_plans, bool is_default_rule, bool? regroup, Tensor? query_order, "
    "Tensor? key_order, SymInt[] exact_queries, SymInt[] exact_keys, Tensor? block_mask, "
    "int block_queries, int block_keys, bool with_density, bool with_order, bool with_ranking"
)


def run(
    q: Tensor, k: Tensor, v: Tensor, sparsity: Sparsity, mask: Tensor | None, options: Options
) -> list[Tensor]:
    """The output, then if asked for the log-sum-exp, the density, the orders, the ranking."""
    return list((_op if tracing.is_traced(q) else _kernel)(q, k, v, *sparsity, mask, options))


def _kernel(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    sparsity, (mask, options) = Sparsity(*arguments[:-2]), arguments[-2:]
    call = SparseCall(sparsity.block_mask is not None, sparsity.is_default_rule, sparsity.regroup)
    route = dispatch.regular_route(q, k, v, mask, options, call)
    try:
        if route.plan.is_sparse and q.numel() and k.numel():
            return _sparsely(q, k, v, mask, route, sparsity)
    except torch.OutOfMemoryError:  # the dense call can do with less
        if options.precision != "auto":
            raise
    return _densely(q, k, v, *arguments)


def _sparsely(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: dispatch.Route, sparsity: Sparsity
) -> list[Tensor]:
    call = route.plan, q, k, v, mask, route.options
    if sparsity.block_mask is None:
        pattern = _pattern(q, k, sparsity)
        return _results(q, k, sparsity, *sparse.run_selected(*call, pattern), pattern.ranking)
    size = sparsity.block_queries, sparsity.block_keys
    out, lse = sparse.run_block_mask(*call, sparsity.block_mask, size)
    return _results(q, k, sparsity, out, lse)


def _densely(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    sparsity, (mask, options) = Sparsity(*arguments[:-2]), arguments[-2:]
    if sparsity.block_mask is not None:
        size = sparsity.block_queries, sparsity.block_keys
        mask = sparse.as_attn_mask(sparsity.block_mask, size, q, k, mask)
    out, lse = attention.run(q, k, v, mask, "HND", options._replace(auto_sparse=settings.DENSE))
    return _results(q, k, sparsity, out, lse)


def _results(
    q: Tensor,
    k: Tensor,
    sparsity: Sparsity,
    out: Tensor,
    lse: Tensor | None,
    blocks: Tensor | None = None,
    order: grouping.Order | None = None,
    ranking: Ranking | None = None,
) -> list[Tensor]:
    results = [out] if lse is None else [out, lse]
    if sparsity.with_density:
        results.append(_density(q, sparsity.block_mask, blocks))
    if sparsity.with_order:
        results.extend(order or [grouping.unchanged_order(x) for x in (q, k)])
    if sparsity.with_ranking:
        results.extend(ranking or _dense_ranking(q, k))
    return results


def _dense_ranking(q: Tensor, k: Tensor) -> Ranking:
    return Ranking(*(x.zero_() for x in empty_ranking(q, k)))


def _pattern(q: Tensor, k: Tensor, sparsity: Sparsity) -> sparse.Pattern:
    ranking = _dense_ranking(q, k) if sparsity.with_ranking else None
    if sparsity.tiers is not None and sparsity.head_plans is not None:
        ranking = Ranking(sparsity.tiers, sparsity.head_plans)
    query_order, key_order = sparsity.query_order, sparsity.key_order
    order = None if query_order is None or key_order is None else (query_order, key_order)
    exact_queries, exact_keys = (
        tuple(zip(ends[::2], ends[1::2], strict=True))
        for ends in (sparsity.exact_queries, sparsity.exact_keys)
    )
    return sparse.Pattern(sparsity.rule, sparsity.probes, ranking, order, exact_queries, exact_keys)


def _density(q: Tensor, given: Tensor | None, blocks: Tensor | None) -> Tensor:
    if given is not None:  # False counts as estimated, and True as computed
        return sparse.density(given.to(torch.uint8).add_(1)).expand(q.shape[:2]).contiguous()
    if blocks is not None:
        return sparse.density(blocks)
    return q.new_ones(q.shape[:2], dtype=torch.float32)


def _shapes_only(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    sparsity, results = Sparsity(*arguments[:-2]), attention.shapes_only(q, k, v, *arguments[-2:])
    if sparsity.with_density:
        results.append(q.new_empty(q.shape[:2], dtype=torch.float32))
    if sparsity.with_order:
        results.extend(x.new_empty(x.shape[:3], dtype=torch.int32) for x in (q, k))
    if sparsity.with_ranking:
        results.extend(empty_ranking(q, k))
    return results


def _under_vmap(*_: Any) -> None:
    raise NotImplementedError("sparse_sageattn does not work under torch.vmap; use the batch")


_op = define.attention_op(
    "_sparse_attention", _SCHEMA, _kernel, _shapes_only, _densely, _under_vmap
)
