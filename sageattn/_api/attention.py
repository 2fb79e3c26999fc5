"""`sageattn` and `explain`."""

from typing import Any

from torch import Tensor

from .._core import checks
from .._core.types import NO_WINDOW, Plan
from .._ops import attention, into
from .keywords import for_dense


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] | None = NO_WINDOW,
    precision: str = "auto",
    qk_dtype: str = "int8",
    out: Tensor | None = None,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax(q @ k.mT * sm_scale + attn_mask) @ v, quantized where that is faster.

    Args:
        q, k, v: float16 or bfloat16, at any strides. k and v may have fewer heads than q.
        tensor_layout: "HND" for (batch, heads, length, head_dim), or "NHD" for
            (batch, length, heads, head_dim).
        is_causal: query i sees keys 0 to i, as in SDPA.
        sm_scale: any finite number; 1 / sqrt(head_dim) by default.
        return_lse: also return each query's natural log-sum-exp of its scaled scores, as a
            float32 (batch, heads, length) tensor in both layouts. docs/api.md states its error.
        attn_mask: bool (True is seen) or additive. It broadcasts to (batch, heads, queries, keys)
            in both layouts. A query that sees no key gives 0, and a log-sum-exp of -inf.
        window_size: (left, right) keys around the diagonal that ends at the last query and the
            last key, as in FlashAttention. -1 is no limit.
        precision: "fast" is int8 QK with 8-bit PV, "accurate" is int8 QK with float16 PV, and
            "exact" is unquantized. "auto" is "fast" where that wins, and "exact" elsewhere.
        qk_dtype: "fp8" makes the QK of "accurate" E4M3.
        out: the tensor that receives the output, at any strides. It may be q, to save memory.
        **keywords: other libraries' names, such as scale, softmax_scale, causal and dropout_p.
            None that changes the result is ignored.

    Returns:
        The output, with q's dtype, layout and memory order; or (output, log-sum-exp).
    """
    options = checks.options(
        tensor_layout, is_causal, sm_scale, return_lse, window_size, precision, qk_dtype
    )
    q, k, v, attn_mask = checks.inputs(q, k, v, attn_mask)
    if keywords:
        options = for_dense(q, k, v, tensor_layout, options, keywords)
    return into.run(out, q, k, v, attn_mask, tensor_layout, options)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] | None = NO_WINDOW,
    precision: str = "auto",
    qk_dtype: str = "int8",
    out: Tensor | None = None,
    **keywords: Any,
) -> Plan:
    """Say which path `sageattn` takes with these arguments, and why, without computing anything.

    The result prints as one line and has the fields `precision` ("fast", "accurate" or "exact"),
    `qk_dtype` (None for "exact"), `backend` (such as "sm90", "reference" or "sdpa") and `reason`.
    It raises what the call would.
    """
    options = checks.options(
        tensor_layout, is_causal, sm_scale, return_lse, window_size, precision, qk_dtype
    )
    q, k, v, attn_mask = checks.inputs(q, k, v, attn_mask)
    options = for_dense(q, k, v, tensor_layout, options, keywords)
    if out is not None:
        into.checked(out, q, k, v, attn_mask, tensor_layout)
    return attention.explain(q, k, v, attn_mask, tensor_layout, options)
