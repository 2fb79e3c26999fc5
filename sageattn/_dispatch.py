"""Planning a call on real tensors, and running it on the path that its plan names."""

import contextlib
import functools
import math
import os
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from . import (
    _checkpoint,
    _checks,
    _decode_check,
    _memory_order,
    _ops,
    _plan,
    _plan_recipe,
    _sdpa,
    _self_check,
    _shapes,
)
from ._options import MAX_COUNT, NO_WINDOW, Options, Request
from ._visibility import simplified, without_repeats

_VARIABLE = "SAGEATTN_PRECISION"
# os.environ.get raises and catches twice for an unset name, which every small call would feel.
_raw_setting = functools.partial(os.environ._data.get, os.environ.encodekey(_VARIABLE))  # type: ignore[attr-defined]


class Route(NamedTuple):
    plan: _plan.Plan
    options: Options
    with_lse: bool
    sdpa_layout: _sdpa.Layout | None  # if the plan is SDPA


def route(
    tensors: _checks.Signature, tensor_layout: str, request: Request, needs_gradients: bool = False
) -> Route | None:
    """Check and plan a call; None if its tensors are not yet regular."""
    if _self_check.postponed:  # a route that skipped its check must not be used again
        _self_check.postponed.clear()
        _route.cache_clear()
    settings = _raw_setting(), _sdpa.enabled_kernels()
    chosen = _route(tensors, tensor_layout, request, needs_gradients, settings)
    if chosen and not chosen.sdpa_layout and is_checkpointed(request):
        return _route(tensors, tensor_layout, request, True, settings)
    return chosen


def is_checkpointed(request: Request) -> bool:
    """Whether "auto" must plan as if for gradients, because the call will be repeated with them."""
    return request.precision == "auto" and _checkpoint.is_running()


def regular_route(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    request: Request,
    needs_gradients: bool = False,
) -> Route:
    """The route of regular HND tensors."""
    chosen = route(_checks.signature(q, k, v, mask), "HND", request, needs_gradients)
    if chosen is None:
        raise ValueError(f"q, k and v must be broadcast; got {q.shape}, {k.shape} and {v.shape}")
    return chosen


@functools.lru_cache(maxsize=1024)  # small calls feel each microsecond
def _route(
    tensors: _checks.Signature,
    tensor_layout: str,
    request: Request,
    needs_gradients: bool,
    _settings: object,  # planning reads them; here they keep old routes from outliving a change
) -> Route | None:
    _checks.check_signature(tensors, tensor_layout)
    shapes, strides, dtypes, devices = _checks.fields(tensors)
    q, k, v, *hnd_strides = (_shapes.in_hnd(x, tensor_layout) for x in (*shapes, *strides))
    if not _shapes.are_regular(q, k, v):
        return None
    options = simplified(request.options(), q[-2], k[-2])
    batch, mask = math.prod(q[:-3]), _checks.mask_of(tensors)
    problem = _plan.Problem(
        dtypes[0],
        (batch, *q[-3:]),
        (batch, *k[-3:]),
        v[-1],
        None if mask is None else mask.dtype,
        needs_gradients,
        has_mask_rows=mask is not None and mask.has_rows(),
    )
    hardware = _ops.hardware_of(devices[0])
    if hardware.architecture:
        fuses = _sdpa.fuses((q, k, v), hnd_strides, dtypes[0], devices[0], mask, options.is_causal)
        problem = problem._replace(torch_fuses=fuses)
    request = request._replace(is_causal=options.is_causal, window=options.window)
    chosen = plan(request, devices[0], problem)
    if chosen.backend != "sdpa":
        return Route(chosen, options, request.with_lse, None)
    layout = _sdpa.describe(q, v, hnd_strides, mask, request.is_stand_in)
    if len(q) == 4 and not request.is_stand_in:
        layout = layout._replace(mend_target=_mend_target(request, hardware, devices[0], problem))
    return Route(chosen, options, request.with_lse, layout)


def _mend_target(
    request: Request, hardware: _plan.Hardware, device: torch.device, problem: _plan.Problem
) -> str | None:
    """The target whose kernel can mend SDPA's rows after this masked call, if there is one."""
    can_mend = (
        problem.dtype in (torch.float16, torch.bfloat16)
        and problem.mask_dtype in (torch.bool, problem.dtype)
        and not request.is_causal
        and request.window == NO_WINDOW
        and max(math.prod(problem.q[:3]), problem.k[2]) <= MAX_COUNT
    )
    if not can_mend or not hardware.architecture or _decode_check.of_mending(hardware, device):
        return None
    return hardware.architecture.target


