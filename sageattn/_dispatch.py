"""Running a checked call on the path that its plan names."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from . import _checks, _memory_order, _ops, _plan, _sdpa, reference


@functools.lru_cache(
    maxsize=1024
)  # a model repeats a few calls, and small ones feel each microsecond
def plan(
    tensors: _checks.Signature, tensor_layout: str, is_causal: bool, precision: str
) -> _plan.Plan:
    _checks.check_signature(tensors, tensor_layout)
    shapes, dtypes, devices = tensors
    q, k, v = (
        (*s[:-3], s[-2], s[-3], s[-1]) if tensor_layout == "NHD" else tuple(s) for s in shapes
    )
    return _plan.choose(precision, _ops.hardware_of(devices[0]), dtypes[0], q, k, v, is_causal)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    chosen: _plan.Plan,
) -> tuple[Tensor, Tensor | None]:
    """Attention on HND tensors that need no gradients."""
    if chosen.backend == "sdpa":
        return _sdpa.attend(q, k, v, is_causal, scale, with_lse)
    if scale is None:
        scale = 1 / math.sqrt(q.shape[-1])
    if chosen.backend == "reference":
        recipe = reference.fast if chosen.precision == "fast" else reference.accurate
        out, lse = recipe(q, k, v, is_causal, scale)
        return _memory_order.follow(q, out), lse if with_lse else None
    return _ops.attend(q, k, v, is_causal, scale, with_lse, chosen.precision)


# Tracers see `attend` as one op. It plans when it runs, so a graph with dynamic shapes holds no
# guard on the size from which quantizing pays.
_library = torch.library.Library("sageattn", "FRAGMENT")
_library.define(
    "_attention(Tensor q, Tensor k, Tensor v, bool is_causal, float? scale, bool with_lse, "
    "str precision) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    precision: str,
) -> list[Tensor]:
    chosen = plan(_checks.signature(q, k, v), "HND", is_causal, precision)
    return [x for x in attend(q, k, v, is_causal, scale, with_lse, chosen) if x is not None]


def _shapes_of_attention(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, with_lse: bool, _: str
) -> list[Tensor]:
    out = _memory_order.empty_output(q, v.shape[-1])
    return [out, _ops.empty_lse(q)] if with_lse else [out]


_library.impl("_attention", _attention, "CompositeExplicitAutograd")
torch.library.register_fake("sageattn::_attention", _shapes_of_attention, lib=_library)


def attend_as_op(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """`attend`, through the dispatcher."""
    out, *lse = torch.ops.sageattn._attention(*arguments)
    return out, lse[0] if lse else None
