"""The roundings of `_rounding`, put together into the attention that `sageattn.reference` runs."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.masks import HIDING_DEPTH, Visibility
from .._core.recipes import TILE
from .._core.shapes import repeat_heads
from .._core.sparsity import POOL
from .._core.types import Options, scale_of
from . import _rounding
from ._rounding import in_groups

HUGE = 2.0**100  # a row's score step saturates here; its softmax is one-hot long before
_BIASED_STEP = 2.0**-14  # in log2 units, of the integers that a biased tile's scores become
_BIASED_RUN = math.log2(math.e) / 128  # the same for E4M3 P
_LARGEST_PLAIN_PEAK = 2.0**16  # a larger bias would round away part of the score that it joins
_SCORES_AT_ONCE = 2**24


class Rounding(NamedTuple):
    scores: Callable[[Tensor, tuple[int, ...]], tuple[Tensor, Tensor]]  # rounds Q or K
    values: Callable[[Tensor, Tensor], _rounding.Values]  # from V and its live keys
    probabilities: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    # For the guard. See csrc/abi/recipe.h.
    least_value: float = 0
    least_value_share: float = 0
    dropped_steps: float = 0


_ACCURATE = Rounding(
    _rounding.to_int8,
    lambda v, _: _rounding.float_values(v, torch.float16, 2.0**15),
    _rounding.float16_exponentials,
    least_value=2,
)
_FAST = Rounding(
    partial(_rounding.to_int8, norm_limit=503.5),
    lambda v, _: _rounding.float_values(v, torch.float8_e4m3fn, 448),
    _rounding.e4m3_bytes,
    least_value=2**-5,
    least_value_share=2.5e-4,
    dropped_steps=256,
)
ROUNDINGS = {  # by the name of their recipe
    "fast": _FAST,
    "fast_int8": Rounding(
        _rounding.to_int8, _rounding.int8_values, _rounding.exponentials, least_value=8
    ),
    "accurate": _ACCURATE,
    # It leaves out that kernels round the sums of each 64 keys, by about 0.03%.
    "accurate_fp16_sums": _ACCURATE._replace(
        values=lambda v, _: _rounding.float_values(v, torch.float16, 8), least_value=2**-11
    ),
    "fp8": _ACCURATE._replace(scores=_rounding.to_e4m3),
    "exact": Rounding(
        lambda x, dims: (x, torch.ones_like(x.amax(dims, keepdim=True))),
        lambda v, _: _rounding.Values(v, torch.ones_like(v[:, :, :1])),
        _rounding.exponentials,
    ),
}


class Keys(NamedTuple):
    """Keys, or pools of them, with their values. Each has the heads of q."""

    rounded: Tensor  # (batch, heads, tiles, TILE, padded head dim)
    scale: Tensor  # of each tile
    values: Tensor  # rounded
    row_scale: Tensor | None  # of int8 values


class Operands:
    """K and V as a recipe rounds them, ready for any rows of q."""

    def __init__(
        self,
        rounding: Rounding,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        visibility: Visibility,
        sample: Tensor | None = None,
        stored_variance: Tensor | None = None,
    ) -> None:
        keys = k.shape[2]
        seen_by = visibility if sample is None else Visibility(1, keys, mask=visibility.mask)
        live = _live_keys(q, k, seen_by)
        # Strides, and padding at the end, would change the order of a sum.
        used = max(1, int((live * torch.arange(1, keys + 1, device=q.device)).max()))
        k, v = (x.float().where(live[..., None], 0).contiguous() for x in (k, v))
        self.q, self.k, self.v, self.live, self.visibility = q.contiguous(), k, v, live, visibility
        self.rounding, self.scale, self.stored_variance = rounding, scale, stored_variance

        queries = _rounding.sample_queries(self.q if sample is None else sample, k.shape[1])
        centre, balance = _rounding.centre_and_balance(queries, _rounding.sample_keys(k, live), k)
        self.centre, self._key_gain = centre, balance.reciprocal()
        rotated = self._rotated(k.where(live[..., None], centre))
        self.k_norm = repeat_heads(rotated.double().norm(dim=3).amax(2)[..., None, None], q)[..., 0]
        self._balance = repeat_heads(balance, q)
        # Centring K lowered each row's scores by a constant, which its log-sum-exp gets back.
        self._shift = (self.q.float() * repeat_heads(centre, q)).sum(-1, keepdim=True) * scale

        self.values = rounding.values(v, live)
        self.keys = self._packed(rotated, self.values, slice(used))

    def _rotated(self, k: Tensor) -> Tensor:
        return _rounding.rotate((k - self.centre) * self._key_gain)

    def _packed(self, rotated: Tensor, values: _rounding.Values, rows: slice) -> Keys:
        by_tile = in_groups(rotated.mT).movedim(2, 4).contiguous()
        of_keys = *self.rounding.scores(by_tile, (3, 4)), values.rounded[:, :, rows].contiguous()
        rounded, scale, of_values = (repeat_heads(x, self.q) for x in of_keys)
        row_scale = values.row_scale
        row_scale = None if row_scale is None else repeat_heads(row_scale[..., rows], self.q)
        return Keys(rounded, scale, of_values, row_scale)

    @cached_property
    def pools(self) -> Keys:
        """The mean of every POOL keys and of their values, in the inputs' type and then rounded.

        A key that is not live counts as the centre. V's channels keep their scales.
        """
        centred = (self.k - self.centre).where(self.live[..., None], 0)
        k, v = (in_groups(in_groups(x.mT).flatten(3), POOL).mean(4).mT for x in (centred, self.v))
        k, v = (x.to(self.q.dtype).float() for x in (k + self.centre, v))
        values = self.rounding.values(torch.cat([self.v, v], 2), pad(self.live, (0, v.shape[2])))
        return self._packed(self._rotated(k), values, slice(self.v.shape[2], None))

    def rounded_queries(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """With the scale that turns their product with K into log2 units."""
        rotated = _rounding.rotate(q.float() * self._balance * math.copysign(1, self.scale))
        rounded, step = self.rounding.scores(rotated, (3,))
        score_scale = min(abs(self.scale) * math.log2(math.e) / rounded.shape[-1], HUGE)
        return rounded, (step * score_scale).clamp_max(HUGE)

    def scores(self, q: Tensor, keys: Keys) -> tuple[Tensor, Tensor]:
        """(batch, heads, rows, tiles, TILE) for these rows, and the log2 units of each."""
        rounded, step = self.rounded_queries(q)
        scores = (rounded @ keys.rounded.flatten(2, 3).mT).unflatten(-1, (-1, TILE))
        return scores, step[..., None] * keys.scale.transpose(2, 3)

    def attend(self, rows: slice, left_out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """These rows' output and log-sum-exp.

        `left_out` is bool (batch, heads, these rows, tiles). Those tiles count as their pools.
        """
        q, mask = self.q[..., rows, :], self.visibility.mask
        bias, peak = bias_and_peak(self.visibility, rows, q.device)
        bias = in_groups(bias, TILE, -math.inf)
        hidden = bias.isneginf() if left_out is None else bias.isneginf() | left_out[..., None]
        scores, step = self.scores(q, self.keys)
        scores, base = scores.masked_fill(hidden, -math.inf), torch.zeros(())
        if mask is not None and mask.is_floating_point():
            dropped = self.rounding.dropped_steps
            scores, step, base = _with_bias(scores, step, bias, peak[..., None], dropped)
        parts = [(self.keys, *self._weights(scores, step, base, hidden))]
        if left_out is not None:
            hidden = ~in_groups(left_out.repeat_interleave(TILE // POOL, -1))
            scores, step = self.scores(q, self.pools)
            scores, base = scores.masked_fill(hidden, -math.inf), torch.tensor(math.log2(POOL))
            parts.append((self.pools, *self._weights(scores, step, base, hidden)))

        row_top = (
            torch.cat([top for _, _, top in parts], -2).amax(-2).nan_to_num(math.nan, neginf=0)
        )
        total = sums = torch.zeros(())
        for keys, p, top in parts:
            p = (p * torch.exp2(top - row_top[..., None])).flatten(-2)[..., : keys.values.shape[2]]
            terms = p
            if keys.row_scale is not None:
                p, terms = _rounding.unsigned_bytes(p, keys.row_scale, q.shape[3])
            total, sums = total + terms.sum(-1, keepdim=True), sums + p @ keys.values
        lse = (row_top + total.log2()) * math.log(2) + self._shift[..., rows, :] + peak
        is_empty, (_, channel_scale, _, centre) = total == 0, self.values
        out = sums / total.masked_fill(is_empty, 1) * repeat_heads(channel_scale, q)
        if centre is not None:
            out = out + ~is_empty * repeat_heads(centre, q)
        return out, lse.masked_fill(is_empty, -math.inf)[..., 0]

    def _weights(
        self, scores: Tensor, step: Tensor, base: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """P relative to each tile's top score, and that score in log2 units."""
        p, top = self.rounding.probabilities(scores, step)
        top = (top + base).masked_fill(hidden.all(-1, keepdim=True), -math.inf)
        return p.masked_fill(hidden, 0), top


