"""The public functions."""

import torch
from torch import Tensor

from . import _checks, _dispatch, _plan, _traceable


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    precision: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax(q @ k.mT * sm_scale) @ v, quantized where that is faster.

    Args:
        q, k, v: float16 or bfloat16, at any strides. k and v may have fewer heads than q.
        tensor_layout: "HND" for (batch, heads, length, head_dim), or "NHD" for
            (batch, length, heads, head_dim).
        is_causal: query i sees keys 0 to i, as in SDPA.
        sm_scale: any finite number; 1 / sqrt(head_dim) by default.
        return_lse: also return each query's natural log-sum-exp of its scaled scores, as a
            float32 (batch, heads, length) tensor in both layouts. docs/api.md states its error.
        precision: "fast" is int8 QK with 8-bit PV, "accurate" is int8 QK with float16 PV, and
            "exact" is unquantized. "auto" is "fast" where that wins, and torch's SDPA elsewhere.

    Returns:
        The output, with q's dtype, layout and memory order; or (output, log-sum-exp).
    """
    q, k, v, scale = _checks.prepare(
        q, k, v, tensor_layout, is_causal, sm_scale, return_lse, precision
    )
    tensors = _checks.signature(q, k, v)
    route = None
    if _checks.needs_gradients(q, k, v, precision) or _is_traced(q):
        _checks.check_signature(tensors, tensor_layout)
    else:
        route = _dispatch.route(tensors, tensor_layout, is_causal, precision)

    if tensor_layout == "NHD":
        q, k, v = q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)
    if route is None:
        out, lse = _traceable.attend(q, k, v, is_causal, scale, return_lse, precision)
    else:
        out, lse = _dispatch.attend(q, k, v, is_causal, scale, return_lse, route)
    if tensor_layout == "NHD":
        out = out.transpose(-3, -2)
    return out if lse is None else (out, lse)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    precision: str = "auto",
) -> _plan.Plan:
    """Say which path `sageattn` takes with these arguments, and why, without computing anything.

    The result prints as one line and has the fields `precision` ("fast", "accurate" or "exact"),
    `backend` (such as "sm90", "reference" or "sdpa") and `reason`. It raises what the call would.
    """
    q, k, v, _ = _checks.prepare(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, precision)
    route = _dispatch.route(_checks.signature(q, k, v), tensor_layout, is_causal, precision)
    if _checks.needs_gradients(q, k, v, precision):
        return _plan.through_sdpa("an input needs gradients")
    return route.plan


def _is_traced(q: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(q) is not Tensor
        or torch._C._are_functorch_transforms_active()
    )
