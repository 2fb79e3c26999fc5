"""Each precision's arithmetic in plain PyTorch: the specification that the kernels are tested on.

The functions take tensors shaped (batch, heads, length, head_dim), check nothing, and return the
output in q's dtype with the float32 log-sum-exp of each row. docs/recipes.md explains the steps.
`query_sample` stands for keys that were quantized before q was known, and may have no rows.

The quantized recipes include the guard: a block of 128 queries in which one fails it is exact.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core import grouping, sparsity
from .._core.masks import Visibility
from .._core.recipes import TILE
from .._core.shapes import repeat_heads
from .._core.types import NO_WINDOW, Options, scale_of
from . import _exp_log, _guard, _operands, _regrouping, _selection
from ._operands import by_query_chunks

__all__ = ["accurate", "exact", "fast", "fast_int8", "guard", "merge", "regroup", "sparse"]


def exact(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
) -> tuple[Tensor, Tensor]:
    """Unquantized attention, computed in float32 or in q's dtype if that is wider."""
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (repeat_heads(x, q).to(wide) for x in (k, v))
    visibility = Visibility(q.shape[-2], k.shape[-2], is_causal, window_size, attn_mask)

    def of_rows(rows: slice) -> tuple[Tensor, Tensor]:
        bias = visibility.bias(rows, q.device, wide)
        hidden = bias.isneginf()
        scores = q[..., rows, :].to(wide) @ keys.mT * scale_of(q, sm_scale)
        scores = (scores + bias).masked_fill(hidden, -math.inf)
        return scores.softmax(-1).masked_fill(hidden, 0) @ values, scores.logsumexp(-1)

    return by_query_chunks(q, k, of_rows)


def accurate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    query_sample: Tensor | None = None,
    qk_dtype: str = "int8",
) -> tuple[Tensor, Tensor]:
    """int8 or E4M3 Q and K, float16 P and V."""
    recipe = {"int8": "accurate", "fp8": "fp8"}[qk_dtype]
    options = Options(is_causal, window_size, sm_scale)
    return run_recipe(recipe, q, k, v, attn_mask, options, query_sample)


def fast(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    query_sample: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """int8 Q and K, E4M3 P and V: precision="fast" on Hopper."""
    options = Options(is_causal, window_size, sm_scale)
    return run_recipe("fast", q, k, v, attn_mask, options, query_sample)


def fast_int8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    query_sample: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """int8 Q and K, unsigned 8-bit P and int8 V: precision="fast" on every other GPU."""
    options = Options(is_causal, window_size, sm_scale)
    return run_recipe("fast_int8", q, k, v, attn_mask, options, query_sample)


def guard(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    recipe: str = "fast",
) -> Tensor:
    """Which queries a quantized recipe cannot serve: bool (batch, heads, queries).

    `recipe` is "fast", "fast_int8", "accurate" or "fp8".
    """
    operands = _operands.of_call(
        recipe, q, k, v, attn_mask, Options(is_causal, window_size, sm_scale)
    )
    return _guard.failures(operands, *by_query_chunks(q, k, operands.attend))


def regroup(
    q: Tensor,
    k: Tensor,
    *,
    attn_mask: Tensor | None = None,
    exact_queries: Sequence[tuple[int, int]] = (),
    exact_keys: Sequence[tuple[int, int]] = (),
    block_queries: int = 128,
) -> tuple[Tensor, Tensor]:
    """The query and the key at each place after regrouping: int32 (batch, heads, length).

    `attn_mask` is the same for every query. The kernels find another order of the same quality.
    """
    sides = grouping.groupings(q, k, attn_mask, exact_queries, exact_keys)
    return _regrouping.regrouped(*sides, block_queries)


def sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool = False,
    sm_scale: float | None = None,
    *,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    recipe: str = "fast",
    topk: sparsity.Share = None,
    cdf: sparsity.Share = None,
    max_error: sparsity.Share = None,
    exact_queries: Sequence[tuple[int, int]] = (),
    exact_keys: Sequence[tuple[int, int]] = (),
    order: tuple[Tensor, Tensor] | None = None,
    blocks: Tensor | None = None,
    block_queries: int = 128,
) -> tuple[Tensor, Tensor, Tensor]:
    """`sparse_sageattn`: the output, the log-sum-exp and the block map. docs/sparse.md explains it.

    `recipe` is "fast", "fast_int8", "accurate", "fp8" or "exact". `order` is a result of `regroup`.
    The map is uint8 (batch, heads, query blocks, key blocks), in that order of tokens: 0 where
    hidden, 1 where estimated and 2 where computed. One given as `blocks` replaces the selection.
    With no `topk`, `cdf` or `max_error` the default budget applies, even to a call or a head that
    would stay dense.
    """
    rule = sparsity.rule_of(topk, cdf, max_error, q)
    selection = sparsity.Selection(*rule, *sparsity.empty_ranking(q, k))
    selection, mask = grouping.arranged(
        q, k, attn_mask, selection, order, exact_queries, exact_keys, block_queries
    )
    options = Options(is_causal, window_size, sm_scale)
    return _selection.run(recipe, q, k, v, mask, options, selection, block_queries, blocks)


def merge(
    outputs: Tensor | Sequence[Tensor] | None, lses: Tensor | Sequence[Tensor]
) -> tuple[Tensor | None, Tensor]:
    """`merge_attention_states`, to the bit: every operation is one rounded float32 step."""
    lses = [lse.masked_fill(lse.isposinf(), -math.inf) for lse in lses]  # both mean no keys
    top = torch.stack(lses).amax(0)
    weights = [_exp_log.exp(lse - top) for lse in lses]
    total = sum(weights[1:], weights[0])
    merged_lse = (top + _exp_log.log(total)).where(top.isfinite(), top)
    if outputs is None:
        return None, merged_lse
    sums = torch.full_like(outputs[0], -0.0, dtype=torch.float32)  # only -0 + x is x for every x
    for out, lse, weight in zip(outputs, lses, weights, strict=True):
        sums = sums.where(
            lse.isneginf()[..., None], sums + (weight / total)[..., None] * out.float()
        )
    return sums.masked_fill(top.isneginf()[..., None], 0).to(outputs[0].dtype), merged_lse


def run_recipe(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    sample: Tensor | None = None,
    tripped: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For the package itself. It marks the heads that trip the guard in `tripped`."""
    is_causal, window, scale = options[:3]
    if name == "exact" or q.numel() == 0 or k.numel() == 0:
        return exact(q, k, v, is_causal, scale, attn_mask=mask, window_size=window)
    operands = _operands.of_call(name, q, k, v, mask, options, sample)
    return _guard.applied(operands, *by_query_chunks(q, k, operands.attend), TILE, tripped)