def of_call(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    sample: Tensor | None = None,
) -> Operands:
    visibility = Visibility(q.shape[2], k.shape[2], options.is_causal, options.window, mask)
    scale, stored_variance = scale_of(q, options.scale), options.stored_variance
    return Operands(ROUNDINGS[name], q, k, v, scale, visibility, sample, stored_variance)


def bias_and_peak(
    visibility: Visibility, rows: slice, device: torch.device
) -> tuple[Tensor, Tensor]:
    """These rows' bias, with -inf for every spelling of hidden, and each row's largest entry."""
    bias = visibility.bias(rows, device, torch.float32)
    peak = bias.amax(-1, keepdim=True)
    return bias.masked_fill(peak - bias >= HIDING_DEPTH, -math.inf), peak


def is_unbiased(bias: Tensor, peak: Tensor) -> Tensor:
    return (bias == peak) & (peak.abs() <= _LARGEST_PLAIN_PEAK)


def _live_keys(q: Tensor, k: Tensor, visibility: Visibility) -> Tensor:
    """(batch, KV heads, keys): whether any query sees a key. The others enter no statistic."""
    live = torch.zeros((*q.shape[:2], k.shape[2]), dtype=torch.bool, device=q.device)
    for rows in query_chunks(q, k):
        live |= ~bias_and_peak(visibility, rows, q.device)[0].isneginf().all(-2)
    return torch.unflatten(live, 1, (k.shape[1], -1)).any(2)


