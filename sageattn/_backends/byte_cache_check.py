"""The self-check of the 8-bit KV cache's kernels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._core.byte_cache import APPEND, ROLL, ByteCache, Verdict, stored_width
from .._core.types import Hardware, Options
from ..reference import _byte_cache as reference
from . import self_check
from .native import byte_cache as native
from .self_check import MismatchError, Trial

_CAPACITY, _SINKS, _FIRST, _SECOND = 181, 5, 150, 70  # each warp makes several steps, in a ring
_OPTIONS = Options(window=(170, 0), with_lse=True)


def fault(hardware: Hardware, device: torch.device, head_dim: int) -> str | None:
    target = hardware.target and hardware.target.name
    arguments = target, device, stored_width(head_dim)
    return self_check.report("kernels of the 8-bit cache", hardware, trials, *arguments)


def trials(target: str, device: torch.device, width: int) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, heads, rows, width, generator=generator, dtype=torch.bfloat16)
        for heads, rows in ((6, 7), (2, _FIRST + _SECOND), (2, _FIRST + _SECOND))
    )
    k[:, :, -30:] *= 2  # so that sums are rescaled
    q[:, -1] *= 64  # which no cache can serve
    exact, expected = _run(reference, None, q, k, v)
    got, results = _run(native, target, *(x.to(device) for x in (q, k, v)))
    for name, x in got.items():
        if not torch.equal(x.cpu(), exact[name]):
            raise MismatchError(f"its {name} differ")
    for (out, lse), (expected_out, expected_lse) in zip(results, expected, strict=True):
        yield "decoded", (out[:, :-1], lse[:, :-1]), (expected_out[:, :-1], expected_lse[:, :-1])


def _run(
    backend: Any, target: str | None, q: Tensor, k: Tensor, v: Tensor
) -> tuple[dict[str, Tensor], list[tuple[Tensor, Tensor]]]:
    """What must equal the reference's, and the results of decoding."""
    rows = k.new_zeros((2, *k.shape[:2], _CAPACITY, k.shape[3]), dtype=torch.uint8)
    scales, occupancy = k.new_zeros((*rows.shape[1:4], 2)), k.new_zeros((1, 4), dtype=torch.int32)
    cache = ByteCache(rows, scales, occupancy, _SINKS, target)
    backend.edit(cache, APPEND, k[:, :, :_FIRST], v[:, :, :_FIRST], _FIRST, None)
    backend.edit(cache, ROLL, k, v, _SECOND, None)
    wide = torch.empty_like(rows, dtype=k.dtype)
    backend.widen(cache, wide[0].clone(), wide[1])

    unserved = q.new_zeros((3, *q.shape[:2]), dtype=torch.bool)
    *of_decoding, of_mainloop = (Verdict(marks, 0, _CAPACITY) for marks in unserved)
    results = [
        backend.decode(cache, q, _OPTIONS, None, verdict, splits)
        for verdict, splits in zip(of_decoding, (1, 5), strict=True)
    ]
    out = q.clone()
    out[:, 0] /= 1000  # as if its values cancelled
    findings = backend.survey(cache, q, wide[1], _OPTIONS)
    backend.vouch(cache, q, _OPTIONS, (out, None), findings, None, of_mainloop)
    exact = {"bytes": rows, "scales": scales, "widened values": wide[1], "refusals": unserved}
    return exact, results
