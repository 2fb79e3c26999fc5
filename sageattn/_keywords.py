"""The keywords of SDPA, FlashAttention and SageAttention that hosts pass."""

from typing import Any, NamedTuple

from . import _checks
from ._architectures import Shape
from ._options import Request

# They choose among ways to compute the same attention.
_HINTS = (
    "smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend",
    "deterministic", "num_splits", "pack_gqa", "sm_margin",
)  # fmt: skip
# Features that we lack. None, 0 or False turns each one off.
_MISSING = (
    "softcap", "alibi_slopes", "return_softmax", "return_attn_probs", "attention_chunk",
    "qv", "q_descale", "k_descale", "v_descale", "block_table", "seqused_q", "seqused_k",
    "attn_mask",  # reaches here from packed batches only
)  # fmt: skip
_HONOURED = ("scale", "softmax_scale", "causal", "dropout_p", "enable_gqa")


class Translation(NamedTuple):
    request: Request
    is_causal_from_the_end: bool  # FlashAttention's `causal`; the caller knows what it means
    forbids_groups: bool


def translate(request: Request, keywords: dict[str, Any]) -> Translation:
    for name, value in keywords.items():
        if name in _MISSING:
            if value is not None and not (isinstance(value, int | float) and value == 0):
                got = value if isinstance(value, int | float) else f"a {type(value).__name__}"
                raise NotImplementedError(
                    f"{name} is not supported here, and must be None, 0 or False; got {got}"
                )
        elif name not in _HINTS and name not in _HONOURED:
            raise TypeError(f"got an unexpected keyword argument {name!r}")

    scale = request.scale
    for name in ("scale", "softmax_scale"):
        if keywords.get(name) is not None:
            value = _checks.finite_number(name, keywords[name])
            if scale is not None and value != scale:
                raise TypeError(f"{name}={value} conflicts with the scale {scale}; give one")
            scale = value

    causal = _checks.flag("causal", keywords.get("causal", False))
    if request.is_causal and "causal" in keywords and not causal:
        raise TypeError("causal=False conflicts with is_causal=True; give one")
    dropout_p = _checks.probability("dropout_p", keywords.get("dropout_p", 0.0))
    if dropout_p and request.precision in ("fast", "accurate"):
        raise NotImplementedError(
            f"precision={request.precision!r} has no dropout, and dropout_p is {dropout_p}; "
            "precision='auto' and precision='exact' have"
        )
    allows_groups = _checks.flag("enable_gqa", keywords.get("enable_gqa", True))
    return Translation(
        request._replace(scale=scale, dropout_p=dropout_p), causal, not allows_groups
    )


def refuse_groups(q: Shape, k: Shape, v: Shape) -> None:
    if _checks.is_grouped(q, k, v):
        raise ValueError(
            "enable_gqa=False needs q, k and v to have the same heads, or 1; "
            f"got the HND shapes {q}, {k} and {v}"
        )
