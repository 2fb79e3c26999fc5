"""Running a checked call on a KV cache, eager or traced. q and the output are NHD."""

import math

import torch
from torch import Tensor

from . import (
    _checks,
    _decode_check,
    _decode_ops,
    _dense,
    _dispatch,
    _kvcache_plan,
    _ops,
    _traceable,
)
from ._decode_ops import Cache
from ._options import Options, Request
from ._visibility import in_window


def attend(q: Tensor, cache: Cache, options: Options, splits: int, with_lse: bool) -> list[Tensor]:
    """The output and, if asked, the log-sum-exp. `splits` is 0 if it is ours to choose."""
    run = _op if _checks.is_traced(q) else _run
    return list(run(q, *cache, *options.window, options.scale, splits, with_lse))


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    table: Tensor | None,
    left: int,
    right: int,
    scale: float | None,
    splits: int,
    with_lse: bool,
) -> list[Tensor]:
    cache = Cache(k, v, _as_int32(lengths), None if table is None else _as_int32(table))
    out, lse = _attend(q, cache, Options(False, (left, right), scale), splits, with_lse)
    return [out] if lse is None else [out, lse]


def _as_int32(x: Tensor) -> Tensor:
    if x.dtype != torch.int32:
        x = x.clamp(-1, 2**31 - 1).int()
    return x if x.stride(-1) == 1 else x.contiguous()


def _attend(
    q: Tensor, cache: Cache, options: Options, splits: int, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    if 0 in (q.numel(), cache.capacity(), cache.k.shape[0]) or q.is_meta:
        out, lse = _decode_ops.empty_results(q, with_lse)
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)
    is_paged = cache.table is not None and cache.table.shape[1] > 1
    problem = _kvcache_plan.Problem(
        q.dtype,
        q.shape,
        cache.k.shape[2],
        cache.capacity(),
        cache.k.shape[1] if is_paged else None,
        _decode_ops.has_aligned_rows(cache.k) and _decode_ops.has_aligned_rows(cache.v),
    )
    hardware, is_prefill = _ops.hardware_of(q.device), _kvcache_plan.is_prefill(problem)
    obstacle = _kvcache_plan.obstacle(hardware, problem)
    obstacle = obstacle or _decode_check.of_cache(hardware, q, is_prefill)
    if obstacle or hardware.architecture is None:
        if hardware.name != "cpu":
            _dispatch.notice(f"attention_with_kvcache copies the cache for SDPA: {obstacle}", 6)
        return _through_sdpa(q, cache, options, with_lse)
    target = hardware.architecture.target
    if is_prefill:
        return _decode_ops.prefill(target, q, cache, options, with_lse)
    splits = splits or _kvcache_plan.splits(hardware, problem, options.window[0])
    return _decode_ops.decode(target, q, cache, options, splits, with_lse)


def _through_sdpa(
    q: Tensor, cache: Cache, options: Options, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    if q.is_cpu:  # where reading the lengths costs nothing
        cache = cache.up_to(max(1, int(cache.lengths.max())))
    capacity, queries = cache.capacity(), q.shape[1]
    lengths = cache.lengths.clamp(0, capacity)[:, None, None]
    key = torch.arange(capacity, device=q.device)
    past_diagonal = (key - lengths) - torch.arange(-queries, 0, device=q.device)[:, None]
    mask = in_window((key < lengths).expand(-1, queries, -1), past_diagonal, options.window)

    is_unseen = ~mask.any(1)[:, :, None, None]  # such a key may hold NaN
    k, v = (_gathered(x, cache.table).masked_fill(is_unseen, 0) for x in (cache.k, cache.v))
    request = Request(scale=options.scale, with_lse=with_lse, precision="exact")
    with torch.autocast(q.device.type, enabled=False):  # our kernels do not follow it either
        out, lse = _dense.attend(q, k, v, mask[:, None], "NHD", request)
    return q.new_empty(q.shape).copy_(out), lse


def _gathered(pages: Tensor, table: Tensor | None) -> Tensor:
    if table is None:
        return pages
    existing = table.clamp(0, len(pages) - 1)
    return pages[existing].masked_fill_((existing != table)[..., None, None, None], 0).flatten(1, 2)


def _shapes_only(q: Tensor, *arguments: object) -> list[Tensor]:
    return [x for x in _decode_ops.empty_results(q, bool(arguments[-1])) if x is not None]


_op = _traceable.define_forward_only("_kvcache_attention", _run, _shapes_only)
