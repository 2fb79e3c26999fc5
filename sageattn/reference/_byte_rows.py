"""A row of the 8-bit KV cache, to the bit: every operation is one rounded float32 step.

    caller's = signs * Hadamard(gains * scale * integers)

csrc/common/cache/row_share.h gives the reasons for the signs and the gains.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._rounding import TINY, channel_hashes, channel_signs, hadamard

STEP_ERROR = 0.288675  # of rounding to an integer, as a root mean square
VALUE_STEPS = 48  # as in csrc/abi/byte_cache.h
_MEAN_GAIN, _ZERO_BYTE = 17 / 16, 128


def narrowed(x: Tensor, width: int, is_value: bool) -> tuple[Tensor, Tensor]:
    """The bytes of each row, and its bfloat16 scale, which is NaN unless the row is finite."""
    stored = rotated(x, width) / gains(width, x.device)
    peak = stored.abs().amax(-1, keepdim=True)
    if is_value:
        peak = torch.maximum(peak, _size(stored) * (peak.new_tensor(127 / VALUE_STEPS) / width))
    bits = (peak * (1 / 127)).clamp_min(TINY).view(torch.int32)
    scale = ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32).where(peak.isfinite(), math.nan)
    integers = (stored.double() * scale.reciprocal()).round().nan_to_num(0)
    return (integers + _ZERO_BYTE).to(torch.uint8), scale[..., 0].bfloat16()


def integers(rows: Tensor) -> Tensor:
    return rows.float() - _ZERO_BYTE


def rotated(x: Tensor, width: int) -> Tensor:
    """To the stored channels, before their gains."""
    halves = pad(x.float(), (0, width - x.shape[-1])).unflatten(-1, (2, -1, 8))
    in_shares = halves.transpose(-3, -2).flatten(-3)
    return _hadamard_of_blocks(in_shares * channel_signs(width, x.device) / rotated_channels(width))


def rotated_back(stored: Tensor, scale: Tensor | float, head_dim: int) -> Tensor:
    width = stored.shape[-1]
    factors = channel_signs(width, stored.device).float() * scale
    x = _hadamard_of_blocks(stored * gains(width, stored.device)) * factors
    return torch.unflatten(x, -1, (-1, 2, 8)).transpose(-3, -2).flatten(-3)[..., :head_dim]


def rotated_channels(width: int) -> int:
    """Those that one Hadamard matrix mixes."""
    return width & -width


def rounding_error(width: int) -> float:
    """Of one of the caller's channels, as a root mean square, in a row whose scale is 1."""
    return _MEAN_GAIN * STEP_ERROR * math.sqrt(rotated_channels(width))


def value_norm(width: int) -> float:
    """About that of a row of V whose scale is 1."""
    return rounding_error(width) * math.sqrt(width) * VALUE_STEPS / STEP_ERROR


def gains(width: int, device: torch.device) -> Tensor:
    return 1 + (channel_hashes(width, device) >> 12).float() * 2**-23


def _size(x: Tensor) -> Tensor:
    """The sum of magnitudes: of each 16 in turn, and then of those sums in pairs."""
    sums: Tensor = functools.reduce(torch.add, x.abs().unflatten(-1, (-1, 16)).unbind(-1))
    while sums.shape[-1] > 1:
        sums = torch.add(*pad(sums, (0, sums.shape[-1] % 2)).unflatten(-1, (-1, 2)).unbind(-1))
    return sums


def _hadamard_of_blocks(x: Tensor) -> Tensor:
    return hadamard(x.unflatten(-1, (-1, rotated_channels(x.shape[-1])))).flatten(-2)
