"""`sparse_sageattn`, and the errors of the arguments that only it has."""

from typing import Any

from torch import Tensor

from .._core import checks, masks, shapes, sparsity
from .._core.grouping import Ranges
from .._core.sparsity import Share
from .._core.types import NO_WINDOW
from .._ops import sparse
from .block_mask import checked as checked_block_mask
from .keywords import for_dense


class TokenOrder:
    """How one call regrouped its tokens. Pass it as `regroup` to calls of the same shape."""

    def __init__(self, queries: Tensor, keys: Tensor, regroup: bool | None) -> None:
        # A call that did not regroup returns the tokens as they were. `regroup` tells them apart.
        self._queries, self._keys, self._regroup = queries, keys, regroup


def sparse_sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    topk: Share = None,
    cdf: Share = None,
    regroup: bool | TokenOrder | None = None,
    exact_queries: Ranges | None = None,
    exact_keys: Ranges | None = None,
    block_mask: Tensor | None = None,
    block_size: int | tuple[int, int] | None = None,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    attn_mask: Tensor | None = None,
    window_size: tuple[int, int] | None = NO_WINDOW,
    precision: str = "auto",
    qk_dtype: str = "int8",
    return_lse: bool = False,
    return_density: bool = False,
    return_order: bool = False,
    **keywords: Any,
) -> Any:
    """`sageattn` on the blocks of keys that matter most, with an estimate of the others.

    Args:
        q, k, v: 4-D, and otherwise as for `sageattn`, like every argument not listed here.
        topk: the fraction of key blocks to compute: a number, or one for each head of q.
        cdf: the share of the predicted attention to cover, likewise. With both, both are met.
            With neither, a cautious rule leaves out only blocks that get almost no attention,
            and none unless the tokens are regrouped.
        regroup: whether to put similar tokens in the same block first; by default, in long calls
            that allow it. An order from `return_order` is used again, which saves finding one.
        exact_queries, exact_keys: (start, stop) ranges of tokens, such as text, that are never
            estimated.
        block_mask: bool (batch, heads, query blocks, key blocks), in place of all the above. The
            result is that of attention under this mask, and nothing is estimated.
        block_size: (queries, keys) of its blocks, each 64 or 128. By default its shape tells.
        return_density: also return the fraction of blocks computed, as float32 (batch, heads).
        return_order: also return the order of the tokens, as an opaque object.

    Returns:
        The output, in the caller's order; or a tuple of it and those asked for of the log-sum-exp,
        the density and the order. Nothing is estimated where nothing is quantized: under
        precision="exact", or under "auto" if the call is short or our kernels cannot serve it.
    """
    options = checks.options(
        tensor_layout, is_causal, sm_scale, return_lse, window_size, precision, qk_dtype
    )
    checks.flag("return_density", return_density)
    checks.flag("return_order", return_order)
    q, k, v, mask = checks.inputs(q, k, v, attn_mask)
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(f"q, k and v must be 4-D; got {q.shape}, {k.shape} and {v.shape}")
    if keywords:
        options = for_dense(q, k, v, tensor_layout, options, keywords)
    q, k, v = checks.regular(q, k, v, mask, tensor_layout)

    order = _checked_order(regroup, q, k)
    if order is not None or regroup or return_order:
        has_rows = mask is not None and masks.has_rows(mask.shape, mask.stride())
        obstacle = sparsity.regrouping_obstacle((q.shape[2], k.shape[2]), has_rows, options)
        if obstacle or block_mask is not None:
            raise ValueError(
                f"tokens cannot be regrouped with {obstacle or 'a block_mask'}; "
                "leave out regroup and return_order"
            )
    if return_order and order is None and precision == "exact":
        raise ValueError('precision="exact" does not regroup, so it has no order to return')
    regroups = regroup._regroup if isinstance(regroup, TokenOrder) else regroup
    rule, size = None, (0, 0)
    if block_mask is None:
        if block_size is not None:
            raise TypeError("block_size goes with a block_mask, and none was given")
        topk, cdf = _checked_per_head("topk", topk, q), _checked_per_head("cdf", cdf, q)
        rule = sparsity.rule_of(topk, cdf, q)
    elif any(x is not None for x in (topk, cdf, exact_queries, exact_keys)):
        raise TypeError("block_mask goes with none of topk, cdf, exact_queries and exact_keys")
    else:
        block_mask, size = checked_block_mask(block_mask, block_size, q, k)

    pattern = sparse.Sparsity(
        rule,
        topk is None and cdf is None,
        regroups,
        None if order is None else order._queries,
        None if order is None else order._keys,
        _checked_ends("exact_queries", exact_queries, q.shape[2]),
        _checked_ends("exact_keys", exact_keys, k.shape[2]),
        block_mask,
        *size,
        return_density,
        return_order and order is None,
    )
    results: list[Any] = sparse.run(q, k, v, pattern, mask, options)
    results[0] = shapes.swapped(results[0], tensor_layout)
    if pattern.with_order:
        results[-2:] = [TokenOrder(results[-2], results[-1], regroups)]
    elif return_order:
        results.append(order)
    return results[0] if len(results) == 1 else tuple(results)


def _checked_per_head(name: str, share: Any, q: Tensor) -> Share:
    heads = q.shape[1]
    if isinstance(share, Tensor):
        checks.check_dense(name, share)
        if not share.is_floating_point():
            raise TypeError(f"{name} must be floating point; got {share.dtype}")
        checks.check_device(name, share.device, q.device)
        if shapes.broadcast((heads,), share.shape) != (heads,):
            raise ValueError(f"{name} must have 1 or {heads} entries; got {tuple(share.shape)}")
        return share.expand(heads)
    if isinstance(share, tuple | list):
        if len(share) != heads:
            raise ValueError(
                f"{name} must have an entry for each of {heads} heads; got {len(share)}"
            )
        return [checks.probability(name, each) for each in share]
    return None if share is None else checks.probability(name, share)


def _checked_order(regroup: Any, q: Tensor, k: Tensor) -> TokenOrder | None:
    if regroup is None or isinstance(regroup, bool):
        return None
    if not isinstance(regroup, TokenOrder):
        raise TypeError(
            "regroup must be True, False, None or an order from return_order=True; "
            f"got a {type(regroup).__name__}"
        )
    for name, order, x in (("q", regroup._queries, q), ("k", regroup._keys, k)):
        if order.shape != x.shape[:3] or order.device != x.device:
            raise ValueError(
                f"this order is for {name} with (batch, heads, length) = {tuple(order.shape)} on "
                f"{order.device}; got {tuple(x.shape[:3])} on {x.device}"
            )
    return regroup


def _checked_ends(name: str, ranges: Any, length: int) -> list[int]:
    if ranges is None:
        return []
    if not isinstance(ranges, tuple | list) or not all(_is_range(each) for each in ranges):
        raise TypeError(f"{name} must be a list of integer pairs (start, stop); got {ranges!r}")
    for start, stop in ranges:
        if not 0 <= start <= stop <= length:
            raise ValueError(f"{name} needs 0 <= start <= stop <= {length}; got {(start, stop)}")
    return [end for each in ranges for end in each]


def _is_range(each: Any) -> bool:
    is_pair = isinstance(each, tuple | list) and len(each) == 2
    return is_pair and checks.is_integer(each[0]) and checks.is_integer(each[1])
