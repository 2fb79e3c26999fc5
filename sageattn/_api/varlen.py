"""`sageattn_varlen`: the arguments of a packed batch."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.types import NO_WINDOW
from .._ops import varlen
from .keywords import translate


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    return_lse: bool = False,
    window_size: tuple[int, int] | None = NO_WINDOW,
    precision: str = "auto",
    qk_dtype: str = "int8",
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several sequences that lie end to end.

    Args:
        q, k, v: (tokens, heads, head_dim). k and v may have fewer heads than q.
        cu_seqlens_q, cu_seqlens_k: int32 or int64 offsets, one more than there are sequences.
            An offset counts as at least the one before it and at most the number of tokens.
        max_seqlen_q, max_seqlen_k, smooth_k: hints, with no bearing on the result.
        return_lse: also return the float32 log-sum-exp, as (heads, tokens).

    The other arguments are `sageattn`'s, and apply to each sequence. A query outside every
    sequence, or in one with no keys, gives 0 and a log-sum-exp of -inf.
    """
    options = checks.options(
        "NHD", is_causal, sm_scale, return_lse, window_size, precision, qk_dtype
    )
    q, k, v, _ = checks.inputs(q, k, v, None)
    if keywords:  # first, because a feature that we lack may give k and v another shape
        options, causal = translate(keywords, (q, k, v), "NHD", options)
        if causal:  # the lengths are on the GPU, so it keeps FlashAttention's meaning
            options = options._replace(window=(options.window[0], 0))
    _check_tensors(q, k, v)
    _check_offsets(cu_seqlens_q, cu_seqlens_k, q.device)
    for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if not (hint is None or isinstance(hint, Tensor) or checks.is_integer(hint)):
            raise TypeError(f"{name} must be an integer; got a {type(hint).__name__}")
    out, *lse = varlen.run(q, k, v, cu_seqlens_q, cu_seqlens_k, options)
    return (out, lse[0]) if lse else out


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dim() == k.dim() == v.dim() == 3 or not q.shape[1] >= k.shape[1] == v.shape[1]:
        raise ValueError(
            "q, k and v must be (tokens, heads, head_dim), and k and v must have the same heads, "
            f"at most q's; got q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        )


def _check_offsets(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, device: torch.device) -> None:
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        checks.check_indices(name, offsets)
        if offsets.device != device and not offsets.is_cpu:
            raise ValueError(f"{name} must be on {device} or the CPU; got {offsets.device}")
        if offsets.dim() != 1 or offsets.numel() == 0:
            raise ValueError(
                f"{name} must be 1-D, with at least one offset; got {tuple(offsets.shape)}"
            )
    if cu_seqlens_q.numel() != cu_seqlens_k.numel():
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must have the same length; "
            f"got {cu_seqlens_q.numel()} and {cu_seqlens_k.numel()}"
        )
