"""`quantize` and `attend`: attention in two calls, between which the inputs can be freed."""

import torch
from torch import Tensor

from .._core import checks, shapes, tracing
from .._core.types import NO_WINDOW, Options, Result, Shape
from .._ops import two_calls
from .._ops.two_calls import Quantized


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
    options = checks.options(
        tensor_layout, is_causal, sm_scale, False, window_size, precision, qk_dtype
    )
    run = torch.compiler.disable(_quantize) if torch.compiler.is_compiling() else _quantize
    return run(q, k, v, attn_mask, query_sample, tensor_layout, options)


def attend(
    quantized: Quantized, q: Tensor | None = None, *, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """The second half of `sageattn`. Pass q if, and only if, `quantize` got None for it."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"attend takes the result of quantize; got a {type(quantized).__name__}")
    run = torch.compiler.disable(_attend) if torch.compiler.is_compiling() else _attend
    out, lse = run(quantized, q, checks.flag("return_lse", return_lse))
    out = shapes.swapped(out, quantized._tensor_layout)
    return out if lse is None else (out, lse)


def _quantize(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sample: Tensor | None,
    tensor_layout: str,
    options: Options,
) -> Quantized:
    has_queries = q is not None
    if has_queries and sample is not None:
        raise TypeError("query_sample stands in for q; give one of them")
    k, v = _in_hnd("k", k, tensor_layout), _in_hnd("v", v, tensor_layout)
    if mask is not None:
        checks.check_dense("attn_mask", mask)
    if q is not None:
        q = _in_hnd("q", q, tensor_layout)
    else:
        mask = None if mask is None else _mask_for_any_queries(mask, options)
        q = (
            _no_queries(k, mask)
            if sample is None
            else _in_hnd("query_sample", sample, tensor_layout)
        )
    q, k, v, mask = checks.inputs(q, k, v, mask)
    _check(checks.signature(q, k, v, mask))
    return two_calls.quantize(q, k, v, mask, tensor_layout, options, has_queries)


def _attend(held: Quantized, q: Tensor | None, with_lse: bool) -> Result:
    if held._has_queries != (q is None):
        raise TypeError("q must be given once: to quantize, or else to attend")
    if q is not None:
        q = checks.autocast(_in_hnd("q", q, held._tensor_layout))
        _check((*checks.signature(q, q, q)[:4], *held._tensors[4:]))
        if held.plan.qk_dtype and tracing.has_gradient(q):
            raise NotImplementedError(
                "quantized keys are forward only, but q requires gradients; "
                "call under torch.no_grad()"
            )
    return two_calls.run(held, q, with_lse)


def _in_hnd(name: str, x: Tensor, tensor_layout: str) -> Tensor:
    checks.check_dense(name, x)
    if x.dim() != 4:
        raise ValueError(f"{name} must have 4 dimensions; got {tuple(x.shape)}")
    if tracing.is_traced(x.data if type(x) is torch.nn.Parameter else x):
        raise NotImplementedError(
            f"{name} must be a plain tensor, outside torch.export and torch.func; "
            "sageattn takes the others"
        )
    return shapes.swapped(x, tensor_layout)


def _check(tensors: checks.Signature) -> None:
    checks.check_signature(tensors, "HND")
    q, k, v = (tuple(shape) for shape in checks.fields(tensors)[0])
    if not shapes.are_regular(q, k, v):
        raise ValueError(
            "q, k and v must have one batch size, and k and v the same heads, at most q's; "
            f"got the HND shapes {q}, {k} and {v}"
        )


def _mask_for_any_queries(mask: Tensor, options: Options) -> Tensor:
    if mask.dim() >= 2 and mask.shape[-2] != 1:
        if mask.shape[-2] == 0 or mask.stride(-2):
            raise ValueError(
                "with q=None, attn_mask must be the same for every query, with size 1 there; "
                f"got {tuple(mask.shape)}"
            )
        mask = mask[..., :1, :]
    if mask.is_floating_point() and options.is_banded:
        raise ValueError(
            f"with q=None, an attn_mask that joins is_causal or a window must be bool; "
            f"got {mask.dtype}"
        )
    return mask


def _no_queries(k: Tensor, mask: Tensor | None) -> Tensor:
    mask_shape: Shape = () if mask is None else mask.shape
    heads = k.shape[1] and max(k.shape[1], shapes.heads_of(mask_shape))
    return k.new_empty(k.shape[0], heads, 0, k.shape[3])
