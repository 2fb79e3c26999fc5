"""How the recipes round Q, K, V and P. `_operands` puts these steps together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.recipes import SAMPLE, TILE, padded_dim, sampled_ranks

TINY = 2.0**-110  # the smallest magnitude that gets a scale of its own
# Of a row of int8 V. Kernels keep its inverse in float16.
LEAST_ROW_SCALE, MOST_ROW_SCALE = 2.0**-13, 2.0**8
# In 1024ths of a step, for the even keys and the odd ones of each 16 among 64.
_DITHERS = (464, -428), (-304, 340), (208, -172), (-48, 84)


def in_groups(x: Tensor, size: int = TILE, padding: float = 0) -> Tensor:
    """Splits the last dimension."""
    return torch.unflatten(pad(x, (0, -x.shape[-1] % size), value=padding), -1, (-1, size))


def sample_queries(q: Tensor, kv_heads: int) -> Tensor:
    """The query heads that share a KV head take turns in its sample."""
    grouped = torch.unflatten(pad(q, (0, 0, 0, 1)), 1, (kv_heads, -1))  # no rows read as zeros
    head = torch.arange(SAMPLE, device=q.device) % grouped.shape[2]
    return grouped[:, :, head, sampled_ranks(q.shape[2], q.device)].float().nan_to_num(0, 0, 0)


def sample_keys(x: Tensor, live: Tensor) -> Tensor:
    """Rows of K or V. `live` is (batch, heads, keys), and False where no query sees a key."""
    ranks = sampled_ranks(live.sum(-1, keepdim=True), x.device)
    rows = torch.searchsorted(live.cumsum(-1), ranks + 1).clamp_max(x.shape[2] - 1)
    return x.take_along_dim(rows[..., None], 2).nan_to_num(0, 0, 0)


def centre_and_balance(queries: Tensor, keys: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Per channel, from samples: what to subtract from K, and to divide K and multiply Q by."""
    queries, keys = queries / SAMPLE, keys / SAMPLE
    centre = keys.sum(2, keepdim=True)
    q_profile, _ = _profile(queries.abs().sum(2, keepdim=True))
    k_profile, k_size = _profile((keys - centre / SAMPLE).abs().sum(2, keepdim=True))
    # A sample can miss a channel's only large key, which the balance would then amplify.
    reach = k.abs().amax(2, keepdim=True) - centre.abs()
    k_profile = torch.fmax(k_profile, reach / k_size / 12)
    return centre, k_size * (k_profile / q_profile).sqrt()


