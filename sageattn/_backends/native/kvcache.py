"""The native ops that read a KV cache, and those that merge and mend results."""

import torch
from torch import Tensor

from ..._core import memory_order
from ..._core.types import MAX_COUNT, Cache, Options, Parts, Plan, Result
from .attention import partials_for, scalars, scratch_for, variant_of
from .library import TARGET_NUMBERS, ops

_mend_rows = ops._mend_rows.default  # small calls feel each look-up


def decode(target: str, q: Tensor, cache: Cache, options: Options, splits: int) -> Result:
    """q and the output are NHD. `options` has only a window for a mask."""
    rows = q.shape[:3].numel()
    check_rows("decode", rows)
    out, lse = empty_results(q, options.with_lse)
    if not has_aligned_rows(q):
        q = q.clone(memory_format=torch.contiguous_format)
    floats = splits * (q.numel() + rows)
    scratch = q.new_empty(floats, dtype=torch.float32) if splits > 1 else None
    q, k, v, results = (x.transpose(1, 2) for x in (q, cache.k, cache.v, out))
    numbers = TARGET_NUMBERS[target], splits, *scalars(q, options)[1:]
    ops._decode.default(q, k, v, cache.table, cache.lengths, results, lse, scratch, *numbers)
    return out, lse


def prefill(plan: Plan, q: Tensor, cache: Cache, options: Options) -> Result:
    """As `decode`, by the exact mainloop."""
    check_rows("prefill", q.shape[:3].numel())
    out, lse = empty_results(q, options.with_lse)
    variant = variant_of(plan, q.dtype)
    q, k, v, results = (x.transpose(1, 2) for x in (q, cache.k, cache.v, out))
    written = results, lse, scratch_for(variant, q, k, None)
    hints = *variant, *scalars(q, options), partials_for(plan, q)
    ops._attend_pages.default(q, k, v, cache.table, cache.lengths, *written, *hints)
    return out, lse


def check_rows(verb: str, rows: int) -> None:
    """The ops refuse too, but only once their results have been allocated."""
    if rows > MAX_COUNT:
        raise RuntimeError(f"too many rows to {verb}: at most 2^30 over all heads; got {rows}")


def empty_results(q: Tensor, with_lse: bool) -> Result:
    return q.new_empty(q.shape), memory_order.empty_lse(q.transpose(1, 2)) if with_lse else None


def has_aligned_rows(x: Tensor) -> bool:
    """Whether every run of 8 channels of a 16-bit tensor is contiguous and 16-byte aligned."""
    steps = zip(x.shape[:3], x.stride(), strict=False)
    is_whole = x.stride(3) == 1 and x.shape[3] % 8 == 0 and x.data_ptr() % 16 == 0
    return is_whole and all(size == 1 or stride % 8 == 0 for size, stride in steps)


def merge(target: str, outs: Parts | None, lses: Parts, out: Tensor | None, lse: Tensor) -> None:
    """Merge 4-D HND parts into `out` and `lse`, which are new tensors or the first part itself."""
    if lse.data_ptr() == lses[0].data_ptr():  # an op's inputs must not alias its outputs
        first: tuple[Tensor | None, ...] = None, None
    else:
        first = None if outs is None else outs[0], lses[0]
    rest = None if outs is None else _after_first(outs), _after_first(lses)
    ops._merge.default(*first, *rest, out, lse, TARGET_NUMBERS[target])


def mend_rows(
    target: str, bias: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None
) -> None:
    """Rewrite the rows of SDPA's 4-D results that see no key, or whose bias absorbs the scores."""
    _mend_rows(bias, q, k, v, out, lse, TARGET_NUMBERS[target])


def _after_first(parts: Parts) -> Tensor:
    if isinstance(parts, Tensor):
        return parts[1:]
    return torch.stack(list(parts[1:])) if len(parts) > 2 else parts[-1][None][: len(parts) - 1]
