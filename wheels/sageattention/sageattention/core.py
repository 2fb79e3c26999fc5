"""SageAttention 2.2's six functions, with its parameters in its order.

A name only chooses between 8-bit and float16 PV. Its hints have no effect, and other keywords are
sageattn's, though the fp16 names take no `precision` or `qk_dtype`. Hosts inspect these signatures
for `attn_mask`, so they must stay plain functions.

Hosts also import the original's private names from here.
"""
# ruff: noqa: F401

from typing import Any

import torch
from torch import Tensor

from sageattn import sageattn as _attention
from sageattn import sageattn_varlen as _packed_attention
from sageattn._integrations.compat import architecture_of, with_fp16_values

from . import sm80_compile, sm89_compile, sm90_compile
from ._adapters import Result, in_one_dtype
from .quant import per_block_int8 as per_block_int8_cuda
from .quant import per_channel_fp8, sub_mean
from .quant import per_warp_int8 as per_warp_int8_cuda
from .triton.attn_qk_int8_per_block import forward as attn_false
from .triton.attn_qk_int8_per_block_causal import forward as attn_true
from .triton.quant_per_block import per_block_int8 as per_block_int8_triton
from .triton.quant_per_thread import per_thread_int8 as per_thread_int8_triton

_qattn_sm80, _qattn_sm89, _qattn_sm90 = sm80_compile, sm89_compile, sm90_compile


def get_cuda_arch_versions() -> list[str]:
    """The true architecture of each GPU, such as "sm89" or "gfx1201"."""
    return [architecture_of(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """`sageattn.sageattn`, which here also takes q, k and v of unlike dtypes."""
    options = tensor_layout, is_causal, sm_scale, return_lse
    return in_one_dtype(_attention, q, k, v, *options, attn_mask=attn_mask, **kwargs)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Result:
    """`sageattn.sageattn_varlen`, which here also takes q, k and v of unlike dtypes."""
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return in_one_dtype(_packed_attention, q, k, v, *sequences, is_causal, sm_scale, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """`sageattn`, on any GPU."""
    options = tensor_layout, is_causal, sm_scale, return_lse
    return sageattn(q, k, v, *options, attn_mask=attn_mask, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """`sageattn`, on any GPU."""
    options = tensor_layout, is_causal, sm_scale, return_lse
    return sageattn(q, k, v, *options, attn_mask=attn_mask, **kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """`sageattn` with float16 PV wherever it quantizes."""
    options = tensor_layout, is_causal, sm_scale, return_lse
    return in_one_dtype(with_fp16_values, q, k, v, attn_mask, *options, **kwargs)


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Result:
    """`sageattn` with float16 PV wherever it quantizes. It needs no Triton."""
    options = tensor_layout, is_causal, sm_scale, return_lse
    return in_one_dtype(with_fp16_values, q, k, v, attn_mask, *options, **kwargs)
