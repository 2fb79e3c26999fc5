"""Unquantized attention on HND tensors through torch's own kernels.

It never calls `F.scaled_dot_product_attention`, a name that hosts and `patch_sdpa` rebind.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import reference
from .._core import masks, memory_order, torch_private
from .._core.checks import Mask
from .._core.types import NO_WINDOW, Options, Result, Shape, scale_of
from . import masked_sdpa
from .native import kvcache

_FLASH, _EFFICIENT, _CUDNN = 1, 2, 3  # torch.nn.attention.SDPBackend
_LEAST_SCALE = 2.0**-126


class Layout(NamedTuple):
    is_empty: bool
    is_grouped: bool
    has_aligned_rows: bool  # fused kernels fail on other views, unless they pad them anyway
    out_strides: Shape
    has_plain_mask: bool  # 4-D, with an entry for each key, and nothing in it repeats
    mend_target: str | None  # if a kernel of ours can stand in for `masked_sdpa`


def describe(
    q: Shape, v: Shape, strides: list[Shape], mask: Mask | None, mend_target: str | None
) -> Layout:
    # Padding a head dim of 1 can give channels-last memory, which the kernels then refuse.
    is_padded = bool(q[-1] % 8 or v[-1] % 8) and 1 not in (q[-1], v[-1])
    return Layout(
        is_empty=0 in q or 0 in v,
        is_grouped=q[-3] != v[-3],
        has_aligned_rows=is_padded or all(map(_is_aligned, strides)),
        out_strides=memory_order.output_strides(q, strides[0], v[-1]),
        has_plain_mask=mask is not None and _is_plain(mask, v[-2]),
        mend_target=mend_target,
    )


def _is_aligned(strides: Shape) -> bool:
    return strides[-1] == 1 and math.gcd(*strides[:-1]) % 8 == 0


def _is_plain(mask: Mask, keys: int) -> bool:
    shape, strides = mask.shape, mask.strides
    if len(shape) != 4 or shape[3] != keys or 0 in strides:
        return False
    return _is_aligned(strides) or strides == tuple(math.prod(shape[i + 1 :]) for i in range(4))


def fused_kernel(
    sizes: tuple[Shape, Shape, Shape],
    strides: list[Shape],
    dtype: torch.dtype,
    device: torch.device,
    mask: Mask | None,
    is_causal: bool,
) -> int | None:
    """The SDPBackend that torch fuses such tensors in, if any. Its other path holds every score."""

    def like(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        """torch looks at no stride but the last, so one row of memory will do."""
        row = shape[-1:] if strides[-1:] == (1,) else ()
        return torch.empty(row, dtype=dtype, device=device).expand(shape)

    q, k, v = (like(*each, dtype) for each in zip(sizes, strides, strict=True))
    bias = None if mask is None else torch.atleast_2d(like(mask.shape, mask.strides, mask.dtype))
    is_grouped = q.shape[-3] != k.shape[-3]
    try:
        backend = torch_private.fused_sdp_choice(
            q, k, v, bias, 0.0, is_causal, enable_gqa=is_grouped
        )
    except RuntimeError:  # its other path is switched off too
        return None
    return backend if backend in (_FLASH, _EFFICIENT, _CUDNN) else None


def run(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, layout: Layout
) -> Result:
    """SDPA for inputs that need no gradients, with the log-sum-exp if asked."""
    if torch_private.has_function_mode():
        with torch_private.without_function_hooks():  # a mode could send the call back to the patch
            return run(q, k, v, mask, options, layout)
    if options.is_stand_in:
        out, lse = _without_lse(options.is_causal, options.scale, layout.is_grouped, q, k, v, mask)
    else:
        out, lse = _with_our_meaning(q, k, v, mask, options, layout)
    if out.stride() != layout.out_strides:
        out = memory_order.with_strides(out, layout.out_strides)
    return out, lse if options.with_lse else None


def _with_our_meaning(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, layout: Layout
) -> Result:
    is_causal, window, scale, with_lse = options[:4]
    if layout.is_empty:  # some kernels return None for an empty batch
        return reference.exact(q, k, v, is_causal, scale, attn_mask=mask, window_size=window)
    if not layout.has_aligned_rows or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16:
        q, k, v = (x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    if scale is not None and scale < _LEAST_SCALE:
        q, scale = _with_positive_scale(q, scale)

    kernel = _with_lse if with_lse else _without_lse
    if mask is None and window == NO_WINDOW:
        return kernel(is_causal, scale, layout.is_grouped, q, k, v, None)
    if mask is not None and layout.mend_target:
        bias = _as_bias(mask, q, k, layout.has_plain_mask)
        out, lse = kernel(False, scale, layout.is_grouped, q, k, v, bias)
        kvcache.mend_rows(layout.mend_target, bias, q, k, v, out, lse)
        return out, lse
    mask = None if mask is None else masks.without_repeats(mask)
    on_chunk = partial(kernel, False, scale, layout.is_grouped)
    return masked_sdpa.run(on_chunk, q, k, v, mask, options)


def _as_bias(mask: Tensor, q: Tensor, k: Tensor, is_plain: bool) -> Tensor:
    """4-D and aligned, in q's dtype. A mask that is so already costs nothing."""
    if not is_plain:
        mask = masks.without_repeats(mask)[(None,) * (4 - mask.dim())]
        mask = mask.expand(-1, -1, -1, k.shape[2]).contiguous()
    if mask.dtype == torch.bool:  # 0 and -inf from one kernel, where SDPA would launch three
        return torch.log(mask, out=torch.empty_like(mask, dtype=q.dtype))
    return mask.clone() if mask.data_ptr() % 16 else mask


