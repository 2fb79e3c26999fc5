"""The guard, which finds the queries that 8 bits cannot serve. docs/recipes.md explains it."""

import math

import torch
from torch import Tensor

from .._core.masks import has_rows
from .._core.recipes import TILE
from .._core.shapes import repeat_heads
from .._core.types import NO_WINDOW
from . import _rounding
from ._operands import HUGE, Operands, bias_and_peak, by_query_chunks, query_chunks
from ._rounding import in_groups

# As in csrc/abi/recipe.h.
MOST_NOISE, MOST_ROW_NOISE, _NOISE_GROUP, _E4M3_NOISE = 0.066, 0.112, 64, 0.0265
_FEWEST_CHANNELS, FEW_CHANNELS, _LEAST_NARROW_OUTPUT, _LEAST_OUTPUT = 3.4, 9, 1.2, 0.65
_FEWEST_KEYS, _ENOUGH_CHANNELS = 64, 64


def failures(operands: Operands, out: Tensor, lse: Tensor) -> Tensor:
    """Bool (batch, heads, queries), from the quantized results."""
    deviation = _deviation(operands.v, operands.live)
    total = deviation.sum(2)
    # V's variation lies in as many channels as this, if they were equal.
    spread = deviation.square().sum(2) ** 2 / deviation.pow(4).sum(2)
    spread = spread.where(total > _rounding.TINY, deviation.shape[2])
    is_unfit = (spread < _FEWEST_CHANNELS) | ~operands.v.isfinite().flatten(2).all(2)

    of_cancellation = _per_query_head(_LEAST_OUTPUT * total, operands) / _keys(operands).sqrt()
    of_narrowness = (_LEAST_NARROW_OUTPUT * total / spread).where(spread < FEW_CHANNELS, 0)
    of_range = _per_query_head(torch.maximum(_unserved_size(operands), of_narrowness), operands)
    is_small = out.double().abs().sum(3) < torch.maximum(of_range, of_cancellation)
    return _is_noisy(operands) | _per_query_head(is_unfit, operands) | (is_small & ~lse.isneginf())


