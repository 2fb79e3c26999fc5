"""The Triton kernels, each with and without a causal mask. Their scores are in base 2."""

import math

import torch
from torch import Tensor

from sageattn import sageattn_varlen

from .._adapters import in_one_dtype, untraced
from .._kernels import launch, with_fp16_values
from .._operands import PER_BLOCK, Scales, Unrounded


def dense(
    is_causal: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: Scales,
    k_scale: Scales,
    tensor_layout: str = "HND",
    *,
    attn_mask: Tensor | None = None,
    output_dtype: torch.dtype = torch.float16,
    return_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    out = q.new_empty(q.shape, dtype=output_dtype)
    lse = launch(
        with_fp16_values,
        (128, 64),
        *(q, k, v, out, q_scale, k_scale),
        mask=attn_mask,
        tensor_layout=tensor_layout,
        is_causal=is_causal,
        granularity=PER_BLOCK,
        sm_scale=math.log(2),
        return_lse=return_lse,
    )
    return out, lse


@untraced
def packed(
    is_causal: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    q_scale: Unrounded,
    k_scale: Unrounded,
    cu_seqlens_q_scale: None,
    cu_seqlens_k_scale: None,
    output_dtype: torch.dtype = torch.float16,
) -> Tensor:
    if not (isinstance(q_scale, Unrounded) and isinstance(k_scale, Unrounded)):
        raise TypeError("q and k must come from sageattention.triton.quant_per_block_varlen")
    sequences, scale = (cu_seqlens_q, cu_seqlens_k, None, None), q_scale.factor * math.log(2)
    out = in_one_dtype(sageattn_varlen, q, k, v, *sequences, is_causal, scale)
    assert isinstance(out, Tensor)
    return out.to(output_dtype)
