"""The quantizer that goes with the two `attn_qk_int8_per_block` kernels."""

from ..quant import per_block_int8

__all__ = ["per_block_int8"]