def plan(request: Request, device: torch.device, problem: _plan.Problem) -> _plan.Plan:
    """`_plan.choose` for this process: its environment, its device, and the notices it has had."""
    if request.precision == "auto" and request.auto_precision is None:
        setting = os.environ.get(_VARIABLE) or "auto"
        if setting not in _checks.PRECISIONS:
            raise _checks.bad_choice(_VARIABLE, setting, _checks.PRECISIONS)
        request = request._replace(auto_precision=setting)
    hardware = _ops.hardware_of(device)
    chosen = _plan.choose(request, hardware, problem)
    if device.type == "cuda" and (message := _plan.notice(request, hardware, problem)):
        notice(message)
    architecture = hardware.architecture
    if not architecture or not architecture.needs_self_check or chosen.backend == "sdpa":
        return chosen
    if fault := _self_check.fault_of(chosen, device, problem.dtype, problem.q[3]):
        chosen = _plan.after_fault(request, chosen, fault)
        notice(f"sageattn uses torch's SDPA, because {chosen.reason}")
    return chosen


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, chosen: Route
) -> tuple[Tensor, Tensor | None]:
    """Attention on regular HND tensors that need no gradients."""
    plan, options, with_lse, sdpa_layout = chosen
    if sdpa_layout:
        return _sdpa.attend(q, k, v, mask, options, with_lse, sdpa_layout)
    if q.dim() != 4:
        return _attend_folded(q, k, v, mask, chosen)
    if plan.backend == "reference":
        return attend_by_reference(plan, q, k, v, mask, options, with_lse)
    return _ops.attend(variant_of(plan, q.dtype), q, k, v, mask, options, with_lse)


def attend_in_less_memory(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, chosen: Route, request: Request
) -> tuple[Tensor, Tensor | None]:
    """For an "auto" call whose scratch could not be had: one KV head at a time, or else SDPA."""
    with contextlib.suppress(torch.OutOfMemoryError):
        return _attend_by_heads(q, k, v, mask, chosen)
    return attend(q, k, v, mask, regular_route(q, k, v, mask, request._replace(lacks_memory=True)))


def _attend_by_heads(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, chosen: Route
) -> tuple[Tensor, Tensor | None]:
    out, lse = torch.empty_like(q), _ops.empty_lse(q) if chosen.with_lse else None
    mask = None if mask is None else mask.expand(*q.shape[:-1], k.shape[-2])
    group = q.shape[-3] // k.shape[-3]
    for head in range(k.shape[-3]):
        heads = head * group, group
        inputs = q.narrow(-3, *heads), k.narrow(-3, head, 1), v.narrow(-3, head, 1)
        part, part_lse = attend(*inputs, None if mask is None else mask.narrow(-3, *heads), chosen)
        out.narrow(-3, *heads).copy_(part)
        if lse is not None and part_lse is not None:
            lse.narrow(-2, *heads).copy_(part_lse)
    return out, lse


def variant_of(plan: _plan.Plan, dtype: torch.dtype) -> _ops.Variant:
    return _ops.variant_of(plan.backend, plan.precision, plan.qk_dtype or "int8", dtype)


def attend_by_reference(
    plan: _plan.Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    with_lse: bool,
    sample: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    is_causal, window, scale = options
    out, lse = _plan_recipe.function(plan)(
        q, k, v, is_causal, scale, attn_mask=mask, window_size=window, query_sample=sample
    )
    return torch.empty_like(q).copy_(out), lse if with_lse else None


def _attend_folded(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, chosen: Route
) -> tuple[Tensor, Tensor | None]:
    batch = q.shape[:-3]
    mask = None if mask is None else _shapes.folded(without_repeats(mask), batch)
    out, lse = attend(
        _shapes.folded(q, batch), _shapes.folded(k, batch), _shapes.folded(v, batch), mask, chosen
    )
    strides = _memory_order.output_strides(q.shape, q.stride(), q.shape[-1])
    out = _memory_order.with_strides(out.view(q.shape), strides)
    return out, None if lse is None else lse.view(q.shape[:-1])


@functools.cache
def notice(message: str, stacklevel: int = 7) -> None:
    warnings.warn(message, stacklevel=stacklevel)
