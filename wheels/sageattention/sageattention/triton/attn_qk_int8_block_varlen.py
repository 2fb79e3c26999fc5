"""Attention on the results of `quant_per_block_varlen`."""

from functools import partial

from ._forward import packed

forward = partial(packed, False)
