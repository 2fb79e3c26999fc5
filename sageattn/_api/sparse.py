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


class SparsePlan:
    """One call's order and choice of blocks. Pass it as `plan` to calls of the same shape."""

    def __init__(
        self,
        pattern: sparse.Sparsity,
        order: TokenOrder | None,
        ranking: sparsity.Ranking,
        shapes: tuple[Any, ...],
    ) -> None:
        self._order, self._ranking, self._shapes = order, ranking, shapes
        self._probes, self._is_default_rule = pattern.probes, pattern.is_default_rule


def sparse_sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    topk: Share = None,
    cdf: Share = None,
    max_error: Share = None,
    plan: SparsePlan | None = None,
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
    return_plan: bool = False,
    **keywords: Any,
) -> Any:
    """`sageattn` on the blocks of keys that matter most, with an estimate of the others.

    Args:
        q, k, v: 4-D, and otherwise as for `sageattn`, like every argument not listed here. There
            is no `out`.
        max_error: the relative L1 error that sparsity may add: a number, or one for each head of q.
            Each head computes as few blocks as sampled queries allow. With no `topk` or `cdf` it
            is 0.01 by default, and then nothing is left out unless the tokens are regrouped.
        topk: the fraction of key blocks to compute, likewise.
        cdf: the share of the predicted attention to cover, likewise. All that are given are met.
        regroup: whether to put similar tokens in the same block first; by default, in long calls
            that allow it. An order from `return_order` is used again, which saves finding one.
        exact_queries, exact_keys: (start, stop) ranges of tokens, such as text, that are never
            estimated.
        plan: one from `return_plan`, in place of all the above. It saves regrouping and ranking the
            blocks. A head for which it has gone stale computes more of them.
        block_mask: bool (batch, heads, query blocks, key blocks), in place of all the above. The
            result is that of attention under this mask, and nothing is estimated.
        block_size: (queries, keys) of its blocks, each 64 or 128. By default its shape tells.
        return_density: also return the fraction of blocks computed, as float32 (batch, heads).
        return_order: also return the order of the tokens, as an opaque object.
        return_plan: also return a plan for later calls, likewise.

    Returns:
        The output, in the caller's order; or a tuple of it and those asked for of the log-sum-exp,
        the density, the order and the plan. Nothing is estimated where nothing is quantized: under
        precision="exact", or under "auto" if the call is short or our kernels cannot serve it.
    """
    options = checks.options(
        tensor_layout, is_causal, sm_scale, return_lse, window_size, precision, qk_dtype
    )
    checks.flag("return_density", return_density)
    checks.flag("return_order", return_order)
    checks.flag("return_plan", return_plan)
    q, k, v, mask = checks.inputs(q, k, v, attn_mask)
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(f"q, k and v must be 4-D; got {q.shape}, {k.shape} and {v.shape}")
    if keywords:
        options = for_dense(q, k, v, tensor_layout, options, keywords)
    q, k, v = checks.regular(q, k, v, mask, tensor_layout)

    rule = topk, cdf, max_error
    has_rule = any(x is not None for x in rule)
    has_choices = has_rule or exact_queries is not None or exact_keys is not None
    if plan is not None:
        _check_plan(plan, has_choices or regroup is not None or block_mask is not None, q, k)
        regroup = plan._order or False
    order = _checked_order(regroup, q, k)
    has_rows = mask is not None and masks.has_rows(mask.shape, mask.stride())
    obstacle = sparsity.regrouping_obstacle((q.shape[2], k.shape[2]), has_rows, options)
    if (regroup or return_order) and (obstacle or block_mask is not None):
        raise ValueError(
            f"tokens cannot be regrouped with {obstacle or 'a block_mask'}; "
            "leave out regroup and return_order, and any plan that was made without it"
        )
    if return_order and order is None and precision == "exact":
        raise ValueError('precision="exact" does not regroup, so it has no order to return')
    regroups = regroup._regroup if isinstance(regroup, TokenOrder) else regroup
    if obstacle:  # the planner sees none in a window that hides nothing, but a plan keeps no order
        regroups = False

    makes_plan = return_plan and plan is None
    pattern = sparse.Sparsity(
        regroup=regroups,
        query_order=None if order is None else order._queries,
        key_order=None if order is None else order._keys,
        exact_queries=checked_ends("exact_queries", exact_queries, q.shape[2]),
        exact_keys=checked_ends("exact_keys", exact_keys, k.shape[2]),
        with_density=return_density,
        with_order=order is None and (return_order or (makes_plan and not obstacle)),
        with_ranking=makes_plan,
    )
    if block_mask is not None:
        if has_choices or return_plan:
            raise TypeError(
                "block_mask goes with none of topk, cdf, max_error, exact_queries, exact_keys and "
                "return_plan"
            )
        block_mask, size = checked_block_mask(block_mask, block_size, q, k)
        pattern = pattern._replace(block_mask=block_mask, block_queries=size[0], block_keys=size[1])
    elif block_size is not None:
        raise TypeError("block_size goes with a block_mask, and none was given")
    elif plan is not None:
        pattern = pattern._replace(
            probes=plan._probes,
            tiers=plan._ranking.tiers,
            head_plans=plan._ranking.head_plans,
            is_default_rule=plan._is_default_rule,
        )
    else:
        table, probes = checked_rule(*rule, q)
        probes = probes or sparsity.FEW_PROBES * makes_plan
        pattern = pattern._replace(rule=table, probes=probes, is_default_rule=not has_rule)

    results: list[Any] = sparse.run(q, k, v, pattern, mask, options)
    count = 1 + return_lse + return_density
    results, kept = [shapes.swapped(results[0], tensor_layout), *results[1:count]], results[count:]
    if pattern.with_order:
        order = TokenOrder(kept[0], kept[1], regroups)
    if makes_plan:
        plan = SparsePlan(pattern, order, sparsity.Ranking(*kept[-2:]), (q.shape[:3], k.shape[:3]))
    results += [order] * return_order + [plan] * return_plan
    return results[0] if len(results) == 1 else tuple(results)


