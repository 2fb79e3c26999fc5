"""From SpargeAttn's arguments to a call of sageattn."""

from typing import Any

import torch
from torch import Tensor

from sageattn import explain, sparse_sageattn
from sageattn._integrations import compat

from . import _blocks

Result = Tensor | tuple[Tensor, float]


@torch.compiler.disable  # type: ignore[untyped-decorator]  # a sparsity is read on the host
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: _blocks.Rule | Tensor | None,
    *,
    has_fp16_values: bool,
    output_dtype: torch.dtype | None,
    return_sparsity: bool,
    **options: Any,
) -> Result:
    """`pattern` is a rule, a block mask, or None for every block. `options` are `sageattn`'s."""
    q, k, v = in_half(q, k, v)
    options["precision"] = precision_for(q, k, v, has_fp16_values, options)
    if options.get("attn_mask") is not None or 0 in (q.numel(), k.numel()):
        pattern = None  # block means know nothing of a mask, and could keep only hidden blocks

    if pattern is None:
        # Not regrouped, the default call is dense. `sageattn` would obey SAGEATTN_SPARSE.
        out = sparse_sageattn(q, k, v, regroup=False, **options)
        sparsity = torch.zeros(())
    elif isinstance(pattern, Tensor):
        out, density = sparse_sageattn(q, k, v, block_mask=pattern, return_density=True, **options)
        sparsity = 1 - density.mean()
    else:
        queries, keys, _ = compat.regular(q.detach(), k.detach(), v, None, options["tensor_layout"])
        is_causal, scale = options["is_causal"], compat.scale_of(q, options["sm_scale"])
        kept = _blocks.choose(queries, keys, is_causal, scale, pattern)
        out = sparse_sageattn(q, k, v, block_mask=kept, block_size=pattern.block_size, **options)
        reached, _ = _blocks.causal_blocks(queries, keys, pattern.block_size)
        sparsity = 1 - kept.float().mean() / (reached.float().mean() if is_causal else 1)
    out = out.to(output_dtype or out.dtype)
    return (out, float(sparsity)) if return_sparsity else out


def precision_for(
    q: Tensor, k: Tensor, v: Tensor, has_fp16_values: bool, options: dict[str, Any]
) -> str:
    """That of a sparse call with `sageattn`'s options. It also checks the arguments."""
    is_quantized = explain(q, k, v, **options).qk_dtype is not None
    return "accurate" if has_fp16_values and is_quantized else "auto"


def in_half(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In bfloat16 if q is, and else in float16, as SpargeAttn computes."""
    for name, x in zip("qkv", (q, k, v), strict=True):
        compat.check_dense(name, x)
        if not x.is_floating_point():
            raise TypeError(f"{name} must be floating point; got {x.dtype}")
        if x.dim() != 4:
            raise ValueError(f"{name} must be 4-D; got {tuple(x.shape)}")
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float16
    return q.to(dtype), k.to(dtype), v.to(dtype)
