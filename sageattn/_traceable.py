"""Defining ops for torch.compile, torch.export, autograd and torch.func; and dense attention's.

That op plans when it runs, so a graph with dynamic shapes holds no guard on the size from which
quantizing pays. It takes regular HND tensors, and returns the output and any log-sum-exp.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dispatch, _memory_order, _ops, _sdpa, _shapes, _sparse_switch, reference
from ._options import Request, scale_of
from ._recipes import repeat_heads

_library = torch.library.Library("sageattn", "FRAGMENT")
_Implementation = Callable[..., Any]
_MASK_ARGUMENT = 7  # its place among those of `_attention`


def define(
    name: str,
    tensors: str,
    run: _Implementation,
    shapes_only: _Implementation,
    under_autograd: _Implementation,
    under_vmap: _Implementation,
) -> Any:
    """An op on `tensors` and on what `flatten` returns, which changes its path for gradients."""
    _library.define(
        f"{name}({tensors}, bool is_causal, float? scale, bool with_lse, str precision, "
        'Tensor? mask=None, SymInt left=-1, SymInt right=-1, str qk_dtype="int8", '
        "str? auto_precision=None, str? auto_sparse=None, bool is_stand_in=False) -> Tensor[]",
        tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
    )
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, under_autograd, "Autograd")
    torch.library.register_fake(f"sageattn::{name}", shapes_only, lib=_library)
    torch.library.register_vmap(f"sageattn::{name}", under_vmap, lib=_library)
    return getattr(torch.ops.sageattn, name).default


def define_forward_only(name: str, run: _Implementation, shapes_only: _Implementation) -> Any:
    """An op with `run`'s signature, for a function that has already refused gradients."""
    op = torch.library.custom_op(
        f"sageattn::{name}", run, mutates_args=(), tags=[torch.Tag.needs_exact_strides]
    )
    op.register_fake(shapes_only)
    return op


def flatten(mask: Tensor | None, request: Request) -> tuple[Any, ...]:
    is_causal, scale, with_lse, precision, window, qk_dtype, _, *settings, _ = request
    return is_causal, scale, with_lse, precision, mask, *window, qk_dtype, *settings


def unflatten(
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    precision: str,
    mask: Tensor | None = None,  # the dispatcher drops trailing arguments that are at their default
    left: int = -1,
    right: int = -1,
    qk_dtype: str = "int8",
    auto_precision: str | None = None,
    auto_sparse: str | None = None,
    is_stand_in: bool = False,
) -> tuple[Tensor | None, Request]:
    window, settings = (left, right), (auto_precision, auto_sparse, is_stand_in)
    return mask, Request(is_causal, scale, with_lse, precision, window, qk_dtype, 0.0, *settings)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request) -> list[Tensor]:
    if request.dropout_p:  # the op must be a pure function
        return _in_torch(q, k, v, mask, request)
    return list(_op(q, k, v, *flatten(mask, request)))


def _run(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    mask, request = unflatten(*arguments)
    route = _dispatch.regular_route(q, k, v, mask, request)
    return [x for x in _sparse_switch.attend(q, k, v, mask, route, request) if x is not None]


def _shapes_only(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    out = _memory_order.empty_output(q, v.shape[-1])
    return [out, _ops.empty_lse(q)] if unflatten(*arguments)[1].with_lse else [out]


def _under_autograd(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    """Decides here too, because a traced program may meet gradients that its tracing did not."""
    mask, request = unflatten(*arguments)
    if _checks.needs_gradients(q, k, v, mask, request.precision):
        return _in_torch(q, k, v, mask, request)
    with torch._C._AutoDispatchBelowAutograd():
        return list(_op(q, k, v, *arguments))


def _in_torch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request
) -> list[Tensor]:
    if request.is_stand_in:
        result = _sdpa.attend_as_torch(q, k, v, mask, request.options())
        return [_memory_order.empty_output(q, v.shape[-1]).copy_(result)]
    out = _sdpa.attend_with_gradients(q, k, v, mask, request.options(), request.dropout_p)
    return [out, _lse_with_gradients(q, k, v, mask, request)] if request.with_lse else [out]


def _lse_with_gradients(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, request: Request
) -> Tensor:
    is_causal, window, scale = options = request.options()
    if mask is not None and _checks.has_gradient(mask):  # its gradient is the weights themselves
        return reference.exact(q, k, v, is_causal, scale, attn_mask=mask, window_size=window)[1]
    # No fused kernel has a gradient for its log-sum-exp. The mean score under fixed weights has
    # the same one, and is itself attention, with K for values.
    exact = Request(is_causal, scale, True, "exact", window)
    lse: Tensor = _op(q.detach(), k.detach(), v.detach(), *flatten(mask, exact))[1]
    # In float32, or cuDNN would take it for the output's own call, and give both the backward plan
    # of whichever came first. Only a call with as many KV heads as query heads is fused then.
    wide_q, wide_k = q.float(), repeat_heads(k, q).float()
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        mean_key = _sdpa.attend_with_gradients(
            wide_q.detach(), wide_k.detach(), wide_k, mask, options
        )
    mean_score = (wide_q * mean_key).sum(-1)
    return lse + (mean_score - mean_score.detach()) * scale_of(q, scale)


def _under_vmap(info: Any, dims: Any, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """Folds the mapped dimension into the batch."""
    q, k, v = (
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(arguments[:3], dims[:3], strict=True)
    )
    batch, (mask, request) = q.shape[:-3], unflatten(*arguments[3:])
    if mask is not None:
        if (dim := dims[_MASK_ARGUMENT]) is not None:
            mask = mask.movedim(dim, 0)[(slice(None), *[None] * (q.dim() - mask.dim()))]
        mask = _shapes.folded(mask, batch)
    results = _op(*(_shapes.folded(x, batch) for x in (q, k, v)), *flatten(mask, request))
    return [x.unflatten(0, batch) for x in results], [0] * len(results)


_op = define(
    "_attention", "Tensor q, Tensor k, Tensor v", _run, _shapes_only, _under_autograd, _under_vmap
)