def _with_bias(
    scores: Tensor, step: Tensor, bias: Tensor, peak: Tensor, dropped_steps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """New scores, their step and their base, for the tiles whose bias is not the row's peak."""
    hidden = bias.isneginf()
    is_plain = (hidden | is_unbiased(bias, peak)).all(-1, keepdim=True)
    biased = (scores * (step * math.log(2)) + bias - peak).masked_fill(hidden, -math.inf)
    top = biased.amax(-1, keepdim=True)
    # A recipe that drops steps gets whole runs of them, and reads each run's middle.
    run, run_size = (dropped_steps, _BIASED_RUN) if dropped_steps else (1, _BIASED_STEP)
    rounded = ((biased - top) * (math.log2(math.e) / run_size)).round() * run
    base = (top * math.log2(math.e) + bool(dropped_steps) * run_size / 2).masked_fill(is_plain, 0)
    return scores.where(is_plain, rounded), step.where(is_plain, run_size / run), base


def query_chunks(q: Tensor, k: Tensor) -> list[slice]:
    """Few enough rows at a time to bound the memory."""
    count = max(1, _SCORES_AT_ONCE // max(1, q.shape[:-2].numel() * k.shape[-2]))
    return [slice(first, first + count) for first in range(0, max(q.shape[-2], 1), count)]


def by_query_chunks(
    q: Tensor, k: Tensor, attend: Callable[[slice], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        outs, lses = zip(*map(attend, query_chunks(q, k)), strict=True)
    return torch.cat(outs, -2).to(q.dtype), torch.cat(lses, -1).float()