def run_with_gradients(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    """SDPA in ops that autograd and tracers can follow."""
    (is_causal, window, scale), dropout_p = options[:3], options.dropout_p
    out = memory_order.empty_output(q, v.shape[-1])
    # torch.compile leaves bool() of a symbol a symbol, which SDPA refuses.
    is_grouped = True if q.shape[-3] != k.shape[-3] else False  # noqa: SIM210
    if scale is not None and scale < _LEAST_SCALE and not options.is_stand_in:
        q, scale = _with_positive_scale(q, scale)
    if q.numel() == 0 or k.numel() == 0:
        result = reference.exact(q, k, v, attn_mask=mask)[0]
    elif options.is_stand_in or (mask is None and window == NO_WINDOW):
        result = _without_lse(is_causal, scale, is_grouped, q, k, v, mask, dropout_p)[0]
    else:
        kernel = partial(_without_lse, False, scale, is_grouped, dropout_p=dropout_p)
        result = masked_sdpa.run(kernel, q, k, v, mask, options)[0]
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
) -> Result:
    out = torch_private.sdpa(
        q, k, v, bias, dropout_p, is_causal, scale=scale, enable_gqa=is_grouped
    )
    return out, None


def _with_lse(
    is_causal: bool,
    scale: float | None,
    is_grouped: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
) -> Result:
    """Run the fused kernel that SDPA would, and keep the log-sum-exp that SDPA drops."""
    backend = None
    if q.dim() == 4 and (q.is_cuda or q.is_cpu):
        backend = torch_private.fused_sdp_choice(
            q, k, v, bias, 0.0, is_causal, enable_gqa=is_grouped
        )
    if backend == _CUDNN:
        out, lse, *_ = torch_private.cudnn_attention(
            q, k, v, bias, True, 0.0, is_causal, scale=scale
        )
        return out, lse.squeeze(3) if lse.dim() == 4 else lse
    if backend == _EFFICIENT:
        if k.shape[1] == 1:  # the kernel does not broadcast a single KV head; SDPA expands it
            k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
        if bias is not None:  # as SDPA prepares it for this kernel: aligned rows, and full size
            keys = k.shape[2]
            bias = pad(bias, (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)
        out, lse, *_ = torch_private.efficient_attention(
            q, k, v, bias, True, 0.0, is_causal, scale=scale
        )
        return out, lse[..., : q.shape[-2]].contiguous()
    if backend == _FLASH and q.is_cpu:
        out, lse = torch_private.flash_attention_for_cpu(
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
    out, lse, *_ = torch_private.flash_attention(q, k, v, 0.0, is_causal, scale=scale)
    return out[..., :head_dim] if missing else out, lse
