"""The 8-bit KV cache in plain PyTorch, with the functions of `_backends/native/byte_cache.py`.

Tensors are 4-D and HND. Wherever keys are laid side by side, the last is each sample's newest.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core import memory_order
from .._core.byte_cache import HAS_REFUSED, LENGTH, OLDEST, WRITTEN, ByteCache, change_of
from .._core.masks import Visibility
from .._core.recipes import sampled_ranks
from .._core.shapes import repeat_heads
from .._core.types import Options, Result, scale_of
from . import _byte_rows
from ._guard import MOST_NOISE, MOST_ROW_NOISE
from ._operands import query_chunks

_MOST_KEY_NOISE, _MOST_VALUE_ERROR = 1, 0.03  # as in csrc/abi/byte_cache.h
_MEAN_OVER_RMS = 0.8  # of a Gaussian's magnitude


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
        if k is not None and v is not None:
            new = torch.stack([k[sample], v[sample]])[:, :, rows - written :]
            stored, scales = _byte_rows.narrowed(new, cache.rows.shape[4])
            slots = _newest(cache, written)[0][sample]
            cache.rows[:, sample][:, :, slots] = stored
            cache.scales[sample][:, slots] = scales.movedim(0, 2)


def widen(cache: ByteCache, k: Tensor, v: Tensor) -> None:
    """It fills k and v. Rows before a sample's first key become zeros."""
    rows, scales, _ = _gathered(cache, k.shape[2])
    largest = torch.finfo(k.dtype).max
    for x, integers, scale in zip((k, v), rows, scales, strict=True):
        wide = _byte_rows.rotated_back(integers, scale[..., None], x.shape[3])
        x.copy_(wide.clamp(-largest, largest))


def survey(cache: ByteCache, q: Tensor, options: Options) -> Tensor:
    """(finding, batch, heads of q), in the order of `Finding`. NaN takes no part."""
    slots, is_held = _newest(cache, _longest(cache))
    scales = _scales_in(cache, slots).where(is_held[:, None], math.nan)
    key_scales, value_scales = (repeat_heads(x, q) for x in scales)
    largest_key, inverses = (
        key_scales.nan_to_num(0).amax(2),
        value_scales.reciprocal().nan_to_num(0),
    )
    sample = q[:, :, sampled_ranks(q.shape[2], q.device)]
    variance = _variances(cache, sample, largest_key, options).nan_to_num(0, 0).mean(2)
    least = torch.stack([inverses.amax(2), inverses.norm(dim=2)]).reciprocal().nan_to_num(0, 0)
    return torch.stack([variance, largest_key, *least])


def vouch(
    cache: ByteCache,
    q: Tensor,
    options: Options,
    result: Result,
    findings: Tensor,
    counts: Tensor | None,
    unserved: Tensor | None,
) -> None:
    """Tests the result of a mainloop. Rows that fail become NaN, and their heads are marked."""
    mean_variance, _, least, least_mean = findings[..., None]
    is_noisy = _variances(cache, q, findings[1], options) > MOST_ROW_NOISE**2
    value_scale = torch.maximum(least_mean, least / _seen(cache, q, options, counts).sqrt())
    _spoil(cache, result, is_noisy | (mean_variance > MOST_NOISE**2), value_scale, unserved)


def decode(
    cache: ByteCache,
    q: Tensor,
    options: Options,
    mask: Tensor | None,
    counts: Tensor | None,
    unserved: Tensor | None,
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
        is_noisy = (weights * errors.square()).sum(3) > MOST_NOISE**2
        scaled = (weights * value_scales).masked_fill(hidden, 0)
        is_noisy |= errors.amax(3) > _MOST_KEY_NOISE
        return scaled @ values, scores.logsumexp(3), is_noisy, scaled.sum(3)

    parts = zip(*map(of_rows, query_chunks(q, keys)), strict=True)
    sums, lse, is_noisy, mean_scale = (torch.cat(each, 2) for each in parts)
    out = memory_order.empty_output(q, q.shape[3])
    out.copy_(_byte_rows.rotated_back(sums, 1, q.shape[3]))
    value_scale = mean_scale / _seen(cache, q, options, counts).sqrt()
    _spoil(cache, (out, lse), is_noisy & ~lse.isnan(), value_scale, unserved)
    return out, lse


def _spoil(
    cache: ByteCache, result: Result, is_noisy: Tensor, value_scale: Tensor, unserved: Tensor | None
) -> None:
    """An output's rounding error is at least that of one row whose scale is `value_scale`."""
    out, lse = result
    error = _MEAN_OVER_RMS * out.shape[3] * _byte_rows.rounding_error(cache.rows.shape[4])
    size = out.float().abs().sum(3)  # 0 if the row saw no key
    fails = is_noisy | ((size > 0) & (error * value_scale > _MOST_VALUE_ERROR * size))
    fails |= cache.occupancy[:, HAS_REFUSED, None, None].bool()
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
    """How many keys each query sees at most, and at least 1."""
    (left, right), lengths = options.window, cache.occupancy[:, LENGTH, None, None].long()
    diagonal = lengths + torch.arange(-q.shape[2], 0, device=q.device)
    first = (diagonal - left).clamp_min(0) if left >= 0 else 0
    in_band = (torch.minimum(diagonal + right + 1, lengths) if right >= 0 else lengths) - first
    return (in_band if counts is None else torch.minimum(in_band, counts)).clamp_min(1)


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
