"""The keywords of SDPA, FlashAttention and SageAttention that hosts pass."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks, shapes, tracing
from .._core.types import Options

# They choose among ways to compute the same attention.
_HINTS = (
    "smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend",
    "num_splits", "pack_gqa", "sm_margin",
)  # fmt: skip
# Features that we lack. None, 0 or False turns each one off.
_MISSING = (
    "softcap", "alibi_slopes", "return_softmax", "return_attn_probs", "attention_chunk",
    "qv", "q_descale", "k_descale", "v_descale", "block_table", "seqused_q", "seqused_k",
    "attn_mask",  # reaches here from packed batches only
)  # fmt: skip
_HONOURED = ("scale", "softmax_scale", "causal", "dropout_p", "enable_gqa", "deterministic")
# The same two kinds, for a KV cache. Without rotary_cos, rotary_interleaved means nothing.
_CACHE_HINTS = ("rotary_interleaved", "pack_gqa", "sm_margin", "scheduler_metadata")
_CACHE_MISSING = (
    "rotary_cos", "rotary_sin", "cache_batch_idx", "cache_leftpad", "softcap", "alibi_slopes",
    "attention_chunk", "qv", "q_descale", "k_descale", "v_descale", "cu_seqlens_q",
    "cu_seqlens_k_new", "max_seqlen_q", "rotary_seqlens", "sinks",
)  # fmt: skip


def translate(
    keywords: dict[str, Any], tensors: tuple[Tensor, ...], tensor_layout: str, options: Options
) -> tuple[Options, bool]:
    """The options with these keywords in it, and FlashAttention's `causal`, which is left over."""
    for name, value in keywords.items():
        if name in _MISSING:
            _check_is_off(name, value)
        elif name not in _HINTS and name not in _HONOURED:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    given = {name: value for name, value in keywords.items() if value is not None}

    causal = checks.flag("causal", given.get("causal", False))
    if options.is_causal and "causal" in given and not causal:
        raise TypeError("causal=False conflicts with is_causal=True; give one")
    if not checks.flag("enable_gqa", given.get("enable_gqa", True)):
        _check_is_ungrouped(tensors, tensor_layout)
    if checks.flag("deterministic", given.get("deterministic", False)):
        _check_is_deterministic(tensors)
    dropout_p = checks.probability("dropout_p", given.get("dropout_p", 0.0))
    if dropout_p and options.precision in ("fast", "accurate"):
        raise NotImplementedError(
            f"precision={options.precision!r} has no dropout, and dropout_p is {dropout_p}; "
            "use precision='auto' or precision='exact'"
        )
    return options._replace(scale=_scale(options.scale, given), dropout_p=dropout_p), causal


def for_dense(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str, options: Options, keywords: dict[str, Any]
) -> Options:
    options, causal = translate(keywords, (q, k, v), tensor_layout, options)
    if not causal:
        return options
    queries, keys = (shapes.in_hnd(x.shape, tensor_layout)[-2:-1] for x in (q, k))
    if queries != keys:
        raise ValueError(
            f"causal=True is ambiguous for unequal lengths; got q {tuple(q.shape)} and k "
            f"{tuple(k.shape)}. Pass is_causal=True to align the first query with the first key, "
            "as SDPA does, or window_size=(-1, 0) to align the last ones, as FlashAttention does"
        )
    return options._replace(is_causal=True)


def check_for_cache(keywords: dict[str, Any]) -> None:
    """Those of `flash_attn_with_kvcache` that `attention_with_kvcache` does not name."""
    for name, value in keywords.items():
        if name in _CACHE_MISSING:
            _check_is_off(name, value)
        elif name not in _CACHE_HINTS:
            raise TypeError(f"got an unexpected keyword argument {name!r}")


def _scale(scale: float | None, given: dict[str, Any]) -> float | None:
    for name in ("scale", "softmax_scale"):
        if name in given:
            value = checks.finite_number(name, given[name])
            if scale is not None and value != scale:
                raise TypeError(f"{name}={value} conflicts with the scale {scale}; give one")
            scale = value
    return scale


def _check_is_off(name: str, value: object) -> None:
    is_number = isinstance(value, (int, float))
    if value is not None and not (is_number and value == 0):
        got = value if is_number else f"a {type(value).__name__}"
        raise NotImplementedError(
            f"{name} is not supported here, and must be None, 0 or False; got {got}"
        )


def _check_is_ungrouped(tensors: tuple[Tensor, ...], tensor_layout: str) -> None:
    q, k, v = (shapes.in_hnd(x.shape, tensor_layout) for x in tensors)
    if checks.is_grouped(q, k, v):
        raise ValueError(
            "enable_gqa=False needs q, k and v to have the same heads, or 1; "
            f"got the HND shapes {q}, {k} and {v}"
        )


def _check_is_deterministic(tensors: tuple[Tensor, ...]) -> None:
    """Every forward pass is. The backward pass is torch's, and has a switch of its own."""
    has_backward = any(x.is_cuda and tracing.has_gradient(x) for x in tensors)
    if has_backward and not torch.are_deterministic_algorithms_enabled():
        raise NotImplementedError(
            "deterministic=True with gradients needs torch.use_deterministic_algorithms(True)"
        )
