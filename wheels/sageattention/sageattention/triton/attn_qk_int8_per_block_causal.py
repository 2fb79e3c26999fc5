"""Causal attention on the results of `quant_per_block`."""

from functools import partial

from ._forward import dense

forward = partial(dense, True)
