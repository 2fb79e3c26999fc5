"""The native ops of the 8-bit KV cache. `reference/_byte_cache.py` states what each computes."""

import torch
from torch import Tensor

from ..._core import memory_order
from ..._core.byte_cache import FINDINGS, TALLIES, ByteCache, Verdict
from ..._core.types import Options, Result, scale_of
from .attention import scalars
from .kvcache import check_rows
from .library import TARGET_NUMBERS, ops


def edit(
    cache: ByteCache,
    kind: int,
    k: Tensor | None,
    v: Tensor | None,
    count: int,
    counts: Tensor | None,
) -> None:
    ops._edit_cache.default(*_described(cache), kind, k, v, count, counts)


def widen(cache: ByteCache, k: Tensor, v: Tensor) -> None:
    ops._widen_cache.default(*_described(cache), k, v)


def survey(cache: ByteCache, q: Tensor, v: Tensor, options: Options) -> Tensor:
    findings = q.new_empty((FINDINGS, *q.shape[:2]), dtype=torch.float32)
    ops._survey_cache.default(*_described(cache), q, v, findings, scale_of(q, options.scale))
    return findings


def vouch(
    cache: ByteCache,
    q: Tensor,
    options: Options,
    result: Result,
    findings: Tensor,
    counts: Tensor | None,
    verdict: Verdict,
) -> None:
    tested = q, None, findings, counts, *result, *verdict
    ops._vouch.default(*_described(cache), *tested, *scalars(q, options)[1:])


def decode(
    cache: ByteCache,
    q: Tensor,
    options: Options,
    mask: Tensor | None,
    verdict: Verdict,
    splits: int,
) -> Result:
    rows, columns = q.shape[:3], cache.rows.shape[4] + TALLIES
    check_rows("decode", rows.numel())
    out, lse = memory_order.empty_results(q, True)
    decoded = q.new_empty((*rows, columns), dtype=torch.float32)
    scratch = decoded.new_empty(splits * rows.numel() * (columns + 1)) if splits > 1 else None
    mask = None if mask is None else mask.expand(*rows, -1)
    described, numbers = _described(cache), scalars(q, options)[1:]
    ops._decode_bytes.default(*described, q, mask, decoded, lse, scratch, splits, *numbers)
    ops._vouch.default(*described, q, decoded, None, None, out, lse, *verdict, *numbers)
    return out, lse


def _described(cache: ByteCache) -> tuple[object, ...]:
    assert cache.target is not None
    return *cache[:4], TARGET_NUMBERS[cache.target]
