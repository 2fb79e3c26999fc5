"""One call on dense tensors, from checked arguments to its result, eager or traced."""

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from .. import reference
from .._backends import sdpa, sparse
from .._backends.native import attention as native
from .._core import checks, masks, memory_order, shapes, sparsity, tracing, watch
from .._core.rounds import rounds
from .._core.types import Options, Plan, Result, scale_of
from . import define, dispatch, recording
from .dispatch import Route


def run(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str, options: Options
) -> Result:
    needs_gradients = tracing.needs_gradients(q, k, v, mask, options.precision)
    route = None
    if not (needs_gradients or options.dropout_p or tracing.is_traced(q)):
        route = dispatch.route(checks.signature(q, k, v, mask), tensor_layout, options)
    if route is None:
        return _run_as_op(q, k, v, mask, tensor_layout, options)
    if tensor_layout == "HND":
        return _run_in_any_memory(q, k, v, mask, route)
    q, k, v = q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)
    out, lse = _run_in_any_memory(q, k, v, mask, route)
    return out.transpose(-3, -2), lse


def explain(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str, options: Options
) -> Plan:
    return dispatch.regular_route(*checks.regular(q, k, v, mask, tensor_layout), mask, options).plan


def _run_in_any_memory(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: Route
) -> Result:
    """If its scratch cannot be had, "auto" takes one KV head at a time, or else SDPA."""
    run = _run_recorded if recording.logs else _run_route
    try:
        return run(q, k, v, mask, route)
    except torch.OutOfMemoryError:
        if route.sdpa_layout or route.options.precision != "auto":
            raise
    # Outside the handler, whose traceback holds all that the attempt allocated.
    with contextlib.suppress(torch.OutOfMemoryError):
        by_heads = replace(route.plan, key_split=None, round_heads=1)
        return run(q, k, v, mask, route._replace(plan=by_heads))
    without_scratch = route.options._replace(lacks_memory=True)
    return run(q, k, v, mask, dispatch.regular_route(q, k, v, mask, without_scratch))


def _run_recorded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: Route) -> Result:
    with recording.Measurement.of(route.plan, q, k, v, mask, route.options) as measured:
        result = _run_route(q, k, v, mask, route)
        measured.out = result[0]
    return result


def _run_route(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: Route) -> Result:
    """On regular HND tensors that need no gradients."""
    plan, options, sdpa_layout = route
    if sdpa_layout:
        return sdpa.run(q, k, v, mask, options, sdpa_layout)
    if q.dim() != 4:
        return _run_folded(q, k, v, mask, route)
    if plan.is_sparse and plan.round_heads:
        return _run_sparse_rounds(q, k, v, mask, route, plan.round_heads)
    if plan.is_sparse:
        pattern = sparse.Pattern(*sparsity.rule_of(plan.topk, None, None, q))
        selected = sparse.run_selected(plan, q, k, v, mask, options, pattern)
        if measured := recording.current.get():
            measured.density = sparse.density(selected.blocks)
        return selected[:2]
    if plan.backend == "reference":
        return run_reference(plan, q, k, v, mask, options)
    return native.launch(plan, q, k, v, mask, options)


def run_reference(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    sample: Tensor | None = None,
) -> Result:
    out, lse = reference.run_recipe(
        plan.recipe.name, q, k, v, mask, options, sample, watch.new_entry(q)
    )
    return torch.empty_like(q).copy_(out), lse if options.with_lse else None


def _run_sparse_rounds(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: Route, heads: int
) -> Result:
    """Each is a call of its own, because regrouping takes memory outside the scratch buffer."""
    out, lse = memory_order.empty_results(q, route.options.with_lse)
    route = route._replace(plan=replace(route.plan, round_heads=None))
    for own in rounds(q, k, heads):
        own_mask = None if mask is None else own.of_queries(mask[(None,) * (4 - mask.dim())])
        parts = _run_route(own.of_queries(q), own.of_keys(k), own.of_keys(v), own_mask, route)
        for whole, part in zip((out, lse), parts, strict=True):
            if whole is not None and part is not None:
                own.of_queries(whole).copy_(part)
    return out, lse


