"""A row of the 8-bit KV cache, to the bit: every operation is one rounded float32 step.

    caller's = signs * Hadamard(gains * scale * integers)

csrc/common/cache/row_share.h gives the reasons for the signs and the gains.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._rounding import TINY

STEP_ERROR = 0.288675  # of rounding to an integer, as a root mean square
VALUE_STEPS = 48  # as in csrc/abi/byte_cache.h
_MEAN_GAIN, _ZERO_BYTE, _WORD = 17 / 16, 128, 2**32 - 1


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
    return _hadamard(in_shares * (_signs(width, x.device) / rotated_channels(width)))


def rotated_back(stored: Tensor, scale: Tensor | float, head_dim: int) -> Tensor:
    width = stored.shape[-1]
    factors = _signs(width, stored.device) * scale
    x = _hadamard(stored * gains(width, stored.device)) * factors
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
    return 1 + (_hashes(width, device) >> 12).float() * 2**-23


def _signs(width: int, device: torch.device) -> Tensor:
    return 1 - 2 * (_hashes(width, device) >> 31).float()


def _hashes(width: int, device: torch.device) -> Tensor:
    mixed = torch.arange(1, width + 1, device=device) * 0x9E3779B1 & _WORD
    return (mixed ^ mixed >> 15) * 0x2C1B3C6D & _WORD


def _size(x: Tensor) -> Tensor:
    """The sum of magnitudes: of each 16 in turn, and then of those sums in pairs."""
    sums: Tensor = functools.reduce(torch.add, x.abs().unflatten(-1, (-1, 16)).unbind(-1))
    while sums.shape[-1] > 1:
        sums = torch.add(*pad(sums, (0, sums.shape[-1] % 2)).unflatten(-1, (-1, 2)).unbind(-1))
    return sums


def _hadamard(x: Tensor) -> Tensor:
    for bit in range(rotated_channels(x.shape[-1]).bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x
