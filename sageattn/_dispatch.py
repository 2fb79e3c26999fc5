"""Running a checked call on the path that its plan names."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _memory_order, _ops, _plan, _sdpa, reference


def plan(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, precision: str) -> _plan.Plan:
    target, has_kernels = _ops.target_of(q.device)
    return _plan.choose(
        precision, target, has_kernels, q.dtype, q.shape, k.shape, v.shape, is_causal
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    precision: str,
) -> tuple[Tensor, Tensor | None]:
    """Attention on HND tensors that need no gradients."""
    chosen = plan(q, k, v, is_causal, precision)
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
_library = torch.library.Library("sageattn", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "_attention(Tensor q, Tensor k, Tensor v, bool is_causal, float? scale, bool with_lse, "
    "str precision) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
)


@torch.library.impl("sageattn::_attention", "CompositeExplicitAutograd", lib=_library)
def _attention(*arguments: Any) -> list[Tensor]:
    return [x for x in attend(*arguments) if x is not None]


@torch.library.register_fake("sageattn::_attention", lib=_library)
def _shapes_of_attention(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, with_lse: bool, _: str
) -> list[Tensor]:
    out = _memory_order.empty_output(q, v.shape[-1])
    return [out, _ops.empty_lse(q)] if with_lse else [out]


def attend_as_op(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """`attend`, through the dispatcher."""
    out, *lse = torch.ops.sageattn._attention(*arguments)
    return out, lse[0] if lse else None
