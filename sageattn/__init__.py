"""Quantized attention for PyTorch: call `sageattn(q, k, v)` where SDPA was."""

from . import reference
from ._api import explain, sageattn

__all__ = ["explain", "reference", "sageattn"]
__version__ = "0.1.0"
