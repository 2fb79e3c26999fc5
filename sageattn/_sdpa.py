"""Unquantized attention on HND tensors through torch's own kernels.

It never calls `F.scaled_dot_product_attention`, a name that hosts and `patch_sdpa` rebind.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _decode_ops, _masked_sdpa, _memory_order, _visibility, reference
from ._checks import Mask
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
    has_plain_mask: bool  # 4-D, with an entry for each key, and nothing in it repeats
    is_stand_in: bool
    mend_target: str | None = None  # if a kernel of ours can stand in for `_masked_sdpa`


def describe(
    q: Shape, v: Shape, strides: list[Shape], mask: Mask | None, is_stand_in: bool
) -> Layout:
    # Padding a head dim of 1 can give channels-last memory, which the kernels then refuse.
    is_padded = bool(q[-1] % 8 or v[-1] % 8) and 1 not in (q[-1], v[-1])
    return Layout(
        is_empty=0 in q or 0 in v,
        is_grouped=q[-3] != v[-3],
        has_aligned_rows=is_padded or all(map(_is_aligned, strides)),
        out_strides=_memory_order.output_strides(q, strides[0], v[-1]),
        has_plain_mask=mask is not None and _is_plain(mask, v[-2]),
        is_stand_in=is_stand_in,
    )


def _is_aligned(strides: Shape) -> bool:
    return strides[-1] == 1 and math.gcd(*strides[:-1]) % 8 == 0


def _is_plain(mask: Mask, keys: int) -> bool:
    shape, strides = mask.shape, mask.strides
    if len(shape) != 4 or shape[3] != keys or 0 in strides:
        return False
    return _is_aligned(strides) or strides == tuple(math.prod(shape[i + 1 :]) for i in range(4))


def enabled_kernels() -> tuple[bool, ...]:
    """The switches that `fuses` depends on, which torch.nn.attention.sdpa_kernel sets."""
    get = torch._C
    return (
        get._get_flash_sdp_enabled(),
        get._get_mem_efficient_sdp_enabled(),
        get._get_cudnn_sdp_enabled(),
    )


def fuses(
    shapes: tuple[Shape, Shape, Shape],
    strides: list[Shape],
    dtype: torch.dtype,
    device: torch.device,
    mask: Mask | None,
    is_causal: bool,
) -> bool:
    """Whether torch has a fused kernel for such tensors. Its other path holds every score."""

    def like(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        """torch looks at no stride but the last, so one row of memory will do."""
        row = shape[-1:] if strides[-1:] == (1,) else ()
        return torch.empty(row, dtype=dtype, device=device).expand(shape)

    q, k, v = (like(*each, dtype) for each in zip(shapes, strides, strict=True))
    bias = None if mask is None else torch.atleast_2d(like(mask.shape, mask.strides, mask.dtype))
    is_grouped = q.shape[-3] != k.shape[-3]
    try:
        backend = torch._fused_sdp_choice(q, k, v, bias, 0.0, is_causal, enable_gqa=is_grouped)
    except RuntimeError:  # its other path is switched off too
        return False
    return backend in (_FLASH, _EFFICIENT, _CUDNN)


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
    if layout.is_stand_in:
        out, lse = attend_as_torch(q, k, v, mask, options), None
    else:
        out, lse = _attend_as_sageattn(q, k, v, mask, options, with_lse, layout)
    if out.stride() != layout.out_strides:
        out = _memory_order.with_strides(out, layout.out_strides)
    return out, lse if with_lse else None


def attend_as_torch(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Tensor:
    is_causal, _, scale = options
    return _without_lse(is_causal, scale, _is_grouped(q, k), q, k, v, mask)[0]


def _attend_as_sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    with_lse: bool,
    layout: Layout,
) -> tuple[Tensor, Tensor | None]:
    is_causal, window, scale = options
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
        _decode_ops.mend_rows(layout.mend_target, bias, v, out, lse)
        return out, lse
    mask = None if mask is None else _visibility.without_repeats(mask)
    on_chunk = partial(kernel, False, scale, layout.is_grouped)
    return _masked_sdpa.attend(on_chunk, q, k, v, mask, options)


def _as_bias(mask: Tensor, q: Tensor, k: Tensor, is_plain: bool) -> Tensor:
    """4-D and aligned, in q's dtype. A mask that is so already costs nothing."""
    if not is_plain:
        mask = _visibility.without_repeats(mask)[(None,) * (4 - mask.dim())]
        mask = mask.expand(-1, -1, -1, k.shape[2]).contiguous()
    if mask.dtype == torch.bool:  # 0 and -inf from one kernel, where SDPA would launch three
        return torch.log(mask, out=torch.empty_like(mask, dtype=q.dtype))
    return mask.clone() if mask.data_ptr() % 16 else mask


def attend_with_gradients(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, dropout_p: float = 0.0
) -> Tensor:
    """SDPA in ops that autograd and tracers can follow."""
    is_causal, window, scale = options
    out = _memory_order.empty_output(q, v.shape[-1])
    if scale is not None and scale < _LEAST_SCALE:
        q, scale = _with_positive_scale(q, scale)
    is_grouped = _is_grouped(q, k)
    if q.numel() == 0 or k.numel() == 0:
        result = reference.exact(q, k, v, attn_mask=mask)[0]
    elif mask is not None or window != NO_WINDOW:
        kernel = partial(_without_lse, False, scale, is_grouped, dropout_p=dropout_p)
        result = _masked_sdpa.attend(kernel, q, k, v, mask, options)[0]
    else:
        result = _without_lse(is_causal, scale, is_grouped, q, k, v, None, dropout_p)[0]
    return out.copy_(result)


def _is_grouped(q: Tensor, k: Tensor) -> bool:
    # torch.compile leaves bool() of a symbol a symbol, which SDPA refuses.
    return True if q.shape[-3] != k.shape[-3] else False  # noqa: SIM210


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
        if k.shape[1] == 1:  # the kernel does not broadcast a single KV head; SDPA expands it
            k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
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
