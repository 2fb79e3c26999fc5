"""The 8-bit KV cache in plain PyTorch, with the functions of `_backends/native/byte_cache.py`.

Tensors are 4-D and HND. Wherever keys are laid side by side, the last is each sample's newest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core import memory_order
from .._core.byte_cache import HAS_REFUSED, LENGTH, OLDEST, WRITTEN, ByteCache, Verdict, change_of
from .._core.masks import Visibility
from .._core.recipes import sampled_ranks
from .._core.shapes import repeat_heads
from .._core.types import Options, Result, scale_of
from . import _byte_rows
from ._guard import FEW_CHANNELS, MOST_NOISE, MOST_ROW_NOISE
from ._operands import query_chunks

# As in csrc/abi/byte_cache.h.
_MOST_KEY_NOISE, _MOST_KEY_ERROR, _MOST_VALUE_ERROR = 1, 0.08, 0.03
_NORM_OF_ZEROS = 2**-90


def edit(
    cache: ByteCache,
    kind: int,
    k: Tensor | None,
    v: Tensor | None,
    count: int,
    counts: Tensor | None,
) -> None:
    """A sample that the edit does not fit keeps its keys, and is marked."""
    rows, batch = 0 if k is None else k.shape[2], len(cache.occupancy)
    for sample, own in enumerate([count] * batch if counts is None else counts.tolist()):
        occupancy = cache.occupancy[sample]
        try:
            length, written, evicted = change_of(cache, int(occupancy[LENGTH]), kind, own, rows)
        except ValueError:
            occupancy[WRITTEN], occupancy[HAS_REFUSED] = 0, 1
            continue
        occupancy[LENGTH], occupancy[WRITTEN] = length, written
        occupancy[OLDEST] = (occupancy[OLDEST] + evicted) % (cache.capacity - cache.sinks)
        slots = _newest(cache, written)[0][sample]
        for side, x in enumerate(() if k is None or v is None else (k, v)):
            new = x[sample, :, rows - written :]
            stored, scales = _byte_rows.narrowed(new, cache.rows.shape[4], is_value=side == 1)
            cache.rows[side, sample][:, slots] = stored
            cache.scales[sample, :, :, side][:, slots] = scales


def widen(cache: ByteCache, k: Tensor, v: Tensor) -> None:
    """It fills k and v. Rows before a sample's first key become zeros."""
    rows, scales, _ = _gathered(cache, k.shape[2])
    for x, integers, scale in zip((k, v), rows, scales, strict=True):
        _store(x, _byte_rows.rotated_back(integers, scale[..., None], x.shape[3]))


def survey(cache: ByteCache, q: Tensor, v: Tensor, options: Options) -> Tensor:
    """(finding, batch, heads of q), in the order of `Finding`. NaN takes no part. v is widened."""
    slots, is_held = _newest(cache, _longest(cache))
    key_scales, value_scales = _scales_in(cache, slots).where(is_held[:, None], 0).nan_to_num(0)
    lengths = cache.occupancy[:, LENGTH, None].long().clamp(1, v.shape[2])
    largest_key, value_scale = repeat_heads(key_scales, q).amax(2), value_scales.sum(2) / lengths
    queries = q[:, :, sampled_ranks(q.shape[2], q.device)]
    variance = _variances(cache, queries, largest_key, options).nan_to_num(0, 0).mean(2)

    rows = v.shape[2] - lengths + sampled_ranks(lengths, v.device)[:, ::4]
    values = v.take_along_dim(rows[:, None, :, None], 2) / value_scale[..., None, None]
    variances = values.nan_to_num(0, 0, 0).var(2, correction=0)
    spread = variances.sum(2) ** 2 / variances.square().sum(2)
    narrow = (value_scale * (variances.sum(2) / spread).sqrt()).where(spread < FEW_CHANNELS, 0)
    of_values = (repeat_heads(x[..., None], q)[..., 0] for x in (value_scale, narrow))
    return torch.stack([variance, largest_key, *of_values])


def vouch(
    cache: ByteCache,
    q: Tensor,
    options: Options,
    result: Result,
    findings: Tensor,
    counts: Tensor | None,
    verdict: Verdict,
) -> None:
    """Tests the result of a mainloop. `counts` are the keys that a mask shows each query."""
    mean_variance, _, value_scale, narrow = findings[..., None]
    variance = _variances(cache, q, findings[1], options)
    is_noisy = (variance > MOST_ROW_NOISE**2) | (mean_variance > MOST_NOISE**2)
    seen = _seen(cache, q, options, counts)
    if_flat = value_scale / seen.clamp_min(1).sqrt()
    norm = torch.maximum(if_flat * _byte_rows.value_norm(cache.rows.shape[4]), narrow)
    may_see_no_key = (seen <= 0) | (counts is not None)
    _spoil(cache, result, _Noise(is_noisy, variance, norm, may_see_no_key), verdict)


