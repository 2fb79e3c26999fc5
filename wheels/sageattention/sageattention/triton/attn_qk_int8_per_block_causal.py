"""Causal attention on the results of `quant_per_block`."""

import torch
from torch import Tensor

from .._operands import Scales
from ._forward import dense


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Scales,
    k_scale: Scales,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype = torch.float16,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    return dense(True, q, k, v, q_scale, k_scale, tensor_layout, None, output_dtype, return_lse)
