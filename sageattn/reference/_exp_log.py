"""exp and log of float32 tensors, with the bits of csrc/common/decode/exp_log.h on any machine."""

import torch
from torch import Tensor

_LOG2_E, _ROUNDING_BIAS = float.fromhex("0x1.715476p0"), float.fromhex("0x1.8p23")
_LN2_HIGH, _LN2_LOW = float.fromhex("0x1.62e4p-1"), float.fromhex("0x1.7f7d1cp-20")
_SQRT_HALF_BITS = 0x3F3504F3


def exp(x: Tensor) -> Tensor:
    """For x <= 0. A result that would be subnormal is 0."""
    biased = x * _LOG2_E + _ROUNDING_BIAS
    octaves = biased - _ROUNDING_BIAS
    r = (x - octaves * _LN2_HIGH) - octaves * _LN2_LOW
    curve = _polynomial(r, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720, 1 / 5040)
    power = ((biased.view(torch.int32) + 127) << 23).view(torch.float32)
    return ((1 + (r + r * r * curve)) * power).masked_fill(x < -87, 0)


def log(x: Tensor) -> Tensor:
    """For finite x >= 1."""
    bits = x.view(torch.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa, octaves = (bits - (exponent << 23)).view(torch.float32), exponent.float()
    s = (mantissa - 1) / (mantissa + 1)
    square = s * s
    odd_terms = s * square * _polynomial(square, 2 / 3, 2 / 5, 2 / 7, 2 / 9)
    return octaves * _LN2_HIGH + ((s + s) + (odd_terms + octaves * _LN2_LOW))


def _polynomial(x: Tensor, constant: float, *higher: float) -> Tensor | float:
    return constant + x * _polynomial(x, *higher) if higher else constant