def decode(
    cache: ByteCache,
    q: Tensor,
    options: Options,
    mask: Tensor | None,
    verdict: Verdict,
    _splits: int,
) -> Result:
    """Attention in the stored channels, which tests its own rows."""
    width, columns = cache.rows.shape[4], _longest(cache)
    rows, scales, is_held = _gathered(cache, columns)
    keys, values = (repeat_heads(x, q) for x in rows)
    key_scales, value_scales = (repeat_heads(x, q)[:, :, None] for x in scales)
    shown = is_held[:, None, None]
    if mask is not None:
        shown = shown & pad(mask, (columns - mask.shape[3], 0))
    visibility = Visibility(q.shape[2], columns, False, options.window, shown)
    factor = scale_of(q, options.scale) * _byte_rows.rotated_channels(width)
    queries = _byte_rows.rotated(q, width) * _byte_rows.gains(width, q.device) * factor

    def of_rows(part: slice) -> tuple[Tensor, ...]:
        hidden, own = visibility.bias(part, q.device, torch.float32).isneginf(), queries[:, :, part]
        scores = (own @ keys.mT * key_scales).masked_fill(hidden, -math.inf)
        weights = scores.softmax(3).masked_fill(hidden, 0)
        errors = own.norm(dim=3, keepdim=True) * _byte_rows.STEP_ERROR * key_scales
        errors = errors.masked_fill(hidden, 0)
        variance = (weights * errors.square()).sum(3)
        is_noisy = (variance > MOST_NOISE**2) | (errors.amax(3) > _MOST_KEY_NOISE)
        scaled = (weights * value_scales).masked_fill(hidden, 0)
        # A lower bound on the root of the sum of their squares, of a kind that splits can merge.
        total = scaled.sum(3, keepdim=True)
        root = total[..., 0].sqrt() * (torch.xlogy(scaled / total, scaled).sum(3) / 2).exp()
        return scaled @ values, scores.logsumexp(3), is_noisy, variance, root

    parts = zip(*map(of_rows, query_chunks(q, keys)), strict=True)
    sums, lse, is_noisy, variance, root = (torch.cat(each, 2) for each in parts)
    out = memory_order.empty_output(q, q.shape[3])
    _store(out, _byte_rows.rotated_back(sums, 1, q.shape[3]))
    norm = root * _byte_rows.value_norm(width)
    noise = _Noise(is_noisy & ~lse.isnan(), variance, norm, lse.isneginf())
    _spoil(cache, (out, lse), noise, verdict)
    return out, lse


def _store(out: Tensor, x: Tensor) -> None:
    largest = torch.finfo(out.dtype).max
    out.copy_(x.clamp(-largest, largest))


class _Noise(NamedTuple):
    """Of each row."""

    fails_scores: Tensor
    variance: Tensor  # of its scores
    value_norm: Tensor  # what its output's would be if no values cancelled
    may_see_no_key: Tensor


def _spoil(cache: ByteCache, result: Result, noise: _Noise, verdict: Verdict) -> None:
    """Rows that fail become NaN."""
    (out, lse), (unserved, least_length, most_length) = result, verdict
    of_values = _byte_rows.STEP_ERROR / _byte_rows.VALUE_STEPS / _MOST_VALUE_ERROR
    least_norm = noise.value_norm * (noise.variance / _MOST_KEY_ERROR**2 + of_values**2).sqrt()
    share = (out / least_norm[..., None]).norm(dim=3)
    may_be_zero = noise.may_see_no_key | (noise.value_norm < _NORM_OF_ZEROS)
    cancels = (share < 1) & ~((share == 0) & may_be_zero)
    lengths, has_refused = cache.occupancy[:, LENGTH], cache.occupancy[:, HAS_REFUSED].bool()
    is_unfit = has_refused | (lengths < least_length) | (lengths > most_length)
    fails = noise.fails_scores | cancels | is_unfit[:, None, None]
    out.masked_fill_(fails[..., None], math.nan)
    if lse is not None:
        lse.masked_fill_(fails, math.nan)
    if unserved is not None:
        unserved |= fails.any(2)


def _variances(cache: ByteCache, q: Tensor, key_scale: Tensor, options: Options) -> Tensor:
    """Of each query's score against a key with its head's scale."""
    error = scale_of(q, options.scale) * _byte_rows.rounding_error(cache.rows.shape[4])
    return (q.float() * (error * key_scale[..., None, None])).square().sum(3)


def _seen(cache: ByteCache, q: Tensor, options: Options, counts: Tensor | None) -> Tensor:
    """How many keys each query sees at most."""
    (left, right), lengths = options.window, cache.occupancy[:, LENGTH, None, None].long()
    diagonal = lengths + torch.arange(-q.shape[2], 0, device=q.device)
    first = (diagonal - left).clamp_min(0) if left >= 0 else 0
    in_band = (torch.minimum(diagonal + right + 1, lengths) if right >= 0 else lengths) - first
    return in_band if counts is None else torch.minimum(in_band, counts)


def _longest(cache: ByteCache) -> int:
    return max(1, int(cache.occupancy[:, LENGTH].max()))


def _newest(cache: ByteCache, columns: int) -> tuple[Tensor, Tensor]:
    """(batch, columns): the slots of the newest keys, and whether a sample has so many."""
    lengths, oldest = cache.occupancy[:, LENGTH, None], cache.occupancy[:, OLDEST, None]
    key = lengths + torch.arange(-columns, 0, device=lengths.device)
    in_ring = cache.sinks + (key - cache.sinks + oldest) % (cache.capacity - cache.sinks)
    return key.clamp_min(0).where(key < cache.sinks, in_ring), key >= 0


def _scales_in(cache: ByteCache, slots: Tensor) -> Tensor:
    return cache.scales.take_along_dim(slots[:, None, :, None], 2).movedim(3, 0).float()


def _gathered(cache: ByteCache, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """The integers and the scales of K and V, and which are held. The others' scales are 0."""
    slots, is_held = _newest(cache, columns)
    rows = torch.stack([cache.rows[:, i].index_select(2, own) for i, own in enumerate(slots)], 1)
    return _byte_rows.integers(rows), _scales_in(cache, slots).where(is_held[:, None], 0), is_held
