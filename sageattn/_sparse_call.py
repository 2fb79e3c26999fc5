"""One sparse call, from checked arguments to its results: sparse where that can run, else dense.

A traced graph holds it as one op, which chooses when it runs. Tensors are regular, 4-D and HND.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import (
    _architectures,
    _block_mask,
    _checks,
    _cost,
    _dense,
    _dispatch,
    _memory_order,
    _ops,
    _regrouping,
    _sparse,
    _traceable,
)
from ._options import Request
from ._plan import Problem
from ._sparse_switch import OFF

_SELECTION_KEYS = 4096  # with fewer, choosing blocks takes about as long as it can save


class Sparsity(NamedTuple):
    """The arguments that only a sparse call has, as the op takes them."""

    rule: Tensor | None  # None with a block mask
    is_default_rule: bool
    regroup: bool | None
    query_order: Tensor | None
    key_order: Tensor | None
    exact_queries: Sequence[int]  # starts and stops in turn
    exact_keys: Sequence[int]
    block_mask: Tensor | None
    block_queries: int
    block_keys: int
    pv_threshold: Tensor | None
    with_density: bool
    with_order: bool


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? rule, bool is_default_rule, bool? regroup, "
    "Tensor? query_order, Tensor? key_order, SymInt[] exact_queries, SymInt[] exact_keys, "
    "Tensor? block_mask, int block_queries, int block_keys, Tensor? pv_threshold, "
    "bool with_density, bool with_order"
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request, sparsity: Sparsity
) -> list[Tensor]:
    """The output, then those asked for of the log-sum-exp, the density and the two orders."""
    if _checks.is_traced(q) and not request.dropout_p:
        return list(_op(q, k, v, *sparsity, *_traceable.flatten(mask, request)))
    return _attend_eagerly(q, k, v, mask, request, sparsity)


def _attend_eagerly(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request, sparsity: Sparsity
) -> list[Tensor]:
    route = None if request.dropout_p else _route(q, k, v, mask, request, sparsity)
    try:
        return _attend(q, k, v, mask, request, sparsity, route)
    except torch.OutOfMemoryError:
        if route is None or request.precision != "auto":
            raise
    return _attend(q, k, v, mask, request, sparsity, None)  # the dense call can do with less


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    request: Request,
    sparsity: Sparsity,
    route: _dispatch.Route | None,
) -> list[Tensor]:
    given, size = sparsity.block_mask, (sparsity.block_queries, sparsity.block_keys)
    blocks, order = None, None
    if route is None:
        if given is not None:
            mask = _block_mask.as_attn_mask(given, size, q, k, mask)
        out, lse = _dense.attend(q, k, v, mask, "HND", request._replace(auto_sparse=OFF))
    elif given is not None:
        variant = _dispatch.variant_of(route.plan, q.dtype)
        threshold = sparsity.pv_threshold if route.plan.qk_dtype else None
        out, lse = _block_mask.attend(
            variant, q, k, v, mask, route.options, route.with_lse, given, size, threshold
        )
    else:
        out, lse, blocks, order = _sparse.attend(
            route.plan, q, k, v, mask, route.options, route.with_lse, _pattern(sparsity)
        )
    results = [out] if lse is None else [out, lse]
    if sparsity.with_density:
        results.append(_density(q, given, blocks))
    if sparsity.with_order:
        results.extend(order or [_regrouping.unchanged_order(x) for x in (q, k)])
    return results


def _route(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request, sparsity: Sparsity
) -> _dispatch.Route | None:
    """None if the dense call serves."""
    needs_gradients = _checks.needs_gradients(q, k, v, mask, request.precision)
    if needs_gradients or _dispatch.is_checkpointed(request) or 0 in (q.numel(), k.numel()):
        return None
    route = _dispatch.regular_route(q, k, v, mask, request)
    problem = Problem(q.dtype, q.shape, k.shape, v.shape[3])
    if sparsity.block_mask is None:
        if request.precision == "auto" and k.shape[2] < _SELECTION_KEYS:
            return None
        # Without regrouping, a mean query speaks too poorly for its block to be safe untuned.
        regroup = sparsity.regroup
        if sparsity.is_default_rule and not _sparse.regroups(q, k, mask, route.options, regroup):
            return None
        if route.plan.qk_dtype is None and _only_skipping_pays(q, k, request):
            always_quantized = problem._replace(must_quantize=True)
            route = route._replace(plan=_dispatch.plan(request, q.device, always_quantized))
        # The estimate needs centred keys, which only the quantized recipes have.
        return route if route.plan.qk_dtype else None
    if not _block_mask.is_native(mask):
        return None
    if route.plan.backend == "sdpa":  # which cannot skip blocks, as our exact kernels can
        unquantized = Request(precision=request.precision, auto_precision="exact")
        in_blocks = problem._replace(has_block_mask=True)
        route = route._replace(plan=_dispatch.plan(unquantized, q.device, in_blocks))
    return None if route.plan.backend in ("sdpa", "reference") else route


def _only_skipping_pays(q: Tensor, k: Tensor, request: Request) -> bool:
    """On RDNA3 a quantized block costs what a float16 one does, so `auto` is not quantized when
    dense, and yet each block that is left out is a gain."""
    name, architecture, multiprocessors = _ops.hardware_of(q.device)
    if architecture is None or architecture.pays or name not in _architectures.AMD:
        return False
    work = _cost.Workload(q.shape, k.shape, request.is_causal, request.window)
    return _cost.is_long(work, multiprocessors)


def _pattern(sparsity: Sparsity) -> _sparse.Pattern:
    assert sparsity.rule is not None
    query_order, key_order = sparsity.query_order, sparsity.key_order
    order = None if query_order is None or key_order is None else (query_order, key_order)
    exact_queries, exact_keys = (
        tuple(zip(ends[::2], ends[1::2], strict=True))
        for ends in (sparsity.exact_queries, sparsity.exact_keys)
    )
    return _sparse.Pattern(sparsity.rule, sparsity.regroup, order, exact_queries, exact_keys)


def _density(q: Tensor, given: Tensor | None, blocks: Tensor | None) -> Tensor:
    if given is not None:  # False counts as estimated, and True as computed
        return _sparse.density(given.to(torch.uint8).add_(1)).expand(q.shape[:2]).contiguous()
    if blocks is not None:
        return _sparse.density(blocks)
    return q.new_ones(q.shape[:2], dtype=torch.float32)


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Tensor | None, Request, Sparsity]:
    count = len(Sparsity._fields)
    return *_traceable.unflatten(*arguments[count:]), Sparsity(*arguments[:count])


def _run(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    return _attend_eagerly(q, k, v, *_unflatten(arguments))


def _shapes_only(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    _, request, sparsity = _unflatten(arguments)
    results = [_memory_order.empty_output(q, v.shape[-1])]
    if request.with_lse:
        results.append(_ops.empty_lse(q))
    if sparsity.with_density:
        results.append(q.new_empty(q.shape[:2], dtype=torch.float32))
    if sparsity.with_order:
        results.extend(x.new_empty(x.shape[:3], dtype=torch.int32) for x in (q, k))
    return results


def _under_autograd(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    mask, request, sparsity = _unflatten(arguments)
    if _checks.needs_gradients(q, k, v, mask, request.precision):
        return _attend(q, k, v, mask, request, sparsity, None)
    with torch._C._AutoDispatchBelowAutograd():
        return list(_op(q, k, v, *arguments))


def _under_vmap(*_: Any) -> None:
    raise NotImplementedError("sparse_sageattn does not work under torch.vmap; use the batch")


_op = _traceable.define(
    "_sparse_attention", _SCHEMA, _run, _shapes_only, _under_autograd, _under_vmap
)