def _check_plan(plan: Any, has_other_choices: bool, q: Tensor, k: Tensor) -> None:
    if not isinstance(plan, SparsePlan):
        raise TypeError(f"plan must come from return_plan=True; got a {type(plan).__name__}")
    if has_other_choices:
        raise TypeError(
            "a plan keeps the choices of the call that made it, so it goes with none of topk, cdf, "
            "max_error, regroup, exact_queries, exact_keys and block_mask"
        )
    device = plan._ranking.tiers.device
    if plan._shapes != (q.shape[:3], k.shape[:3]) or device != q.device:
        raise ValueError(
            f"this plan is for q and k with (batch, heads, length) = {tuple(plan._shapes[0])} and "
            f"{tuple(plan._shapes[1])} on {device}; got {tuple(q.shape[:3])} and "
            f"{tuple(k.shape[:3])} on {q.device}"
        )


def checked_rule(topk: Any, cdf: Any, max_error: Any, q: Tensor) -> tuple[Tensor, int]:
    """With the probes that it needs."""
    topk, cdf = _checked_per_head("topk", topk, q), _checked_per_head("cdf", cdf, q)
    return sparsity.rule_of(topk, cdf, _checked_per_head("max_error", max_error, q), q)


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
    if isinstance(share, (tuple, list)):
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


def checked_ends(name: str, ranges: Any, length: int) -> list[int]:
    if ranges is None:
        return []
    if not isinstance(ranges, (tuple, list)) or not all(_is_range(each) for each in ranges):
        raise TypeError(f"{name} must be a list of integer pairs (start, stop); got {ranges!r}")
    for start, stop in ranges:
        if not 0 <= start <= stop <= length:
            raise ValueError(f"{name} needs 0 <= start <= stop <= {length}; got {(start, stop)}")
    return [end for each in ranges for end in each]


def _is_range(each: Any) -> bool:
    is_pair = isinstance(each, (tuple, list)) and len(each) == 2
    return is_pair and checks.is_integer(each[0]) and checks.is_integer(each[1])
