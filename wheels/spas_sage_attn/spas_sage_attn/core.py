"""SpargeAttn's five functions, with its positional parameters.

`smooth_k` has no effect, since K is always centred.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ._adapters import Result, attend
from ._blocks import PerHead, Rule


def by_cdf(
    name: str, by_either: Callable[..., Result], similarity: float = 0.6, cdf: float = 0.98
) -> Callable[..., Result]:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        smooth_k: bool = True,
        simthreshd1: PerHead = similarity,
        cdfthreshd: PerHead = cdf,
        pvthreshd: PerHead = 50,
        attention_sink: bool = False,
        tensor_layout: str = "HND",
        output_dtype: torch.dtype | None = None,
        return_sparsity: bool = False,
    ) -> Result:
        """Attention over the key blocks that cover `cdfthreshd` of what block means predict."""
        return by_either(
            q, k, v, attn_mask, dropout_p, is_causal, scale, smooth_k, simthreshd1, cdfthreshd,
            None, pvthreshd, attention_sink, tensor_layout, output_dtype, return_sparsity,
        )  # fmt: skip

    function.__name__ = function.__qualname__ = name
    return function


def _by_topk(name: str, has_fp16_values: bool) -> Callable[..., Result]:
    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        smooth_k: bool = True,
        simthreshd1: PerHead = -0.1,
        cdfthreshd: PerHead | None = None,
        topk: PerHead | None = 0.5,
        pvthreshd: PerHead = 50,
        attention_sink: bool = False,
        tensor_layout: str = "HND",
        output_dtype: torch.dtype | None = None,
        return_sparsity: bool = False,
    ) -> Result:
        """Attention over the fraction `topk` of key blocks that block means rank highest."""
        if cdfthreshd is None and topk is None:
            raise TypeError("give cdfthreshd or topk; both are None")
        result: Result = attend(
            q,
            k,
            v,
            Rule(simthreshd1, cdfthreshd, topk, attention_sink),
            has_fp16_values=has_fp16_values,
            output_dtype=output_dtype,
            return_sparsity=return_sparsity,
            attn_mask=attn_mask,
            dropout_p=dropout_p,
            is_causal=is_causal,
            sm_scale=scale,
            tensor_layout=tensor_layout,
        )
        return result

    function.__name__ = function.__qualname__ = name
    return function


spas_sage_attn_meansim_topk_cuda = _by_topk("spas_sage_attn_meansim_topk_cuda", True)
spas_sage2_attn_meansim_topk_cuda = _by_topk("spas_sage2_attn_meansim_topk_cuda", False)
spas_sage_attn_meansim_cuda = by_cdf(
    "spas_sage_attn_meansim_cuda", spas_sage_attn_meansim_topk_cuda
)
spas_sage2_attn_meansim_cuda = by_cdf(
    "spas_sage2_attn_meansim_cuda", spas_sage2_attn_meansim_topk_cuda
)


def block_sparse_sage2_attn_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_id: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    smooth_k: bool = True,
    pvthreshd: PerHead = 50,
    attention_sink: bool = False,
    tensor_layout: str = "HND",
    output_dtype: torch.dtype | None = None,
    return_sparsity: bool = False,
) -> Result:
    """Attention over the blocks where `mask_id` is not 0. Its shape tells their size."""
    if mask_id is not None:
        if not isinstance(mask_id, Tensor):
            raise TypeError(f"mask_id must be a torch.Tensor; got a {type(mask_id).__name__}")
        mask_id = mask_id != 0
        if attention_sink:
            mask_id[..., 0].fill_(True)
    result: Result = attend(
        q,
        k,
        v,
        mask_id,
        has_fp16_values=False,
        output_dtype=output_dtype,
        return_sparsity=return_sparsity,
        dropout_p=dropout_p,
        sm_scale=scale,
        tensor_layout=tensor_layout,
    )
    return result
