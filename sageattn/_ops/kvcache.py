"""Running a checked call on a KV cache, eager or traced. q and the output are NHD."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._backends import decode_check
from .._backends.native import kvcache as native
from .._backends.native import library
from .._core import masks, shapes, tracing
from .._core.types import NO_WINDOW, Cache, Options, Plan, Problem, Result
from .._plan import kvcache as planner
from . import attention, define, dispatch


def run(q: Tensor, cache: Cache, length: int | None, options: Options, splits: int) -> list[Tensor]:
    """The output and, if asked, the log-sum-exp.

    `length` is that of every sample, if the host knows it. `splits` is 0 if it is ours to choose.
    """
    kernel: Callable[..., list[Tensor]] = _op if tracing.is_traced(q) else _kernel
    scalars = *options.window, options.scale, splits, options.precision, length, options.with_lse
    return list(kernel(q, *cache, *scalars))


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
    precision: str,
    length: int | None,
    with_lse: bool,
) -> list[Tensor]:
    cache = Cache(k, v, _as_int32(lengths), None if table is None else _as_int32(table))
    options = Options(False, (left, right), scale, with_lse, precision)
    out, lse = _plan_and_run(q, cache, length, options, splits)
    return [out] if lse is None else [out, lse]


def _as_int32(x: Tensor) -> Tensor:
    if x.dtype != torch.int32:
        x = x.clamp(-1, 2**31 - 1).int()
    return x if x.stride(-1) == 1 else x.contiguous()


def _plan_and_run(
    q: Tensor, cache: Cache, length: int | None, options: Options, splits: int
) -> Result:
    if 0 in (q.numel(), cache.capacity(), cache.k.shape[0]) or q.is_meta:
        out, lse = native.empty_results(q, options.with_lse)
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)
    if plan := quantized_plan(q, cache, length, options):
        return _densely(q, cache, length, options._replace(precision=plan.precision))
    options = options._replace(precision="exact")
    is_paged = cache.table is not None and cache.table.shape[1] > 1
    problem = planner.CacheProblem(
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
            dispatch.notice(f"attention_with_kvcache copies the cache for SDPA: {obstacle}")
        return _densely(q, cache, None, options)
    target = hardware.target.name
    if is_prefill:
        return native.prefill(
            planner.prefill(hardware, problem, options, splits), q, cache, options
        )
    splits = splits or planner.splits(hardware, problem, options.window[0])
    return native.decode(target, q, cache, options, splits)


def quantized_plan(q: Tensor, cache: Cache, length: int | None, options: Options) -> Plan | None:
    if options.precision == "exact" or not planner.has_many_queries(q.shape):
        return None
    keys = cache.capacity() if length is None else length
    k_shape = q.shape[0], cache.k.shape[2], keys, q.shape[3]
    problem = Problem(q.dtype, shapes.in_hnd(q.shape, "NHD"), k_shape, q.shape[3])
    if length is None:
        problem = problem._replace(mask_dtype=torch.bool, has_mask_rows=options.window != NO_WINDOW)
    plan = dispatch.remembered_plan(options, q.device, problem)
    return plan if plan.qk_dtype else None


def _densely(q: Tensor, cache: Cache, length: int | None, options: Options) -> Result:
    """As `sageattn` on each sample's keys, with a mask unless their `length` is known."""
    if q.is_cpu:  # where reading the lengths costs nothing
        cache = cache.up_to(max(1, int(cache.lengths.max())))
    k, v = (_gathered(x, cache.table)[:, :length] for x in (cache.k, cache.v))
    mask = None
    if length is None:
        lengths = cache.lengths.clamp(0, k.shape[1])[:, None, None]
        key = torch.arange(k.shape[1], device=q.device)
        diagonal = lengths + torch.arange(-q.shape[1], 0, device=q.device)[:, None]
        mask = masks.in_window(key < lengths, key, diagonal, options.window)[:, None]
        options = options._replace(window=NO_WINDOW)
        if options.precision == "exact":  # a key that no query sees may hold NaN, which SDPA shows
            k, v = (x.masked_fill(~mask.any(2)[:, 0, :, None, None], 0) for x in (k, v))
    with torch.autocast(q.device.type, enabled=False):  # our kernels do not follow it either
        out, lse = attention.run(q, k, v, mask, "NHD", options)
    return q.new_empty(q.shape).copy_(out), lse


def _gathered(pages: Tensor, table: Tensor | None) -> Tensor:
    if table is None:
        return pages
    existing = table.clamp(0, len(pages) - 1)
    return pages[existing].masked_fill_((existing != table)[..., None, None, None], 0).flatten(1, 2)


def _shapes_only(q: Tensor, *arguments: object) -> list[Tensor]:
    return [x for x in native.empty_results(q, bool(arguments[-1])) if x is not None]


_op = define.forward_only_op("_kvcache_attention", _kernel, _shapes_only)
