"""Each precision's arithmetic in plain PyTorch: the specification that the kernels are tested on.

The functions take tensors shaped (batch, heads, length, head_dim), check nothing, and return the
output in q's dtype with the float32 log-sum-exp of each row. docs/recipes.md explains the steps.
`query_sample` stands for keys that were quantized before q was known, and may have no rows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _rounding
from ._options import NO_WINDOW, scale_of
from ._visibility import HIDING_DEPTH, Visibility

__all__ = ["accurate", "exact", "fast", "fast_int8"]

_TILE = 128  # keys that share one scale
_HUGE = 2.0**100  # a row's score step saturates here; its softmax is one-hot long before
_BIASED_STEP = 2.0**-14  # in log2 units, of the integers that a biased tile's scores become
_LARGEST_PLAIN_PEAK = 2.0**16  # a larger bias would round away part of the score that it joins
_SCORES_AT_ONCE = 2**24


def exact(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
) -> tuple[Tensor, Tensor]:
    """Unquantized attention, computed in float32 or in q's dtype if that is wider."""
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (_repeat_heads(x, q).to(wide) for x in (k, v))
    visibility = Visibility(q.shape[-2], k.shape[-2], is_causal, window_size, attn_mask)

    def attend(rows: slice) -> tuple[Tensor, Tensor]:
        bias = visibility.bias(rows, q.device, wide)
        hidden = bias.isneginf()
        scores = q[..., rows, :].to(wide) @ keys.mT * scale_of(q, sm_scale)
        scores = (scores + bias).masked_fill(hidden, -math.inf)
        return scores.softmax(-1).masked_fill(hidden, 0) @ values, scores.logsumexp(-1)

    return _by_query_chunks(q, k, attend)


def accurate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    query_sample: Tensor | None = None,
    qk_dtype: str = "int8",
) -> tuple[Tensor, Tensor]:
    """int8 or E4M3 Q and K, float16 P and V."""
    recipe = {"int8": _ACCURATE, "fp8": _ACCURATE._replace(scores=_rounding.to_e4m3)}[qk_dtype]
    return _quantized(recipe, q, k, v, is_causal, sm_scale, attn_mask, window_size, query_sample)


