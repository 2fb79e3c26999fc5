"""Telling a caller which heads tripped the guard."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

_reports: ContextVar[tuple[list[Tensor], ...]] = ContextVar("reports", default=())


@contextlib.contextmanager
def watch_guard() -> Iterator[list[Tensor]]:
    """Collect a tensor for each quantized call that this thread makes inside the `with` block.

    Each is bool (batch, heads), on q's device, with a row for each sequence of a packed batch. It
    is True where the guard had some of a head's queries computed in 16 bits.
    """
    report: list[Tensor] = []
    token = _reports.set((*_reports.get(), report))
    try:
        yield report
    finally:
        _reports.reset(token)


def new_entry(q: Tensor, offsets: int = 0) -> Tensor | None:
    """What a call on this HND q should mark, if anyone is watching.

    The kernels give a packed batch one more sample at each end, which the caller does not see.
    """
    if not (reports := _reports.get()):
        return None
    tripped = q.new_zeros(offsets + 1 if offsets else q.shape[0], q.shape[1], dtype=torch.bool)
    for report in reports:
        report.append(tripped[1:-1] if offsets else tripped)
    return tripped