def applied(
    operands: Operands,
    out: Tensor,
    lse: Tensor,
    block_queries: int,
    tripped: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The results, with exact attention in each block of queries in which one fails.

    It marks the heads that have such a block in `tripped`.
    """
    failed = failures(operands, out, lse)
    if tripped is not None:
        tripped |= failed.any(2)
    if not failed.any():
        return out, lse
    q, k, v = operands.q, *(repeat_heads(x, operands.q) for x in (operands.k, operands.v))
    is_bad, scale = ~v.isfinite(), min(max(operands.scale, -HUGE), HUGE)

    def of_rows(rows: slice) -> tuple[Tensor, Tensor]:
        bias, _ = bias_and_peak(operands.visibility, rows, q.device)
        hidden = bias.isneginf()
        scores = (q[:, :, rows].float() @ k.mT * scale + bias).masked_fill(hidden, -math.inf)
        rows_out = scores.softmax(-1).masked_fill(hidden, 0) @ v.masked_fill(is_bad, 0)
        sees_bad = (~hidden).float() @ is_bad.float() > 0
        return rows_out.masked_fill(sees_bad, math.nan), scores.logsumexp(-1)

    exact_out, exact_lse = by_query_chunks(q, k, of_rows)
    in_block = in_groups(failed, block_queries).any(-1).repeat_interleave(block_queries, 2)
    in_block = in_block[..., : q.shape[2]]
    return exact_out.where(in_block[..., None], out), exact_lse.where(in_block, lse)


def may_cancel(v: Tensor, live: Tensor) -> Tensor:
    """Bool (batch, KV heads): whether a flat query's output would fail, or come close to it.

    v is 0 wherever it is not live.
    """
    keys, least = live.sum(2), 1.1 * _LEAST_OUTPUT * _deviation(v, live).sum(2)
    return v.sum(2, dtype=torch.float32).abs().sum(2) < least * keys.sqrt()


def _keys(operands: Operands) -> Tensor:
    """How many a query sees at most, by the live keys, the window and its row of the mask."""
    q, visibility = operands.q, operands.visibility
    _, _, is_causal, (left, right), mask = visibility
    keys = _per_query_head(operands.live.sum(2).clamp_min(1), operands)
    if min(left, right := 0 if is_causal else right) >= 0:
        keys = keys.clamp_max(max(left + right + 1, _FEWEST_KEYS))
    if mask is None:
        return keys
    is_banded_bias = mask.is_floating_point() and (is_causal or visibility.window != NO_WINDOW)
    if not (has_rows(mask.shape, mask.stride()) or is_banded_bias):
        return keys
    biases = (bias_and_peak(visibility, rows, q.device)[0] for rows in query_chunks(q, operands.k))
    of_rows = torch.cat([(~bias.isneginf()).sum(-1) for bias in biases], -1)
    return torch.minimum(keys, of_rows.clamp_min(_FEWEST_KEYS))


def _is_noisy(operands: Operands) -> Tensor:
    """Whether rounding gives each of a query's scores too large an error."""
    rounded, q_scale = (x.double() for x in operands.rounded_queries(operands.q))
    norm, q_scale, k_norm = rounded.norm(dim=3), q_scale[..., 0], operands.k_norm
    if operands.rounding.scores is _rounding.to_e4m3:
        variance = (norm * k_norm * _E4M3_NOISE) ** 2 * 2 / rounded.shape[3]
    else:
        k_scale = operands.keys.scale.flatten(2).amax(2, keepdim=True).double()
        variance = (k_norm**2 + (norm**2 + operands.rounding.dropped_steps**2) * k_scale**2) / 12
    # Rotating a row whose other half is 0 gives each number twice, and both round the same way.
    live_channels = (_deviation(operands.k, operands.live) > 0).sum(2).clamp_min(1)
    copies = (rounded.shape[3] / live_channels).log2().floor().exp2()
    # And the fewer channels there are, the further a head's error strays from its prediction.
    factor = torch.maximum(copies, _ENOUGH_CHANNELS / live_channels)
    if operands.stored_variance is not None:
        spent = operands.stored_variance.unflatten(1, (factor.shape[1], -1)).amax(2)
        factor = factor / (1 - spent / MOST_NOISE**2).clamp(0, 1)
    variance = variance * _per_query_head(factor, operands) * (q_scale * math.log(2)) ** 2

    excess = in_groups((variance - MOST_NOISE**2) * (norm > 0), _NOISE_GROUP).sum(-1)
    in_noisy_group = (excess > 0).repeat_interleave(_NOISE_GROUP, 2)[..., : norm.shape[2]]
    is_noisy: Tensor = in_noisy_group | ~(variance <= MOST_ROW_NOISE**2)
    return is_noisy


def _unserved_size(operands: Operands) -> Tensor:
    """0, or the size that some row of V needs, given its scales, and lacks."""
    _, channel_scale, row_scale, _ = operands.values
    least = operands.rounding.least_value * channel_scale.double().sum(3)
    if row_scale is not None:
        least = least * row_scale[:, :, 0]
        least = least.masked_fill(row_scale[:, :, 0] > _rounding.MOST_ROW_SCALE, math.inf)
    sizes = operands.v.double().abs().sum(3)
    of_tiles = operands.rounding.least_value_share * in_groups(sizes).sum(3)
    least = torch.fmax(least, of_tiles.repeat_interleave(TILE, 2)[..., : sizes.shape[2]])
    is_short = (sizes < least) & (least > _rounding.TINY) & operands.live
    return least.where(is_short, 0).amax(2)


def _deviation(x: Tensor, live: Tensor) -> Tensor:
    """Each channel's mean distance from its mean, over a sample of the keys."""
    sample = _rounding.sample_keys(x, live).double()
    return (sample - sample.mean(2, keepdim=True)).abs().mean(2)


def _per_query_head(x: Tensor, operands: Operands) -> Tensor:
    return repeat_heads(x[..., None, None], operands.q)[..., 0]