def _profile(magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """Split channel magnitudes into their shape and their mean. All zeros count as all ones."""
    size = (magnitude / magnitude.shape[-1]).sum(-1, keepdim=True)
    live = size > TINY
    return (magnitude / size).clamp_min(1 / 16).where(live, 1), size.where(live, 1)


def rotate(x: Tensor) -> Tensor:
    """Pad to 64, 128 or 256 channels, flip fixed signs, apply the unnormalised Hadamard matrix.

    The kernels leave the results in another order and with other signs, which no score can show.
    """
    width = padded_dim(x.shape[-1])
    return hadamard(pad(x, (0, width - x.shape[-1])) * channel_signs(width, x.device))


def channel_hashes(width: int, device: torch.device) -> Tensor:
    """32 fixed bits for each channel."""
    mixed = torch.arange(1, width + 1, device=device) * 0x9E3779B1 % 2**32
    return (mixed ^ mixed >> 15) * 0x2C1B3C6D % 2**32


def channel_signs(width: int, device: torch.device) -> Tensor:
    return 1 - 2 * (channel_hashes(width, device) >> 31)


def hadamard(x: Tensor) -> Tensor:
    """Its butterflies go from the lowest bit of a channel's number to the highest."""
    for _ in range(x.shape[-1].bit_length() - 1):
        even, odd = x[..., 0::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x


def to_int8(
    x: Tensor, dims: tuple[int, ...], norm_limit: float = math.inf
) -> tuple[Tensor, Tensor]:
    """Round to integers within +-127 whose rows keep to the norm limit. Returns the step too."""
    row_peak = x.abs().amax(-1, keepdim=True).clamp_min(TINY)
    row_norm = (x / row_peak).norm(dim=-1, keepdim=True) * row_peak
    peak, norm = row_peak.amax(dims, keepdim=True), row_norm.amax(dims, keepdim=True)
    level = (norm_limit * (peak / norm)).floor().clamp_max(127)
    return (x * (level / peak)).round(), peak / level


def to_e4m3(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    peak = x.abs().amax(dims, keepdim=True).clamp_min(TINY)
    return (x * (128 / peak)).to(torch.float8_e4m3fn).float(), peak / 128


class Values(NamedTuple):
    """V is rounded * channel_scale * row_scale + centre. Only int8 V has the last two."""

    rounded: Tensor
    channel_scale: Tensor
    row_scale: Tensor | None = None
    centre: Tensor | None = None


def float_values(v: Tensor, dtype: torch.dtype, limit: float) -> Values:
    peak = v.abs().amax(2, keepdim=True).clamp_min(TINY)
    if dtype == torch.float16:  # a power of two leaves V exact
        peak = (peak.view(torch.int32) & 0x7F800000).view(torch.float32) + 0 * peak
    largest = torch.finfo(dtype).max  # only float32 V could round past it
    # One division, as in the kernels. `limit / peak` would round twice, and turn many ties.
    gain = peak.new_full((), limit) / peak
    return Values((v * gain).clamp(-largest, largest).to(dtype).float(), peak / limit)


def int8_values(v: Tensor, live: Tensor) -> Values:
    """A channel's size is a geometric mean, which an outlier row cannot tilt.

    The weight that rounding takes from P would scale a constant channel, so that one is centred.
    """
    sample = sample_keys(v, live)
    mean, sample = (sample / SAMPLE).sum(2, keepdim=True), sample.abs()
    octaves = sample.log2().where(sample > TINY, math.nan)
    least = (octaves.nanmean((2, 3), keepdim=True) - 2).nan_to_num(128)
    size = torch.fmax(octaves.nanmean(2, keepdim=True), least).exp2()
    peak = v.abs().amax(2, keepdim=True).clamp_min(TINY)
    size = torch.minimum(size, peak) + 0 * peak  # NaN unless V is finite
    centre = mean.where(mean.abs() >= 0.8 * peak, 0)
    v = (v * size.reciprocal() - centre * size.reciprocal()).nan_to_num(0)
    key_peak = v.abs().amax(3, keepdim=True).clamp_min(127 * LEAST_ROW_SCALE)
    return Values((v * (127 / key_peak)).round(), size, key_peak.mT / 127, centre)


def unsigned_bytes(p: Tensor, row_scale: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """P times V's row scales, in 254ths of each step's largest, and P as the denominator sums it.

    Both go by way of float16. The dither keeps equal weights, such as those of padding, from all
    rounding the same way.
    """
    keys = TILE if head_dim <= 128 else TILE // 2
    runs, inverse = in_groups(p * row_scale, keys), in_groups(2**-9 / row_scale, keys)
    step = runs.amax(-1, keepdim=True).clamp_min(TINY) / 254.0625
    cut = ((runs / step).view(torch.int32) & -(2**13)).view(torch.float32)
    rounded = (cut + p.new_tensor(_DITHERS).repeat(keys // 64, 8).flatten() / 1024).round()
    terms = (cut * inverse.clamp_min(2**-17).half()).half().float() * 2**9
    rounded, terms = ((x * step).flatten(-2)[..., : p.shape[-1]] for x in (rounded, terms))
    return rounded, terms


# These three take scores by tile, with -inf where hidden, and the log2 units that one is worth.
# They return P relative to the tile's top score, and that score in log2 units.


def exponentials(scores: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    largest = scores.amax(-1, keepdim=True)
    return torch.exp2((scores - largest) * step), largest * step


def float16_exponentials(scores: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    p, top = exponentials(scores, step)
    return (p * 2**9).half().float() / 2**9, top


def e4m3_bytes(scores: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """An E4M3 byte is nearly 8 * log2(value) + constant, so a score maps to it with no exp."""
    coarse, step = (scores / 256).ceil() - 0.5, step * 256
    largest = coarse.amax(-1, keepdim=True)
    slope = (8 * step).clamp(2.0**-24, 128).half().float()
    byte = (126 - (largest - coarse) * slope).round().nan_to_num(0).clamp_min(0)
    return byte.to(torch.uint8).view(torch.float8_e4m3fn).float() / 448, largest * step
