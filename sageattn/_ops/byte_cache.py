"""Running checked calls on an 8-bit KV cache, eager or traced. Tensors are 4-D and HND."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._backends import byte_cache_check
from .._backends.native import byte_cache as native
from .._backends.native import library
from .._core import masks, memory_order, settings, tracing
from .._core.byte_cache import HAS_REFUSED, LENGTH, ByteCache, Verdict
from .._core.types import Options, Result
from .._plan import kvcache as planner
from ..reference import _byte_cache as reference
from . import attention, define, dispatch, sparse

_NAMED_HEADS = 8  # in an error


def target_for(device: torch.device, head_dim: int) -> str | None:
    """Whose kernels serve a new cache, if any do."""
    hardware = library.hardware_of(device)
    if hardware.target is None:
        obstacle: str | None = f"this build has no kernels for {hardware.name}"
    elif not (obstacle := byte_cache_check.fault(hardware, device, head_dim)):
        return hardware.target.name
    if hardware.name not in ("cpu", "meta"):
        dispatch.notice(f"QuantizedKVCache runs slowly, in plain PyTorch: {obstacle}")
    return None


def edit(
    cache: ByteCache,
    kind: int,
    k: Tensor | None,
    v: Tensor | None,
    count: int,
    counts: Tensor | None,
) -> None:
    (_edit_op if tracing.is_traced(cache.rows) else _edit)(*cache, kind, k, v, count, counts)


def read(cache: ByteCache, head_dim: int, dtype: torch.dtype) -> list[Tensor]:
    """K and V, whose last row is each sample's newest."""
    return _widened(cache, max(_checked_lengths(cache)), head_dim, dtype)


def attend(
    cache: ByteCache,
    lengths: Sequence[int] | None,
    q: Tensor,
    mask: Tensor | None,
    options: Options,
    rule: tuple[Tensor | None, int],
    waits: bool,
) -> list[Tensor]:
    """The output and, if asked, the log-sum-exp. `lengths` is None unless the host knows them."""
    kernel: Callable[..., list[Tensor]] = _attend_op if tracing.is_traced(q) else _attend
    scalars = *options.window, options.scale, options.precision, waits, options.with_lse
    return list(kernel(q, *cache, lengths, mask, *rule, *scalars))


def _backend(cache: ByteCache) -> Any:
    return native if cache.target else reference


def _edit(
    rows: Tensor,
    scales: Tensor,
    occupancy: Tensor,
    sinks: int,
    target: str | None,
    kind: int,
    k: Tensor | None,
    v: Tensor | None,
    count: int,
    counts: Tensor | None,
) -> None:
    cache = ByteCache(rows, scales, occupancy, sinks, target)
    _backend(cache).edit(cache, kind, k, v, count, counts)


def _attend(
    q: Tensor,
    rows: Tensor,
    scales: Tensor,
    occupancy: Tensor,
    sinks: int,
    target: str | None,
    lengths: Sequence[int] | None,
    mask: Tensor | None,
    rule: Tensor | None,
    probes: int,
    left: int,
    right: int,
    scale: float | None,
    precision: str,
    waits: bool,
    with_lse: bool,
) -> list[Tensor]:
    if q.numel() == 0:
        return _shapes_only(q, with_lse)
    q = q if type(q) is Tensor else q.as_subclass(Tensor)  # or the call would enter another op
    cache = ByteCache(rows, scales, occupancy, sinks, target)
    options = Options(False, (left, right), scale, with_lse, precision, auto_sparse=settings.DENSE)
    waits = waits and not tracing.is_capturing(q.device)
    unserved = q.new_zeros(q.shape[:2], dtype=torch.bool) if waits else None
    verdict = Verdict(unserved, 0, cache.capacity)
    if mask is not None:
        mask = masks.without_repeats(mask).expand(-1, -1, -1, mask.shape[3]).contiguous()
        verdict = verdict._replace(most_length=min(mask.shape[3], cache.capacity))

    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        result = None
        if planner.widens(q.shape[2]):
            lengths = _checked_lengths(cache) if lengths is None and waits else lengths
            pattern = sparse.Sparsity(rule, probes)
            result = _by_mainloop(cache, q, options, mask, verdict, lengths, pattern)
        if result is None:
            result = _by_decoding(cache, q, options, mask, verdict)
    return [x for x in result[: 1 + with_lse] if x is not None]


