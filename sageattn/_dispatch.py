"""Running a checked call on the path that its plan names."""

import functools
import math

import torch
from torch import Tensor

from . import _checks, _ops, _plan, _sdpa, reference


@functools.lru_cache(maxsize=1024)  # small calls feel each microsecond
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
        return torch.empty_like(q).copy_(out), lse if with_lse else None
    return _ops.attend(q, k, v, is_causal, scale, with_lse, chosen.precision)
