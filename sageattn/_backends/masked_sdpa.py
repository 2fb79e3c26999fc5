"""Masks and windows for SDPA, as a bias on which all of its kernels agree.

The fused ones differ on a row that sees no key, overflow on entries near the largest float, and
refuse or misread a mask that is misaligned or has another dtype than q. They never meet one here.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.masks import Visibility, narrowed
from .._core.types import NO_WINDOW, Options, Result

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Result]  # q, k, v, bias

_ENTRIES_AT_ONCE = 2**26
_ZERO_KEYS = 8  # one would do, but would misalign the bias's rows
_LARGEST_PLAIN_PEAK = 1024  # beyond it, the entries that count lose no bit when it is subtracted


def run(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> Result:
    """Attention on HND tensors that are not empty, a bounded number of queries at a time."""
    dtype, is_additive = q.dtype, mask is not None and mask.is_floating_point()
    if mask is not None:
        mask = mask[(None,) * (q.dim() - mask.dim())]
        if is_additive and mask.dtype != dtype:  # rounding the bias would change the result
            q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v))
    visibility = Visibility(q.shape[-2], k.shape[-2], options.is_causal, options.window, mask)

    outs, lses = [], []
    for rows, columns in _chunks(visibility):
        bias = _bias(visibility, rows, columns, q)
        chunk = q[..., rows, :], k[..., columns, :], v[..., columns, :]
        out, lse = _run_chunk(kernel, *chunk, bias, is_additive)
        outs.append(out.to(dtype))
        if lse is not None:
            lses.append(lse)
    return outs[0] if len(outs) == 1 else torch.cat(outs, -2), torch.cat(lses, -1) if lses else None


def _is_banded(visibility: Visibility) -> bool:
    return visibility.is_causal or visibility.window != NO_WINDOW


def _chunks(visibility: Visibility) -> list[tuple[slice, slice]]:
    """The queries of each chunk, and the keys that they may see."""
    queries, keys, _, window, mask = visibility
    planes = (1, 1) if mask is None else mask.shape[:-1]
    is_symbolic = torch.compiler.is_dynamo_compiling() or any(
        isinstance(n, torch.SymInt) for n in (queries, keys, *window, *planes)
    )
    if is_symbolic or (planes[-1] == 1 and not _is_banded(visibility)):
        return [(slice(None), slice(None))]
    count = max(1, _ENTRIES_AT_ONCE // (math.prod(planes[:-1]) * keys))
    chunks = [slice(first, first + count) for first in range(0, queries, count)]
    return [(rows, visibility.columns(rows)) for rows in chunks]


def _bias(visibility: Visibility, rows: slice, columns: slice, q: Tensor) -> Tensor:
    """With q's dtype and number of dimensions, and one row if that serves every query."""
    mask = visibility.mask
    if mask is None or _is_banded(visibility):
        bias = visibility.bias(rows, q.device, q.dtype, columns)
        return bias[(None,) * (q.dim() - bias.dim())]
    mask = mask[..., rows, :].expand(*[-1] * (q.dim() - 1), visibility.keys)
    return (
        q.new_zeros(()).where(mask, -math.inf)
        if mask.dtype == torch.bool
        else narrowed(mask, q.dtype)
    )


def _run_chunk(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, is_additive: bool
) -> Result:
    peak = bias.detach().amax(-1, keepdim=True)
    is_empty, shift = peak.isneginf(), None
    if is_additive:
        size = peak.abs()
        shift = peak.where((size > _LARGEST_PLAIN_PEAK) & ~is_empty, 0)
        bias = bias - shift
        if q.dtype != torch.float16:
            # In SDPA's own sum, a bias this large rounds the scores away.
            absorbing = 8 / torch.finfo(torch.promote_types(q.dtype, torch.float32)).eps
            q, bias = q * (size < absorbing), torch.threshold(bias, -absorbing, -math.inf)
    if bias.requires_grad and not q.requires_grad:
        q = q + bias[..., :0].sum()  # or the efficient kernel saves no LSE, and its backward fails

    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, bias)):
        return kernel(q, *_with_zero_keys(k, v, bias, is_empty))
    out, lse = kernel(q, k, v, bias.masked_fill(is_empty, 0).contiguous())
    if lse is not None:
        lse = lse if shift is None else (lse + shift[..., 0]).float()
        lse = lse.masked_fill(is_empty[..., 0], -math.inf)
    return out.masked_fill(is_empty, 0), lse


def _with_zero_keys(
    k: Tensor, v: Tensor, bias: Tensor, is_empty: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """More keys, with values of 0, that only the empty rows see.

    Zeroing the output instead would change the strides of its gradient. torch reuses cuDNN's
    backward plan whatever those are, so this call or the caller's next would get wrong gradients.
    """
    seen = bias.new_zeros(()).where(is_empty, -math.inf).expand(*bias.shape[:-1], _ZERO_KEYS)
    k, v = (pad(x, (0, 0, 0, _ZERO_KEYS)) for x in (k, v))
    return k, v, torch.cat([bias, seen], -1).contiguous()
