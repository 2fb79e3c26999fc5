"""Unquantized attention through torch's own kernels.

It calls aten ops, never `F.scaled_dot_product_attention`, which hosts replace with sageattn.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _memory_order, reference

_aten = torch.ops.aten
_sdpa = _aten.scaled_dot_product_attention.default
_FLASH, _EFFICIENT, _CUDNN = 1, 2, 3  # torch.nn.attention.SDPBackend


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    differentiable: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """SDPA on HND tensors, with the log-sum-exp if asked."""
    queries = q
    if q.is_cuda and not torch.compiler.is_compiling():
        queries, k, v = _aligned(q), _aligned(k), _aligned(v)
    if scale is not None and scale < 2**-126:  # fused kernels turn such scales into NaN
        queries, scale = (-queries, -scale) if scale <= -(2**-126) else (queries * 0, 1.0)
    # Fused kernels have no gradient for their log-sum-exp, and some return None for an empty batch.
    if (differentiable and with_lse) or q.numel() == 0 or k.numel() == 0:
        out, lse = reference.exact(queries, k, v, is_causal, scale)
    elif with_lse:
        out, lse = _with_lse(queries, k, v, is_causal, scale)
    else:
        grouped = bool(q.shape[-3] != k.shape[-3])
        out = _sdpa(queries, k, v, None, 0.0, is_causal, scale=scale, enable_gqa=grouped)
    return _memory_order.follow(q, out), lse if with_lse else None


def _aligned(x: Tensor) -> Tensor:
    """x, or a copy if it is a view whose rows torch's fused GPU kernels cannot address."""
    strides = x.stride()
    if strides[-1] == 1 and math.gcd(x.storage_offset(), *strides[:-1]) % 8 == 0:
        return x
    return x if x.shape[-1] % 8 else x.clone(memory_format=torch.contiguous_format)


def _with_lse(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Run the fused kernel that SDPA would, and keep the log-sum-exp that SDPA drops."""
    if not (q.is_cuda or q.is_cpu):
        return reference.exact(q, k, v, is_causal, scale)
    grouped = q.shape[-3] != k.shape[-3]
    backend = torch._fused_sdp_choice(q, k, v, None, 0.0, is_causal, enable_gqa=grouped)
    if backend == _CUDNN:
        out, lse, *_ = torch._scaled_dot_product_cudnn_attention(
            q, k, v, None, True, 0.0, is_causal, scale=scale
        )
    elif backend == _EFFICIENT:
        out, lse, *_ = torch._scaled_dot_product_efficient_attention(
            q, k, v, None, True, 0.0, is_causal, scale=scale
        )
        lse = lse[..., : q.shape[-2]]
    elif backend == _FLASH and q.is_cpu:
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, is_causal, scale=scale
        )
    elif backend == _FLASH:
        out, lse = _flash(q, k, v, is_causal, scale)
    else:
        return reference.exact(q, k, v, is_causal, scale)
    return out, (lse.squeeze(3) if lse.dim() == 4 else lse).float().contiguous()


def _flash(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    head_dim = q.shape[-1]
    if missing := -head_dim % 8:
        q, k, v = (pad(x, (0, missing)) for x in (q, k, v))
    out, lse, *_ = torch._scaled_dot_product_flash_attention(
        q, k, v, 0.0, is_causal, scale=1 / math.sqrt(head_dim) if scale is None else scale
    )
    return out[..., :head_dim] if missing else out, lse
