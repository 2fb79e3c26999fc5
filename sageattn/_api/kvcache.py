"""`attention_with_kvcache`, and the errors of its arguments."""

from typing import Any

import torch
from torch import Tensor

from .._core import checks, tracing
from .._core.recipes import PRECISIONS
from .._core.types import MAX_COUNT, MAX_DECODE_DIM, MAX_SPLITS, NO_WINDOW, Cache, Options
from .._ops import append, kvcache
from .keywords import check_for_cache


def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: Tensor | int | None,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = NO_WINDOW,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    precision: str = "exact",
    **keywords: Any,
) -> Any:
    """Attention of new queries to a 16-bit cache of keys and values.

    Args:
        q: (batch, queries, heads, head_dim).
        k_cache, v_cache: (batch, capacity, KV heads, head_dim), or with a `block_table`
            (pages, tokens of a page, KV heads, head_dim).
        k, v: (batch, tokens, KV heads, head_dim), to write into the caches first.
        cache_seqlens: each sample's number of keys, before k: (batch,) integers on q's device, or
            one int. None means that the cache is full. It is not changed.
        block_table, page_table: two names for (batch, columns) integers on q's device: each
            sample's pages, in order.
        softmax_scale: multiplies the scores. None means 1 / sqrt(head_dim).
        causal: the last query sees every key, the one before it all but the last, and so on.
        window_size: (left, right) keys around that diagonal; -1 is no limit.
        num_splits: how many parts of the keys to compute apart and merge; 0 chooses. It changes
            only the rounding, and prefill does not split.
        return_softmax_lse: also return the float32 log-sum-exp, as (batch, heads, queries).
        precision: as in `sageattn`, for more than 8 queries. Fewer are always exact.
        keywords: FlashAttention's others, such as `softcap`. Each feature must be off.

    A query that sees no key gives 0 and a log-sum-exp of -inf.
    """
    check_for_cache(keywords)
    left, right = checks.window(window_size)
    window = left, 0 if checks.flag("causal", causal) else right
    scale = None if softmax_scale is None else checks.finite_number("softmax_scale", softmax_scale)
    checks.flag("return_softmax_lse", return_softmax_lse)
    if not checks.is_integer(num_splits):
        raise TypeError(f"num_splits must be an integer; got a {type(num_splits).__name__}")
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits must be between 0 and {MAX_SPLITS}; got {num_splits}")
    checks.choice("precision", precision, PRECISIONS)
    if block_table is not None and page_table is not None:
        raise TypeError("block_table and page_table are one argument; give one")
    table = page_table if block_table is None else block_table
    _check_tensors(q, k_cache, v_cache, table is not None)
    new = _checked_new(q, k_cache, k, v)
    count = 0 if new is None else new[0].shape[1]
    cache, length = _checked_cache(q, k_cache, v_cache, cache_seqlens, table, count)

    options, has_room = Options(False, window, scale, return_softmax_lse, precision), None
    if new is not None and new[0].numel():
        if not tracing.is_traced(q):
            kvcache.quantized_plan(q, cache, length, options)  # so that a refusal writes nothing
        has_room = append.write(cache, *new)
        cache = cache._replace(lengths=cache.lengths + count)
    results = kvcache.run(q, cache, length, options, num_splits)
    if has_room is not None:  # a graph cannot raise an error
        results = [x.where(has_room.view(-1, *[1] * (x.dim() - 1)), torch.nan) for x in results]
    return tuple(results) if return_softmax_lse else results[0]


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, is_paged: bool) -> None:
    for name, x in (("q", q), ("k_cache", k), ("v_cache", v)):
        checks.check_dense(name, x)
        tracing.check_no_gradient("attention_with_kvcache", x)
    checks.check_dtypes_and_devices((q.dtype, k.dtype, v.dtype), (q.device, k.device, v.device))
    rule = None
    if not q.dim() == k.dim() == 4 or k.shape != v.shape:
        rule = "q must be 4-D, and k_cache and v_cache must have one 4-D shape"
    elif q.shape[3] != k.shape[3] or q.shape[3] == 0:
        rule = "q and the caches must have the same head dim, at least 1"
    elif k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        rule = "q's heads, in dimension 2, must be a multiple of the caches'"
    elif not is_paged and q.shape[0] != k.shape[0]:
        rule = "without a block_table, the caches must have q's batch size"
    if rule:
        raise ValueError(f"{rule}; got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}")
    if q.shape[3] > MAX_DECODE_DIM:
        raise NotImplementedError(
            f"the head dim must be at most {MAX_DECODE_DIM}; got {q.shape[3]}"
        )


def _checked_new(
    q: Tensor, k_cache: Tensor, k: Tensor | None, v: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    if k is None and v is None:
        return None
    if k is None or v is None:
        raise TypeError("k and v go together; give both or neither")
    for name, x in (("k", k), ("v", v)):
        checks.check_dense(name, x)
        tracing.check_no_gradient("attention_with_kvcache", x)
    checks.check_dtypes_and_devices((q.dtype, k.dtype, v.dtype), (q.device, k.device, v.device))
    if k.shape != v.shape or k.shape[:1] != q.shape[:1] or k.shape[2:] != k_cache.shape[2:]:
        raise ValueError(
            f"k and v must have one shape, with q's batch size {q.shape[0]} and the caches' last "
            f"two sizes {tuple(k_cache.shape[2:])}; got {tuple(k.shape)} and {tuple(v.shape)}"
        )
    return k, v


def _checked_cache(
    q: Tensor, k: Tensor, v: Tensor, lengths: Any, table: Tensor | None, appended: int
) -> tuple[Cache, int | None]:
    """With the length of all samples after the new tokens, if the host knows it."""
    if table is not None:
        _check_per_sample("block_table", table, q, "(batch, columns)", 2)
    cache = Cache(k, v, lengths, table)
    capacity = cache.capacity()
    if capacity > MAX_COUNT:
        raise NotImplementedError(f"a sample's capacity is at most 2^30; got {capacity}")
    if appended > (capacity if k.shape[0] else 0) and q.shape[0]:
        raise ValueError(f"the cache has no room for {appended} tokens; its shape is {k.shape}")
    if isinstance(lengths, Tensor):
        _check_per_sample("cache_seqlens", lengths, q, "(batch,)", 1)
        return cache, None
    lengths = capacity if lengths is None else lengths
    if not checks.is_integer(lengths):
        raise TypeError(
            f"cache_seqlens must be a tensor, an integer or None; got a {type(lengths).__name__}"
        )
    if not 0 <= lengths <= capacity - appended:
        room = ", to leave room for k and v" if appended else ""
        raise ValueError(
            f"cache_seqlens must be between 0 and {capacity - appended}{room}; got {lengths}"
        )
    filled = q.new_full(q.shape[:1], lengths, dtype=torch.int32)
    return Cache(k, v, filled, table).up_to(lengths + appended), lengths + appended


def _check_per_sample(name: str, x: Tensor, q: Tensor, shape: str, dims: int) -> None:
    checks.check_indices(name, x)
    checks.check_device(name, x.device, q.device)
    if x.dim() != dims or x.shape[0] != q.shape[0]:
        raise ValueError(f"{name} must be {shape} with batch {q.shape[0]}; got {tuple(x.shape)}")
