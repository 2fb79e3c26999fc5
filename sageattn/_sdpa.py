"""Unquantized attention on HND tensors through torch's own kernels.

It never calls `F.scaled_dot_product_attention`, a name that hosts and `patch_sdpa` rebind.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _masked_sdpa, _memory_order, _visibility, reference
from ._options import NO_WINDOW, Options, scale_of
from ._shapes import Shape

torch_sdpa = torch._C._nn.scaled_dot_product_attention
_FLASH, _EFFICIENT, _CUDNN = 1, 2, 3  # torch.nn.attention.SDPBackend
_LEAST_SCALE = 2.0**-126


class Layout(NamedTuple):
    is_empty: bool
    is_grouped: bool
    has_aligned_rows: bool  # fused kernels fail on other views, unless they pad them anyway
    out_strides: Shape


def describe(q: Shape, v: Shape, strides: list[Shape]) -> Layout:
    aligned = all(each[-1] == 1 and math.gcd(*each[:-1]) % 8 == 0 for each in strides)
    return Layout(
        is_empty=0 in q or 0 in v,
        is_grouped=q[-3] != v[-3],
        has_aligned_rows=aligned or bool(q[-1] % 8 or v[-1] % 8),
        out_strides=_memory_order.output_strides(q, strides[0], v[-1]),
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    with_lse: bool,
    layout: Layout,
) -> tuple[Tensor, Tensor | None]:
    """SDPA for inputs that need no gradients, with the log-sum-exp if asked."""
    is_causal, window, scale = options
    is_empty, is_grouped, has_aligned_rows, out_strides = layout
    if not has_aligned_rows or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    if scale is not None and scale < _LEAST_SCALE:
        q, scale = _with_positive_scale(q, scale)

    lse = None
    if is_empty:  # some kernels return None for an empty batch
        out, lse = reference.exact(q, k, v, is_causal, scale, attn_mask=mask, window_size=window)
    elif mask is not None or window != NO_WINDOW:
        kernel = partial(_with_lse if with_lse else _without_lse, False, scale, is_grouped)
        mask = None if mask is None else _visibility.without_repeats(mask)
        out, lse = _masked_sdpa.attend(kernel, q, k, v, mask, options)
    elif with_lse:
        out, lse = _with_lse(is_causal, scale, is_grouped, q, k, v, None)
    else:
        out = torch_sdpa(q, k, v, None, 0.0, is_causal, scale=scale, enable_gqa=is_grouped)
    if out.stride() != out_strides:
        out = _memory_order.with_strides(out, out_strides)
    return out, lse if with_lse else None


def attend_with_gradients(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, dropout_p: float = 0.0
) -> Tensor:
    """SDPA in ops that autograd and tracers can follow."""
    is_causal, window, scale = options
    out = _memory_order.empty_output(q, v.shape[-1])
    if scale is not None and scale < _LEAST_SCALE:
        q, scale = _with_positive_scale(q, scale)
    # torch.compile leaves bool() of a symbol a symbol, which SDPA refuses.
    is_grouped = True if q.shape[-3] != k.shape[-3] else False  # noqa: SIM210
    if q.numel() == 0 or k.numel() == 0:
        result = reference.exact(q, k, v, attn_mask=mask)[0]
    elif mask is not None or window != NO_WINDOW:
        kernel = partial(_without_lse, False, scale, is_grouped, dropout_p=dropout_p)
        result = _masked_sdpa.attend(kernel, q, k, v, mask, options)[0]
    else:
        result = _without_lse(is_causal, scale, is_grouped, q, k, v, None, dropout_p)[0]
    return out.copy_(result)


def _with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores. Fused kernels multiply masked ones by the scale, and need -inf to stay."""
    return (-q, -scale) if scale <= -_LEAST_SCALE else (q * 0, 1.0)


def _without_lse(
    is_causal: bool,
    scale: float | None,
    is_grouped: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    return torch_sdpa(q, k, v, bias, dropout_p, is_causal, scale=scale, enable_gqa=is_grouped), None


def _with_lse(
    is_causal: bool,
    scale: float | None,
    is_grouped: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Run the fused kernel that SDPA would, and keep the log-sum-exp that SDPA drops."""
    backend = None
    if q.dim() == 4 and (q.is_cuda or q.is_cpu):
        backend = torch._fused_sdp_choice(q, k, v, bias, 0.0, is_causal, enable_gqa=is_grouped)
    if backend == _CUDNN:
        out, lse, *_ = torch._scaled_dot_product_cudnn_attention(
            q, k, v, bias, True, 0.0, is_causal, scale=scale
        )
        return out, lse.squeeze(3) if lse.dim() == 4 else lse
    if backend == _EFFICIENT:
        if bias is not None:  # as SDPA prepares it for this kernel: aligned rows, and full size
            keys = k.shape[2]
            bias = pad(bias, (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)
        out, lse, *_ = torch._scaled_dot_product_efficient_attention(
            q, k, v, bias, True, 0.0, is_causal, scale=scale
        )
        return out, lse[..., : q.shape[-2]].contiguous()
    if backend == _FLASH and q.is_cpu:
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, is_causal, attn_mask=bias, scale=scale
        )
        return out, lse.float().contiguous()
    if backend == _FLASH and bias is None:
        return _flash(q, k, v, is_causal, scale_of(q, scale))
    return reference.exact(q, k, v, is_causal, scale, attn_mask=bias)


def _flash(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    head_dim = q.shape[-1]
    if missing := -head_dim % 8:
        q, k, v = (pad(x, (0, missing)) for x in (q, k, v))
    out, lse, *_ = torch._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)
    return out[..., :head_dim] if missing else out, lse
