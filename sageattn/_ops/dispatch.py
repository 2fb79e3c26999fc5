"""Planning a call in this process: with its settings, its GPU, its checks and its notices."""

import functools
import inspect
import itertools
import logging
import math
import traceback
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends import decode_check, sdpa, self_check, trial
from .._backends.native import library
from .._core import checks, masks, settings, shapes, torch_private, tracing
from .._core.recipes import EXACT
from .._core.targets import Target
from .._core.types import (
    MAX_COUNT,
    MAX_HEAD_DIM,
    SDPA,
    Hardware,
    Options,
    Plan,
    Problem,
    SparseCall,
)
from .._plan import attention as planner


class Route(NamedTuple):
    """All that a call can work out from its signature, once."""

    plan: Plan
    options: Options  # with their band simplified
    sdpa_layout: sdpa.Layout | None  # if the plan is SDPA


def route(
    tensors: checks.Signature,
    tensor_layout: str,
    options: Options,
    needs_gradients: bool = False,
    sparse_call: SparseCall | None = None,
) -> Route | None:
    """Check and plan a call; None if its tensors are not yet regular."""
    if (variance := options.stored_variance) is not None:  # no plan depends on it
        options = options._replace(stored_variance=None)
        found = route(tensors, tensor_layout, options, needs_gradients, sparse_call)
        return found and found._replace(options=found.options._replace(stored_variance=variance))
    switches = _switches()
    chosen = _route(tensors, tensor_layout, options, needs_gradients, sparse_call, switches)
    if chosen and not chosen.sdpa_layout and is_checkpointed(options):
        return _route(tensors, tensor_layout, options, True, sparse_call, switches)
    return chosen


def remembered_plan(options: Options, device: torch.device, problem: Problem) -> Plan:
    """For calls that have no route."""
    return _plan(options, device, problem, _switches())


def _switches() -> object:
    """Planning reads them. In a cache's key, they keep old plans from outliving a change."""
    if self_check.postponed:  # a plan that skipped its check must not be used again
        self_check.postponed.clear()
        forget_plans()
    return settings.snapshot(), torch_private.enabled_sdpa_kernels()


def forget_plans() -> None:
    _route.cache_clear()
    _plan.cache_clear()


@functools.lru_cache(maxsize=1024)
def _plan(options: Options, device: torch.device, problem: Problem, _switches: object) -> Plan:
    return plan(options, device, problem)


def regular_route(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    sparse_call: SparseCall | None = None,
) -> Route:
    """The route of regular HND tensors."""
    needs_gradients = tracing.needs_gradients(q, k, v, mask, options.precision)
    chosen = route(checks.signature(q, k, v, mask), "HND", options, needs_gradients, sparse_call)
    if chosen is None:
        raise ValueError(f"q, k and v must be broadcast; got {q.shape}, {k.shape} and {v.shape}")
    return chosen


def is_checkpointed(options: Options) -> bool:
    """Whether "auto" must plan as if for gradients, because the call will be repeated with them."""
    return options.precision == "auto" and tracing.is_checkpointed()


@functools.lru_cache(maxsize=1024)  # small calls feel each microsecond
def _route(
    tensors: checks.Signature,
    tensor_layout: str,
    options: Options,
    needs_gradients: bool,
    sparse_call: SparseCall | None,
    _switches: object,
) -> Route | None:
    checks.check_signature(tensors, tensor_layout)
    sizes, strides, (dtype, *_), (device, *_) = checks.fields(tensors)
    q, k, v, *hnd_strides = (shapes.in_hnd(x, tensor_layout) for x in (*sizes, *strides))
    if not shapes.are_regular(q, k, v):
        return None
    options, mask = masks.simplified(options, q[-2], k[-2]), checks.mask_of(tensors)
    hardware, batch = library.hardware_of(device), math.prod(q[:-3])
    problem = Problem(
        dtype,
        (batch, *q[-3:]),
        (batch, *k[-3:]),
        v[-1],
        None if mask is None else mask.dtype,
        mask is not None and masks.has_rows(mask.shape, mask.strides),
        needs_gradients,
        may_be_sparse=len(q) == 4,
        sparse_call=sparse_call,
        torch_fuses=hardware.target is None
        or bool(sdpa.fused_kernel((q, k, v), hnd_strides, dtype, device, mask, options.is_causal)),
        mask_planes=1 if mask is None else masks.count_planes(mask.shape, mask.strides),
    )
    chosen = plan(options, device, problem)
    if chosen.backend != "sdpa":
        return Route(chosen, options, None)
    mend_target = _mend_target(options, hardware, device, problem) if len(q) == 4 else None
    return Route(chosen, options, sdpa.describe(q, v, hnd_strides, mask, mend_target))


