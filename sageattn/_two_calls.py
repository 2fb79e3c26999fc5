"""`quantize` and `attend`: attention in two calls, between which the inputs can be freed."""

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from . import _checks, _dense, _dispatch, _memory_order, _ops, _plan, _shapes
from ._options import NO_WINDOW, Request
from ._shapes import Shape
from ._visibility import simplified, without_repeats


class _Copies(NamedTuple):
    """In place of packed bytes, where no kernel makes them."""

    q: Tensor  # or the sample
    k: Tensor
    v: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """What `quantize` returns and `attend` takes. Only `plan`, as from `explain`, is public."""

    plan: _plan.Plan
    _request: Request
    _tensor_layout: str
    _tensors: _checks.Signature  # in HND, with the sample for q if there is no q
    _has_queries: bool
    _mask: Tensor | None
    _mask_version: int | None
    _content: Tensor | _Copies

    def __repr__(self) -> str:
        return f"<sageattn: quantized {'q, ' * self._has_queries}k and v; {self.plan}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("the result of quantize is not a stored format; store k and v instead")


def quantize(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] | None = NO_WINDOW,
    precision: str = "auto",
    qk_dtype: str = "int8",
    query_sample: Tensor | None = None,
) -> Quantized:
    """The first half of `sageattn`, on 4-D tensors. Afterwards they may be freed or overwritten.

    Args:
        q: the queries; or None, to give any number of them to `attend` later.
        precision: as in `sageattn`, but "auto" quantizes whenever the kernels can.
        query_sample: with q=None, typical queries in q's layout. They balance the channels.
        attn_mask: with q=None, it must be the same for every query, and bool if it joins
            is_causal or a window. One that differs by query is not copied, and must not change.
    """
    request = _checks.request(
        tensor_layout, is_causal, sm_scale, False, window_size, precision, qk_dtype
    )
    run = torch.compiler.disable(_quantize) if torch.compiler.is_compiling() else _quantize
    return run(q, k, v, attn_mask, query_sample, tensor_layout, request)


