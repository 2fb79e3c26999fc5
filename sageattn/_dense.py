"""One call on dense tensors, from checked arguments to its result, eager or traced."""

from torch import Tensor

from . import _checks, _dispatch, _plan, _shapes, _sparse_switch, _traceable
from ._options import Request


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str, request: Request
) -> tuple[Tensor, Tensor | None]:
    needs_gradients = _checks.needs_gradients(q, k, v, mask, request.precision)
    route = None
    if not (needs_gradients or request.dropout_p or _checks.is_traced(q)):
        route = _dispatch.route(_checks.signature(q, k, v, mask), tensor_layout, request)
    if route is None:
        return _attend_by_op(q, k, v, mask, tensor_layout, request)
    if tensor_layout == "HND":
        return _sparse_switch.attend(q, k, v, mask, route, request)
    q, k, v = q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)
    out, lse = _sparse_switch.attend(q, k, v, mask, route, request)
    return out.transpose(-3, -2), lse


def plan(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str, request: Request
) -> _plan.Plan:
    q, k, v = regular(q, k, v, mask, tensor_layout)
    return _sparse_switch.explained(q, k, mask, _route(q, k, v, mask, request).plan, request)


def _attend_by_op(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str, request: Request
) -> tuple[Tensor, Tensor | None]:
    has_heads = max(q.dim(), k.dim(), v.dim()) > 2
    q, k, v = regular(q, k, v, mask, tensor_layout)
    if not _checks.is_traced(q):
        is_causal, window, _ = _route(q, k, v, mask, request).options  # it also gives any notice
        request = request._replace(is_causal=is_causal, window=window)
    results = _traceable.attend(q, k, v, mask, request)
    out, *lse = results if has_heads else [x[0] for x in results]
    return _shapes.swapped(out, tensor_layout), lse[0] if lse else None


def regular(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    _checks.check_signature(_checks.signature(q, k, v, mask), tensor_layout)
    return _shapes.regular(*(_shapes.swapped(x, tensor_layout) for x in (q, k, v)))


def _route(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request
) -> _dispatch.Route:
    needs_gradients = _checks.needs_gradients(q, k, v, mask, request.precision)
    return _dispatch.regular_route(q, k, v, mask, request, needs_gradients)