def _run_folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, route: Route) -> Result:
    batch = q.shape[:-3]
    mask = None if mask is None else shapes.folded(masks.without_repeats(mask), batch)
    inputs = shapes.folded(q, batch), shapes.folded(k, batch), shapes.folded(v, batch)
    out, lse = _run_route(*inputs, mask, route)
    strides = memory_order.output_strides(q.shape, q.stride(), q.shape[-1])
    out = memory_order.with_strides(out.view(q.shape), strides)
    return out, None if lse is None else lse.view(q.shape[:-1])


def _run_as_op(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str, options: Options
) -> Result:
    has_heads = max(q.dim(), k.dim(), v.dim()) > 2
    q, k, v = checks.regular(q, k, v, mask, tensor_layout)
    if not tracing.is_traced(q):
        options = dispatch.regular_route(q, k, v, mask, options).options  # it also gives any notice
    results = _op(q, k, v, mask, options)
    out, *lse = results if has_heads else [x[0] for x in results]
    return shapes.swapped(out, tensor_layout), lse[0] if lse else None


def _kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> list[Tensor]:
    route = dispatch.route(checks.signature(q, k, v, mask), "HND", options)
    if route is None:
        raise ValueError(f"q, k and v must be broadcast; got {q.shape}, {k.shape} and {v.shape}")
    return [x for x in _run_in_any_memory(q, k, v, mask, route) if x is not None]


def shapes_only(q: Tensor, _k: Tensor, v: Tensor, _mask: object, options: Options) -> list[Tensor]:
    out = memory_order.empty_output(q, v.shape[-1])
    return [out, memory_order.empty_lse(q)] if options.with_lse else [out]


def _with_gradients(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> list[Tensor]:
    out = sdpa.run_with_gradients(q, k, v, mask, options)
    return [out, _lse_with_gradients(q, k, v, mask, options)] if options.with_lse else [out]


def _lse_with_gradients(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    exact = Options(options.is_causal, options.window, options.scale, True, "exact")
    if mask is not None and tracing.has_gradient(mask):  # its gradient is the weights themselves
        return reference.run_recipe("exact", q, k, v, mask, exact)[1]
    lse: Tensor = _op(q.detach(), k.detach(), v.detach(), mask, exact)[1]
    # No fused kernel has a gradient for its log-sum-exp. The mean score under fixed weights has
    # the same one, and is itself attention, with K for values.
    # In float32, or cuDNN would take it for the output's own call, and give both the backward plan
    # of whichever came first. Only a call with as many KV heads as query heads is fused then.
    wide_q, wide_k = q.float(), shapes.repeat_heads(k, q).float()
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        mean_key = sdpa.run_with_gradients(wide_q.detach(), wide_k.detach(), wide_k, mask, exact)
    mean_score = (wide_q * mean_key).sum(-1)
    return lse + (mean_score - mean_score.detach()) * scale_of(q, options.scale)


def _under_vmap(
    size: int,
    dims: tuple[int | None, ...],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
) -> list[Tensor]:
    """Folds the mapped dimension into the batch."""
    q, k, v = (
        x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip((q, k, v), dims[:3], strict=True)
    )
    batch = q.shape[:-3]
    if mask is not None:
        if dims[3] is not None:
            mask = mask.movedim(dims[3], 0)[(slice(None), *[None] * (q.dim() - mask.dim()))]
        mask = shapes.folded(mask, batch)
    results = _op(*(shapes.folded(x, batch) for x in (q, k, v)), mask, options)
    return [x.unflatten(0, batch) for x in results]


# It takes regular HND tensors.
_op = define.attention_op(
    "_attention", "Tensor q, Tensor k, Tensor v", _kernel, shapes_only, _with_gradients, _under_vmap
)