def attend(
    quantized: Quantized, q: Tensor | None = None, *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The second half of `sageattn`. Pass q if, and only if, `quantize` got None for it."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"attend takes the result of quantize; got a {type(quantized).__name__}")
    run = torch.compiler.disable(_attend) if torch.compiler.is_compiling() else _attend
    out, lse = run(quantized, q, _checks.flag("return_lse", return_lse))
    out = _shapes.swapped(out, quantized._tensor_layout)
    return out if lse is None else (out, lse)


def _quantize(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sample: Tensor | None,
    tensor_layout: str,
    request: Request,
) -> Quantized:
    has_queries = q is not None
    if has_queries and sample is not None:
        raise TypeError("query_sample stands in for q; give one of them")
    k, v = _in_hnd("k", k, tensor_layout), _in_hnd("v", v, tensor_layout)
    if mask is not None:
        _checks.check_dense("attn_mask", mask)
    if q is not None:
        q = _in_hnd("q", q, tensor_layout)
    else:
        mask = None if mask is None else _mask_for_any_queries(mask, request)
        q = (
            _no_queries(k, mask)
            if sample is None
            else _in_hnd("query_sample", sample, tensor_layout)
        )
    q, k, v, mask = _checks.inputs(q, k, v, mask)
    tensors = _checks.signature(q, k, v, mask)
    _check(tensors)

    if has_queries:
        is_causal, window, _ = simplified(request.options(), q.shape[2], k.shape[2])
        request = request._replace(is_causal=is_causal, window=window)
    needs_gradients = _checks.needs_gradients(
        q if has_queries else k, k, v, mask, request.precision
    )
    mask_dtype = None if mask is None else mask.dtype
    problem = _plan.Problem(
        q.dtype, q.shape, k.shape, v.shape[3], mask_dtype, needs_gradients, must_quantize=True
    )
    plan = _dispatch.plan(request, q.device, problem)
    mask = None if mask is None else _kept(mask)

    content: Tensor | _Copies
    is_empty = k.numel() == 0 or (has_queries and q.numel() == 0)
    if plan.precision == "exact" or plan.backend == "reference" or is_empty:
        content = _Copies(q.clone(), k.clone(), v.clone())
    else:
        variant = _dispatch.variant_of(plan, q.dtype)
        content = _ops.quantize(variant, q, k, v, mask, request.options(), has_queries)
    return Quantized(
        plan, request, tensor_layout, tensors, has_queries, mask, _version(mask), content
    )


def _attend(held: Quantized, q: Tensor | None, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    if held._has_queries != (q is None):
        raise TypeError("q must be given once: to quantize, or else to attend")
    plan, request, mask, content = held.plan, held._request, held._mask, held._content
    if _version(mask) != held._mask_version:
        raise RuntimeError("attn_mask was changed after quantize, which keeps no copy of it")
    if q is not None:
        q = _checks.autocast(_in_hnd("q", q, held._tensor_layout))
        _check((*_checks.signature(q, q, q)[:4], *held._tensors[4:]))
        if plan.precision != "exact" and _checks.has_gradient(q):
            raise NotImplementedError(
                "quantized keys are forward only, but q requires gradients; "
                "call under torch.no_grad()"
            )

    if isinstance(content, _Copies):
        sample, (k, v) = None if q is None else content.q, content[1:]
        q = content.q if q is None else q
        if plan.backend == "reference":
            return _dispatch.attend_by_reference(
                plan, q, k, v, mask, request.options(), with_lse, sample
            )
        # The plan stands, whatever SAGEATTN_PRECISION and autocast have become.
        request = request._replace(with_lse=with_lse, precision="auto", auto_precision="exact")
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            return _dense.attend(q, k, v, mask, "HND", request)

    (q_shape, k_shape, _), (q_strides, _, _), (dtype, _, _), _ = _checks.fields(held._tensors)
    if q is None:
        strides = _memory_order.output_strides(q_shape, q_strides, q_shape[3])
        out = content.new_empty_strided(q_shape, strides, dtype=dtype)
    else:
        out = torch.empty_like(q)
    variant, (_, kv_heads, keys, _) = _dispatch.variant_of(plan, dtype), k_shape
    return out, _ops.attend_quantized(
        variant, content, q, out, kv_heads, keys, mask, request.options(), with_lse
    )


def _in_hnd(name: str, x: Tensor, tensor_layout: str) -> Tensor:
    _checks.check_dense(name, x)
    if x.dim() != 4:
        raise ValueError(f"{name} must have 4 dimensions; got {tuple(x.shape)}")
    if _checks.is_traced(x.data if type(x) is torch.nn.Parameter else x):
        raise NotImplementedError(
            f"{name} must be a plain tensor, outside torch.export and torch.func; "
            "sageattn takes the others"
        )
    return _shapes.swapped(x, tensor_layout)


def _check(tensors: _checks.Signature) -> None:
    _checks.check_signature(tensors, "HND")
    q, k, v = (tuple(shape) for shape in _checks.fields(tensors)[0])
    if not _shapes.are_regular(q, k, v):
        raise ValueError(
            "q, k and v must have one batch size, and k and v the same heads, at most q's; "
            f"got the HND shapes {q}, {k} and {v}"
        )


def _mask_for_any_queries(mask: Tensor, request: Request) -> Tensor:
    if mask.dim() >= 2 and mask.shape[-2] != 1:
        if mask.shape[-2] == 0 or mask.stride(-2):
            raise ValueError(
                "with q=None, attn_mask must be the same for every query, with size 1 there; "
                f"got {tuple(mask.shape)}"
            )
        mask = mask[..., :1, :]
    if mask.is_floating_point() and (request.is_causal or request.window != NO_WINDOW):
        raise ValueError(
            f"with q=None, an attn_mask that joins is_causal or a window must be bool; "
            f"got {mask.dtype}"
        )
    return mask


def _no_queries(k: Tensor, mask: Tensor | None) -> Tensor:
    mask_shape: Shape = () if mask is None else mask.shape
    heads = k.shape[1] and max(k.shape[1], _shapes.heads_of(mask_shape))
    return k.new_empty(k.shape[0], heads, 0, k.shape[3])


def _kept(mask: Tensor) -> Tensor:
    """A copy, unless it has a row for each query: that can be larger than all that is freed."""
    compact = mask if _checks.has_gradient(mask) else without_repeats(mask)
    return compact.clone() if compact.dim() < 2 or compact.shape[-2] == 1 else compact


def _version(mask: Tensor | None) -> int | None:
    return None if mask is None or mask.is_inference() else mask._version
