"""Each precision's arithmetic in plain PyTorch: the specification that the kernels are tested on.

The functions take tensors shaped (batch, heads, length, head_dim), check nothing, and return the
output in q's dtype with the float32 log-sum-exp of each row. docs/recipes.md explains the steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

__all__ = ["accurate", "exact", "fast", "fast_int8"]

_TILE = 128  # keys that share one int8 scale
_SAMPLE = 256  # rows that the centre and the balance are taken from
_TINY = 2.0**-110  # the smallest magnitude that gets a scale of its own
_HUGE = 2.0**100  # a row's score step saturates here; its softmax is one-hot long before
_SCORES_AT_ONCE = 2**24


def exact(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, sm_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Unquantized attention, computed in float32 or in q's dtype if that is wider."""
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (_repeat_heads(x, q).to(wide) for x in (k, v))

    def attend(rows: slice, visible: Tensor) -> tuple[Tensor, Tensor]:
        scores = q[..., rows, :].to(wide) @ keys.mT * _scale(q, sm_scale)
        scores = scores.masked_fill(~visible, -math.inf)
        return scores.softmax(-1) @ values, scores.logsumexp(-1)

    return _by_query_chunks(q, k, is_causal, attend)


def accurate(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, sm_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """int8 Q and K, float16 P and V."""
    return _quantized(q, k, v, is_causal, _scale(q, sm_scale), _ACCURATE)


def fast(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, sm_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """int8 Q and K, E4M3 P and V: precision="fast" on Hopper."""
    return _quantized(q, k, v, is_causal, _scale(q, sm_scale), _FAST)


def fast_int8(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, sm_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """int8 Q and K, unsigned 8-bit P and int8 V: precision="fast" on every other GPU."""
    return _quantized(q, k, v, is_causal, _scale(q, sm_scale), _FAST_INT8)


class _Values(NamedTuple):
    """V is rounded * channel_step * key_step, and only int8 V has steps for its keys."""

    rounded: Tensor
    channel_step: Tensor
    key_step: Tensor | None = None


class _Recipe(NamedTuple):
    norm_limit: float  # of an int8 row, before rounding
    values: Callable[[Tensor], _Values]
    # (integer scores by tile with -inf where hidden, log2 units per integer)
    # -> (P relative to the tile's top score, that score in log2 units)
    probabilities: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _float_values(v: Tensor, dtype: torch.dtype, limit: float) -> _Values:
    peak = v.abs().amax(2, keepdim=True).clamp_min(_TINY)
    return _Values((v * (limit / peak)).to(dtype).float(), peak / limit)


def _int8_values(v: Tensor) -> _Values:
    """A channel's size is a geometric mean, which an outlier row cannot tilt."""
    sample = v[:, :, _sampled_rows(v)].nan_to_num(0, 0, 0).abs()
    octaves = sample.log2().where(sample > _TINY, math.nan)
    least = (octaves.nanmean((2, 3), keepdim=True) - 2).nan_to_num(128)
    size = torch.fmax(octaves.nanmean(2, keepdim=True), least).exp2()
    peak = v.abs().amax(2, keepdim=True).clamp_min(_TINY)
    size = torch.minimum(size, peak) + 0 * peak  # NaN unless V is finite
    v = (v * size.reciprocal()).nan_to_num(0)
    key_peak = v.abs().amax(3, keepdim=True).clamp_min(2.0**-60)
    return _Values((v * (127 / key_peak)).round(), size, key_peak.mT / 127)


def _unsigned_bytes(p: Tensor) -> Tensor:
    """Round each run of 64 keys to 255ths of its largest entry."""
    runs = torch.unflatten(pad(p, (0, -p.shape[-1] % 64)), -1, (-1, 64))
    unit = runs.amax(-1, keepdim=True).clamp_min(_TINY) / 255
    return ((runs / unit).round() * unit).flatten(-2)[..., : p.shape[-1]]


def _exponentials(scores: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    largest = scores.amax(-1, keepdim=True)
    return torch.exp2((scores - largest) * step), largest * step


def _float16_exponentials(scores: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    p, top = _exponentials(scores, step)
    return (p * 2**9).half().float() / 2**9, top


def _e4m3_bytes(scores: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """An E4M3 byte is nearly 8 * log2(value) + constant, so a score maps to it with no exp."""
    coarse, step = (scores / 256).ceil() - 0.5, step * 256
    largest = coarse.amax(-1, keepdim=True)
    slope = (8 * step).clamp(2.0**-24, 128).half().float()
    byte = (126 - (largest - coarse) * slope).round().nan_to_num(0).clamp_min(0)
    return byte.to(torch.uint8).view(torch.float8_e4m3fn).float() / 448, largest * step


_ACCURATE = _Recipe(
    math.inf, lambda v: _float_values(v, torch.float16, 2.0**15), _float16_exponentials
)
_FAST = _Recipe(503.5, lambda v: _float_values(v, torch.float8_e4m3fn, 448), _e4m3_bytes)
_FAST_INT8 = _Recipe(math.inf, _int8_values, _exponentials)


def _quantized(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float, recipe: _Recipe
) -> tuple[Tensor, Tensor]:
    if q.numel() == 0 or k.numel() == 0:
        return exact(q, k, v, is_causal, scale)
    if is_causal:  # keys that no query sees must enter no statistic
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()  # strides change a sum's order
    keys = k.shape[-2]
    centre, balance = _centre_and_balance(q, k)
    centred = _tiles(_rotate((k.float() - centre) * balance.reciprocal()))
    k8, k_step = (_repeat_heads(x, q) for x in _to_int8(centred, (-2, -1), recipe.norm_limit))
    rotated = _rotate(q.float() * _repeat_heads(balance, q) * math.copysign(1, scale))
    q8, q_step = _to_int8(rotated, (-1,), recipe.norm_limit)
    score_scale = min(abs(scale) * math.log2(math.e) / q8.shape[-1], _HUGE)
    q_step = (q_step * score_scale).clamp_max(_HUGE)

    values = recipe.values(v.float())
    v_rounded, v_step = _repeat_heads(values.rounded, q), _repeat_heads(values.channel_step, q)
    # Centring K lowered each row's scores by a constant, which its log-sum-exp gets back.
    shift = (q.float() * _repeat_heads(centre, q)).sum(-1) * scale

    def attend(rows: slice, visible: Tensor) -> tuple[Tensor, Tensor]:
        scores = q8[..., rows, :] @ k8.flatten(2, 3).mT
        hidden = ~pad(visible, (0, -keys % _TILE)).unflatten(-1, (-1, _TILE))
        scores = scores.unflatten(-1, (-1, _TILE)).masked_fill(hidden, -math.inf)
        p, top = recipe.probabilities(scores, q_step[..., rows, :, None] * k_step.transpose(2, 3))
        top = top.masked_fill(hidden.all(-1, keepdim=True), -math.inf)
        row_top = top.amax(-2, keepdim=True)
        p = (p.masked_fill(hidden, 0) * torch.exp2(top - row_top)).flatten(-2)[..., :keys]
        total = p.sum(-1, keepdim=True)
        lse = (row_top[..., 0] + total.log2())[..., 0] * math.log(2) + shift[..., rows]
        if values.key_step is not None:
            p = _unsigned_bytes(p * _repeat_heads(values.key_step, q))
        return p @ v_rounded / total * v_step, lse

    return _by_query_chunks(q, k, is_causal, attend)


def _centre_and_balance(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Per channel: what to subtract from K, and what to divide K and multiply Q by."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    head = torch.arange(_SAMPLE, device=q.device) % grouped.shape[2]
    queries, keys = grouped[:, :, head, _sampled_rows(q)], k[:, :, _sampled_rows(k)]
    queries, keys = (x.float().nan_to_num(0, 0, 0) / _SAMPLE for x in (queries, keys))
    centre = keys.sum(2, keepdim=True)
    q_profile, _ = _profile(queries.abs().sum(2, keepdim=True))
    k_profile, k_size = _profile((keys - centre / _SAMPLE).abs().sum(2, keepdim=True))
    # A sample can miss a channel's only large key, which the balance would then amplify.
    reach = k.abs().amax(2, keepdim=True).float() - centre.abs()
    k_profile = torch.fmax(k_profile, reach / k_size / 12)
    return centre, k_size * (k_profile / q_profile).sqrt()


def _sampled_rows(x: Tensor) -> Tensor:
    """One row from each 256th of the sequence, at a jittered place."""
    index = torch.arange(_SAMPLE, device=x.device)
    return (index * 256 + (index * 157 + 128) % 256) * x.shape[2] >> 16


def _profile(magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """Split channel magnitudes into their shape and their mean. All zeros count as all ones."""
    size = (magnitude / magnitude.shape[-1]).sum(-1, keepdim=True)
    live = size > _TINY
    return (magnitude / size).clamp_min(1 / 16).where(live, 1), size.where(live, 1)


def _rotate(x: Tensor) -> Tensor:
    """Pad to 64 or 128 channels, flip fixed signs, and apply the unnormalised Hadamard matrix."""
    width = max(64, 1 << (x.shape[-1] - 1).bit_length())
    mixed = torch.arange(1, width + 1, device=x.device) * 0x9E3779B1 % 2**32
    flipped = (mixed ^ mixed >> 15) * 0x2C1B3C6D >> 31 & 1
    x = pad(x, (0, width - x.shape[-1])) * (1 - 2 * flipped)
    for _ in range(width.bit_length() - 1):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x


def _to_int8(x: Tensor, dims: tuple[int, ...], norm_limit: float) -> tuple[Tensor, Tensor]:
    """Round to integers within +-127 whose rows keep to the norm limit. Returns the step too."""
    row_peak = x.abs().amax(-1, keepdim=True).clamp_min(_TINY)
    row_norm = (x / row_peak).norm(dim=-1, keepdim=True) * row_peak
    peak, norm = row_peak.amax(dims, keepdim=True), row_norm.amax(dims, keepdim=True)
    level = (norm_limit * (peak / norm)).floor().clamp_max(127)
    return (x * (level / peak)).round(), peak / level


def _tiles(x: Tensor) -> Tensor:
    return torch.unflatten(pad(x, (0, 0, 0, -x.shape[-2] % _TILE)), -2, (-1, _TILE))


def _repeat_heads(x: Tensor, q: Tensor) -> Tensor:
    dim = q.dim() - 3
    heads, kv_heads = q.shape[dim], x.shape[dim]
    return x if kv_heads == heads else x.repeat_interleave(heads // kv_heads, dim)


def _scale(q: Tensor, sm_scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if sm_scale is None else sm_scale


def _by_query_chunks(
    q: Tensor, k: Tensor, is_causal: bool, attend: Callable[[slice, Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Call attend(rows, visible keys of those rows) on few enough rows to bound the memory."""
    queries, keys = q.shape[-2], k.shape[-2]
    count = max(1, _SCORES_AT_ONCE // max(1, q.shape[:-2].numel() * keys))
    last_key = torch.arange(queries, device=q.device)[:, None] + (0 if is_causal else keys)
    key = torch.arange(keys, device=q.device)
    chunks = [slice(first, first + count) for first in range(0, max(queries, 1), count)]
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        outs, lses = zip(*(attend(rows, key <= last_key[rows]) for rows in chunks), strict=True)
    return torch.cat(outs, -2).to(q.dtype), torch.cat(lses, -1).float()