def fast(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    query_sample: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """int8 Q and K, E4M3 P and V: precision="fast" on Hopper."""
    return _quantized(_FAST, q, k, v, is_causal, sm_scale, attn_mask, window_size, query_sample)


def fast_int8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    query_sample: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """int8 Q and K, unsigned 8-bit P and int8 V: precision="fast" on every other GPU."""
    return _quantized(_INT8, q, k, v, is_causal, sm_scale, attn_mask, window_size, query_sample)


class _Recipe(NamedTuple):
    scores: Callable[[Tensor, tuple[int, ...]], tuple[Tensor, Tensor]]  # rounds Q or K
    values: Callable[[Tensor, Tensor], _rounding.Values]  # from V and its live keys
    probabilities: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


_ACCURATE = _Recipe(
    _rounding.to_int8,
    lambda v, _: _rounding.float_values(v, torch.float16, 2.0**15),
    _rounding.float16_exponentials,
)
_FAST = _Recipe(
    partial(_rounding.to_int8, norm_limit=503.5),
    lambda v, _: _rounding.float_values(v, torch.float8_e4m3fn, 448),
    _rounding.e4m3_bytes,
)
_INT8 = _Recipe(_rounding.to_int8, _rounding.int8_values, _rounding.exponentials)


def _quantized(
    recipe: _Recipe,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    sm_scale: float | None,
    mask: Tensor | None,
    window: tuple[int, int],
    sample: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if q.numel() == 0 or k.numel() == 0:
        return exact(q, k, v)
    scale, keys = scale_of(q, sm_scale), k.shape[2]
    visibility = Visibility(q.shape[2], keys, is_causal, window, mask)
    live = _live_keys(q, k, visibility if sample is None else Visibility(1, keys, mask=mask))
    # Strides, and padding at the end, would change the order of a sum.
    q, used = q.contiguous(), max(1, int((live * torch.arange(1, keys + 1, device=q.device)).max()))
    k, v = (x.float().where(live[..., None], 0).contiguous() for x in (k, v))

    query_rows = _rounding.sample_queries(q if sample is None else sample, k.shape[1])
    centre, balance = _rounding.centre_and_balance(query_rows, _rounding.sample_keys(k, live), k)
    centred = _rounding.rotate((k - centre).where(live[..., None], 0) * balance.reciprocal())
    by_tile = _tiles(centred.mT).movedim(2, 4).contiguous()
    k8, k_step = (_repeat_heads(x, q) for x in recipe.scores(by_tile, (3, 4)))
    rotated = _rounding.rotate(q.float() * _repeat_heads(balance, q) * math.copysign(1, scale))
    q8, q_step = recipe.scores(rotated, (3,))
    score_scale = min(abs(scale) * math.log2(math.e) / q8.shape[-1], _HUGE)
    q_step = (q_step * score_scale).clamp_max(_HUGE)

    values = recipe.values(v, live)
    v_rounded = _repeat_heads(values.rounded[:, :, :used].contiguous(), q)
    v_step = _repeat_heads(values.channel_step, q)
    # Centring K lowered each row's scores by a constant, which its log-sum-exp gets back.
    shift = (q.float() * _repeat_heads(centre, q)).sum(-1, keepdim=True) * scale

    def attend(rows: slice) -> tuple[Tensor, Tensor]:
        bias, peak = _bias_and_peak(visibility, rows, q.device)
        bias = _tiles(bias, -math.inf)
        hidden = bias.isneginf()
        scores = (q8[..., rows, :] @ k8.flatten(2, 3).mT).unflatten(-1, (-1, _TILE))
        scores = scores.masked_fill(hidden, -math.inf)
        step, base = q_step[..., rows, :, None] * k_step.transpose(2, 3), torch.zeros(())
        if mask is not None and mask.is_floating_point():
            scores, step, base = _with_bias(scores, step, bias, peak[..., None])
        p, top = recipe.probabilities(scores, step)
        top = (top + base).masked_fill(hidden.all(-1, keepdim=True), -math.inf)
        row_top = top.amax(-2, keepdim=True)
        p = (p * torch.exp2(top - row_top)).masked_fill(hidden, 0).flatten(-2)[..., :used]
        total = p.sum(-1, keepdim=True)
        lse = (row_top[..., 0] + total.log2()) * math.log(2) + shift[..., rows, :] + peak
        lse = lse.masked_fill(total == 0, -math.inf)
        if values.key_step is not None:
            p = _rounding.unsigned_bytes(p * _repeat_heads(values.key_step[..., :used], q))
        return p @ v_rounded / total.where(total != 0, 1) * v_step, lse[..., 0]

    return _by_query_chunks(q, k, attend)


def _bias_and_peak(
    visibility: Visibility, rows: slice, device: torch.device
) -> tuple[Tensor, Tensor]:
    """These rows' bias, with -inf for every spelling of hidden, and each row's largest entry."""
    bias = visibility.bias(rows, device, torch.float32)
    peak = bias.amax(-1, keepdim=True)
    return bias.masked_fill(peak - bias >= HIDING_DEPTH, -math.inf), peak


def _live_keys(q: Tensor, k: Tensor, visibility: Visibility) -> Tensor:
    """(batch, KV heads, keys): whether any query sees a key. The others enter no statistic."""
    live = torch.zeros((*q.shape[:2], k.shape[2]), dtype=torch.bool, device=q.device)
    for rows in _query_chunks(q, k):
        live |= ~_bias_and_peak(visibility, rows, q.device)[0].isneginf().all(-2)
    return torch.unflatten(live, 1, (k.shape[1], -1)).any(2)


def _with_bias(
    scores: Tensor, step: Tensor, bias: Tensor, peak: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """New scores, their step and their base, for the tiles whose bias is not the row's peak."""
    hidden = bias.isneginf()
    is_plain = (hidden | (bias == peak) & (peak.abs() <= _LARGEST_PLAIN_PEAK)).all(-1, keepdim=True)
    biased = (scores * (step * math.log(2)) + bias - peak).masked_fill(hidden, -math.inf)
    top = biased.amax(-1, keepdim=True)
    rounded = ((biased - top) * (math.log2(math.e) / _BIASED_STEP)).round()
    base = (top * math.log2(math.e)).masked_fill(is_plain, 0)
    return scores.where(is_plain, rounded), step.where(is_plain, _BIASED_STEP), base


def _tiles(x: Tensor, padding: float = 0) -> Tensor:
    return torch.unflatten(pad(x, (0, -x.shape[-1] % _TILE), value=padding), -1, (-1, _TILE))


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    dim = q.dim() - 3
    heads, kv_heads = q.shape[dim], x.shape[dim]
    return x if kv_heads == heads else x.repeat_interleave(heads // kv_heads, dim)


def _query_chunks(q: Tensor, k: Tensor) -> list[slice]:
    """Few enough rows at a time to bound the memory."""
    count = max(1, _SCORES_AT_ONCE // max(1, q.shape[:-2].numel() * k.shape[-2]))
    return [slice(first, first + count) for first in range(0, max(q.shape[-2], 1), count)]


def _by_query_chunks(
    q: Tensor, k: Tensor, attend: Callable[[slice], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        outs, lses = zip(*map(attend, _query_chunks(q, k)), strict=True)
    return torch.cat(outs, -2).to(q.dtype), torch.cat(lses, -1).float()
