"""Merging checked parts, eager or traced: by the kernel, or by its reference."""

import torch
from torch import Tensor

from .. import reference
from .._backends import decode_check
from .._backends.native import kvcache as native
from .._backends.native import library
from .._core import shapes, tracing
from .._core.types import MAX_COUNT, Parts
from . import define, dispatch


def check_rows(rows: int, device: torch.device) -> None:
    """Only the kernel has a limit."""
    if rows > MAX_COUNT:
        hardware = library.hardware_of(device)
        if hardware.target and not decode_check.of_merge(hardware, device):
            native.check_rows("merge", rows)


def merge(outs: Parts | None, lses: Parts, tensor_layout: str) -> tuple[Tensor | None, Tensor]:
    if tracing.is_traced(lses[0]):
        *out, lse = _op([] if outs is None else list(outs), list(lses), tensor_layout)
        return out[0] if out else None, lse
    results = None if outs is None else torch.empty_like(outs[0]), torch.empty_like(lses[0])
    _write(outs, lses, tensor_layout, *results)
    return results


def merge_into_first(outs: Parts | None, lses: Parts, tensor_layout: str) -> None:
    first = None if outs is None else outs[0], lses[0]
    if tracing.is_traced(lses[0]):
        _copy(merge(outs, lses, tensor_layout), first)
    else:
        _write(outs, lses, tensor_layout, *first)
        torch.autograd.graph.increment_version([x for x in first if x is not None])


def _write(
    outs: Parts | None, lses: Parts, tensor_layout: str, out: Tensor | None, lse: Tensor
) -> None:
    def with_batch(x: Tensor) -> Tensor:
        return x.unsqueeze(-3) if lacks_batch else x

    def in_hnd(x: Tensor) -> Tensor:
        return shapes.swapped(x.unsqueeze(-4) if lacks_batch else x, tensor_layout)

    lacks_batch = lse.dim() == 2
    lses = with_batch(lses) if isinstance(lses, Tensor) else [with_batch(x) for x in lses]
    if outs is not None:
        outs = in_hnd(outs) if isinstance(outs, Tensor) else [in_hnd(x) for x in outs]
    results = None if out is None else in_hnd(out), with_batch(lse)

    hardware = library.hardware_of(lse.device)
    if fault := decode_check.of_merge(hardware, lse.device):
        dispatch.notice(f"merge_attention_states runs in plain PyTorch: {fault}")
    if hardware.target and not fault:
        native.merge(hardware.target.name, outs, lses, *results)
    else:
        _copy(reference.merge(outs, lses), results)


def _copy(sources: tuple[Tensor | None, ...], destinations: tuple[Tensor | None, ...]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        if source is not None and destination is not None:
            destination.copy_(source)


def _shapes_only(outs: list[Tensor], lses: list[Tensor], tensor_layout: str) -> list[Tensor]:
    return [torch.empty_like(x) for x in (*outs[:1], lses[0])]


def _kernel(outs: list[Tensor], lses: list[Tensor], tensor_layout: str) -> list[Tensor]:
    check_rows(lses[0].numel(), lses[0].device)
    *out, lse = results = _shapes_only(outs, lses, tensor_layout)
    _write(outs or None, lses, tensor_layout, out[0] if out else None, lse)
    return results


# Opaque, or a compiler would fuse the reference's products with its sums.
_op = define.forward_only_op("_merge_states", _kernel, _shapes_only)
