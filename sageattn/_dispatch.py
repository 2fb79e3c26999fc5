"""Running a checked call on the path that its plan names."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import _architectures, _checks, _ops, _plan, _sdpa, reference
from ._options import Options


class Route(NamedTuple):
    plan: _plan.Plan
    sdpa_layout: _sdpa.Layout | None  # if the plan is SDPA


@functools.lru_cache(maxsize=1024)  # small calls feel each microsecond
def route(tensors: _checks.Signature, tensor_layout: str, is_causal: bool, precision: str) -> Route:
    """Check and plan a call."""
    _checks.check_signature(tensors, tensor_layout)
    shapes, strides, dtypes, devices = _checks.fields(tensors)
    q, k, v, *hnd_strides = (
        (*x[:-3], x[-2], x[-3], x[-1]) if tensor_layout == "NHD" else tuple(x)
        for x in (*shapes, *strides)
    )
    hardware = _ops.hardware_of(devices[0])
    if precision == "auto" and devices[0].type == "cuda" and hardware.architecture is None:
        _notice(f"sageattn has no kernels for {hardware.name} in this build, and uses torch's SDPA")
    plan = _plan.choose(precision, hardware, dtypes[0], q, k, v, is_causal)
    return Route(plan, _sdpa.describe(q, v, hnd_strides) if plan.backend == "sdpa" else None)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    chosen: Route,
) -> tuple[Tensor, Tensor | None]:
    """Attention on HND tensors that need no gradients."""
    plan, sdpa_layout = chosen
    if sdpa_layout:
        return _sdpa.attend(q, k, v, is_causal, scale, with_lse, sdpa_layout)
    if plan.backend == "reference":
        out, lse = _reference_of(plan.precision)(q, k, v, is_causal, scale)
        return torch.empty_like(q).copy_(out), lse if with_lse else None
    variant = _ops.variant_of(plan.backend, plan.precision, "int8", q.dtype)
    return _ops.attend(variant, q, k, v, None, Options(is_causal, scale=scale), with_lse)


def _reference_of(precision: str) -> Callable[..., tuple[Tensor, Tensor]]:
    if precision == "accurate":
        return reference.accurate
    return reference.fast_int8 if _architectures.stand_in() else reference.fast


@functools.cache
def _notice(message: str) -> None:
    warnings.warn(message, stacklevel=4)