def plan(options: Options, device: torch.device, problem: Problem) -> Plan:
    if options.precision == "auto":
        options = options._replace(
            auto_precision=options.auto_precision or settings.precision(),
            auto_sparse=options.auto_sparse or settings.sparse(),
        )
    hardware = library.hardware_of(device)
    _announce(device, hardware.name, hardware.target)
    if device.type == "cuda" and (message := planner.notice(options, hardware, problem)):
        notice(message)
    kernels = device, problem.dtype, problem.q[3]
    if planner.wants_trial(options, hardware, problem):
        hardware = hardware._replace(timings=trial.timings(hardware, *kernels))
    faults = trial.faults(hardware, *kernels)
    for name in faults.keys() - {SDPA}:
        notice(f"sageattn does without some kernels, because {faults[name]}")

    chosen, sdpa_fault = planner.choose(options, hardware, problem), faults.get(SDPA)
    if chosen.backend == "sdpa" and _checks_sdpa_at_once(hardware, problem):
        sdpa_fault = sdpa_fault or trial.sdpa_fault(*kernels)
    if sdpa_fault:
        notice(f"{sdpa_fault}; sageattn stands in for it where it can, but try another torch")
        chosen = planner.choose(options, hardware, problem._replace(torch_fuses=False))
    if chosen.backend == "sdpa":
        return chosen

    fault = faults.get(chosen.recipe.name) or self_check.of_plan(chosen, hardware, *kernels)
    if fault is None:
        return chosen
    if sdpa_fault:
        raise RuntimeError(f"{sdpa_fault}, and {fault}")
    if options.precision != "auto":
        raise RuntimeError(f"{fault}. Meanwhile precision='auto' uses SDPA in their place")
    notice(f"sageattn uses torch's SDPA, because {fault}")
    return Plan(EXACT, "sdpa", fault)


def _checks_sdpa_at_once(hardware: Hardware, problem: Problem) -> bool:
    """A Radeon's is so often broken that the check cannot wait for a long call and its trial."""
    is_ours = problem.dtype in (torch.float16, torch.bfloat16) and 0 < problem.q[3] <= MAX_HEAD_DIM
    return is_ours and hardware.target is not None and hardware.target.is_amd


def _mend_target(
    options: Options, hardware: Hardware, device: torch.device, problem: Problem
) -> str | None:
    """The target whose kernel can mend SDPA's rows after this masked call, if there is one."""
    can_mend = (
        problem.dtype in (torch.float16, torch.bfloat16)
        and problem.mask_dtype in (torch.bool, problem.dtype)
        and not (options.is_banded or options.is_stand_in)
        and max(math.prod(problem.q[:3]), problem.k[2]) <= MAX_COUNT
    )
    if not can_mend or not hardware.target or decode_check.of_mending(hardware, device):
        return None
    return hardware.target.name


@functools.cache
def _announce(device: torch.device, gpu: str, target: Target | None) -> None:
    kernels = f"its {target.name} kernels" if target else "no kernels"
    logging.getLogger("sageattn").info("sageattn is on, with %s for %s (%s)", kernels, device, gpu)


@functools.cache
def notice(message: str) -> None:
    """A warning, given once, that names the first line outside this package."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    ours = itertools.takewhile(lambda name: name.startswith("sageattn."), modules)
    warnings.warn(message, stacklevel=1 + len(list(ours)))
