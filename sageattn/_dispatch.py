"""Running a checked call on the path that its plan names."""

import functools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from . import _architectures, _checks, _ops, _plan, _sdpa, reference


@functools.lru_cache(maxsize=1024)  # small calls feel each microsecond
def plan(
    tensors: _checks.Signature, tensor_layout: str, is_causal: bool, precision: str
) -> _plan.Plan:
    _checks.check_signature(tensors, tensor_layout)
    shapes, dtypes, devices = tensors
    q, k, v = (
        (*s[:-3], s[-2], s[-3], s[-1]) if tensor_layout == "NHD" else tuple(s) for s in shapes
    )
    hardware = _ops.hardware_of(devices[0])
    if precision == "auto" and devices[0].type == "cuda" and hardware.architecture is None:
        _notice(f"sageattn has no kernels for {hardware.name} in this build, and uses torch's SDPA")
    return _plan.choose(precision, hardware, dtypes[0], q, k, v, is_causal)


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
        out, lse = _reference_of(chosen.precision)(q, k, v, is_causal, scale)
        return torch.empty_like(q).copy_(out), lse if with_lse else None
    return _ops.attend(q, k, v, is_causal, scale, with_lse, chosen)


def _reference_of(precision: str) -> Callable[..., tuple[Tensor, Tensor]]:
    if precision == "accurate":
        return reference.accurate
    return reference.fast_int8 if _architectures.stand_in() else reference.fast


@functools.cache
def _notice(message: str) -> None:
    warnings.warn(message, stacklevel=4)
