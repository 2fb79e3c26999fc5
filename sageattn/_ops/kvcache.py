"""Running a checked call on a KV cache, eager or traced. q and the output are NHD."""

import math

import torch
from torch import Tensor

from .._backends import decode_check
from .._backends.native import kvcache as native
from .._backends.native import library
from .._core import tracing
from .._core.masks import in_window
from .._core.types import Cache, Options, Result
from .._plan import kvcache as planner
from . import attention, define, dispatch


def run(q: Tensor, cache: Cache, options: Options, splits: int) -> list[Tensor]:
    """The output and, if asked, the log-sum-exp. `splits` is 0 if it is ours to choose."""
    kernel = _op if tracing.is_traced(q) else _kernel
    return list(kernel(q, *cache, *options.window, options.scale, splits, options.with_lse))


def _kernel(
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
    out, lse = _plan_and_run(q, cache, Options(False, (left, right), scale, with_lse), splits)
    return [out] if lse is None else [out, lse]


def _as_int32(x: Tensor) -> Tensor:
    if x.dtype != torch.int32:
        x = x.clamp(-1, 2**31 - 1).int()
    return x if x.stride(-1) == 1 else x.contiguous()


def _plan_and_run(q: Tensor, cache: Cache, options: Options, splits: int) -> Result:
    if 0 in (q.numel(), cache.capacity(), cache.k.shape[0]) or q.is_meta:
        out, lse = native.empty_results(q, options.with_lse)
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)
    is_paged = cache.table is not None and cache.table.shape[1] > 1
    problem = planner.Problem(
        q.dtype,
        q.shape,
        cache.k.shape[2],
        cache.capacity(),
        cache.k.shape[1] if is_paged else None,
        native.has_aligned_rows(cache.k) and native.has_aligned_rows(cache.v),
    )
    hardware, is_prefill = library.hardware_of(q.device), planner.is_prefill(problem)
    obstacle = planner.obstacle(hardware, problem)
    obstacle = obstacle or decode_check.of_cache(hardware, q, is_prefill)
    if obstacle or hardware.target is None:
        if hardware.name != "cpu":
            dispatch.notice(f"attention_with_kvcache copies the cache for SDPA: {obstacle}", 6)
        return _through_sdpa(q, cache, options)
    target = hardware.target.name
    if is_prefill:
        return native.prefill(target, q, cache, options)
    splits = splits or planner.splits(hardware, problem, options.window[0])
    return native.decode(target, q, cache, options, splits)


def _through_sdpa(q: Tensor, cache: Cache, options: Options) -> Result:
    if q.is_cpu:  # where reading the lengths costs nothing
        cache = cache.up_to(max(1, int(cache.lengths.max())))
    capacity, queries = cache.capacity(), q.shape[1]
    lengths = cache.lengths.clamp(0, capacity)[:, None, None]
    key = torch.arange(capacity, device=q.device)
    past_diagonal = (key - lengths) - torch.arange(-queries, 0, device=q.device)[:, None]
    mask = in_window((key < lengths).expand(-1, queries, -1), past_diagonal, options.window)

    is_unseen = ~mask.any(1)[:, :, None, None]  # such a key may hold NaN
    k, v = (_gathered(x, cache.table).masked_fill(is_unseen, 0) for x in (cache.k, cache.v))
    options = Options(scale=options.scale, with_lse=options.with_lse, precision="exact")
    with torch.autocast(q.device.type, enabled=False):  # our kernels do not follow it either
        out, lse = attention.run(q, k, v, mask[:, None], "NHD", options)
    return q.new_empty(q.shape).copy_(out), lse


def _gathered(pages: Tensor, table: Tensor | None) -> Tensor:
    if table is None:
        return pages
    existing = table.clamp(0, len(pages) - 1)
    return pages[existing].masked_fill_((existing != table)[..., None, None, None], 0).flatten(1, 2)


def _shapes_only(q: Tensor, *arguments: object) -> list[Tensor]:
    return [x for x in native.empty_results(q, bool(arguments[-1])) if x is not None]


_op = define.forward_only_op("_kvcache_attention", _kernel, _shapes_only)