def _by_mainloop(
    cache: ByteCache,
    q: Tensor,
    options: Options,
    mask: Tensor | None,
    verdict: Verdict,
    lengths: Sequence[int] | None,
    pattern: sparse.Sparsity,
) -> Result | None:
    """None if a head fails. Decoding may still serve it, since its tests know the weights."""
    columns, counts = cache.capacity if lengths is None else max(1, *lengths), None
    is_ragged = lengths is None or min(lengths) < columns
    own = Verdict(verdict.unserved, 0 if is_ragged else columns, min(columns, verdict.most_length))
    if mask is not None:
        mask = pad(mask, (columns - mask.shape[3], 0))
        counts = mask.sum(3, dtype=torch.int32).expand(q.shape[:3]).contiguous()
    if is_ragged:
        newer = torch.arange(columns - 1, -1, -1, dtype=torch.int32, device=q.device)
        is_held = newer < cache.occupancy[:, LENGTH, None, None, None]
        mask = is_held if mask is None else mask & is_held

    k, v = _widened(cache, columns, q.shape[3], q.dtype)
    findings = _backend(cache).survey(cache, q, v, options)
    options = options._replace(stored_variance=findings[0])
    if pattern.rule is None:
        out, lse = attention.run(q, k, v, mask, "HND", options)
    else:
        out, *others = sparse.run(q, k, v, pattern, mask, options)
        lse = others[0] if options.with_lse else None
    result = out, None if lse is None else lse.contiguous()
    _backend(cache).vouch(cache, q, options, result, findings, counts, own)
    if verdict.unserved is None or not _unserved_heads(cache, verdict):
        return result
    dispatch.notice(
        "QuantizedKVCache repeats some calls in its slower kernel, whose tests of the error are "
        "finer; a 16-bit cache is faster for such a layer"
    )
    verdict.unserved.zero_()
    return None


def _by_decoding(
    cache: ByteCache, q: Tensor, options: Options, mask: Tensor | None, verdict: Verdict
) -> Result:
    shape = q.shape[0], q.shape[2], q.shape[1], q.shape[3]
    problem = planner.CacheProblem(
        q.dtype, shape, cache.rows.shape[2], cache.capacity, is_8_bit=True
    )
    splits = planner.splits(library.hardware_of(q.device), problem, options.window[0])
    result: Result = _backend(cache).decode(cache, q, options, mask, verdict, splits)
    if heads := _unserved_heads(cache, verdict):
        named = ", ".join(str(tuple(x)) for x in heads[:_NAMED_HEADS])
        raise FloatingPointError(
            f"8 bits cannot keep the bound on error for {len(heads)} of these heads, among them "
            f"(sample, head) = {named}; keep this layer's keys and values in 16 bits"
        )
    return result


def _widened(cache: ByteCache, columns: int, head_dim: int, dtype: torch.dtype) -> list[Tensor]:
    shape = *cache.rows.shape[1:3], columns, head_dim
    k, v = (cache.rows.new_empty(shape, dtype=dtype) for _ in range(2))
    _backend(cache).widen(cache, k, v)
    return [k, v]


def _unserved_heads(cache: ByteCache, verdict: Verdict) -> list[list[int]]:
    """It waits for the GPU. Any cause but their error raises ValueError."""
    heads = [] if verdict.unserved is None else verdict.unserved.cpu().nonzero().tolist()
    if heads and (longest := max(_checked_lengths(cache))) > verdict.most_length:
        raise ValueError(f"attn_mask needs {longest} columns; got {verdict.most_length}")
    return heads


def _checked_lengths(cache: ByteCache) -> list[int]:
    occupancy = cache.occupancy.cpu()
    if samples := occupancy[:, HAS_REFUSED].nonzero()[:, 0].tolist():
        raise ValueError(
            f"an edit in a graph or under a TorchDispatchMode did not fit the samples {samples}, "
            "so the cache lacks what it should hold; clear() it"
        )
    return occupancy[:, LENGTH].tolist()


def _shapes_only(q: Tensor, *arguments: object) -> list[Tensor]:
    return [x for x in memory_order.empty_results(q, bool(arguments[-1])) if x is not None]


_attend_op = define.forward_only_op("_byte_cache_attention", _attend, _shapes_only)
_edit_op = torch.library.custom_op(
    "sageattn::_byte_cache_edit", _edit, mutates_args=("rows", "scales", "occupancy")
)
