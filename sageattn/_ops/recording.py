"""Measuring calls for a report. Callers look at `logs` first, so that nothing runs without one."""

import contextlib
import functools
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._core import checks, masks, torch_private, tracing, watch
from .._core.recipes import EXACT
from .._core.types import NO_WINDOW, Options, Plan, Shape

_SAMPLED_QUERIES = 64


@dataclass
class Call:
    """One row of a report. None marks what was not known or not measured."""

    path: str
    reason: str
    step: int | None = None
    layer: int | None = None
    q_shape: Shape | None = None  # HND
    k_shape: Shape | None = None
    seconds: float = 0.0
    sdpa_seconds: float | None = None
    density: float | None = None
    heads: int = 0  # those that the guard checked, in all samples
    guarded_heads: int = 0
    error: float | None = None


class Place(NamedTuple):
    """Where in a model a call is made, and why it is not what the model's settings ask for."""

    step: int | None = None
    layer: int | None = None
    reason: str | None = None


logs: list[list[Call]] = []  # one for each report that is on
_place: ContextVar[Place | None] = ContextVar("place", default=None)
current: "ContextVar[Measurement | None]" = ContextVar("measurement", default=None)
_sdpa_seconds: dict[object, float | None] = {}


@contextlib.contextmanager
def at(place: Place) -> Iterator[None]:
    token = _place.set(place)
    try:
        yield
    finally:
        _place.reset(token)


class Measurement:
    """Times its `with` block as one call. It keeps no input, so the block may free them."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        step, layer, reason = _place.get() or Place()
        path = f"{'sparse ' * plan.is_sparse}{plan.precision} on {plan.backend}"
        is_sdpa = plan.backend == "sdpa"
        self._call = Call("SDPA" if is_sdpa else path, reason or plan.reason, step, layer)
        self._device, self._stack = device, contextlib.ExitStack()
        # A call inside another is part of it, and nothing may wait while a graph is captured.
        self.is_on = bool(logs) and not (current.get() or tracing.is_capturing(device))
        self._sample: tuple[slice, Tensor] | None = None
        self.out: Tensor | None = None  # the block sets these two, if it has them
        self.density: Tensor | None = None

    @classmethod
    def of(
        cls, plan: Plan, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
    ) -> "Measurement":
        """It also compares the call with SDPA. The tensors are regular and HND."""
        self = cls(plan, q.device)
        self._call.q_shape, self._call.k_shape = tuple(q.shape), tuple(k.shape)
        if self.is_on and plan.backend != "sdpa" and q.numel() and k.numel():
            with (
                contextlib.suppress(torch.OutOfMemoryError),  # the call itself may still fit
                torch_private.without_function_hooks(),
                torch.autocast(q.device.type, enabled=False),
            ):
                self._call.sdpa_seconds = _time_of_sdpa(q, k, v, mask, options)
                self._sample = _exact_rows(q, k, v, mask, options)
        return self

    def __enter__(self) -> "Measurement":
        if self.is_on:
            self._stack.callback(current.reset, current.set(self))
            self._tripped = self._stack.enter_context(watch.watch_guard())
            self._start = _now(self._device)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._stack.close()
        if failure or not self.is_on:
            return
        call = self._call
        call.seconds = _now(self._device) - self._start
        if call.path == "SDPA":
            call.sdpa_seconds = call.seconds
        call.heads = sum(x.numel() for x in self._tripped)
        call.guarded_heads = sum(int(x.sum()) for x in self._tripped)
        if self.density is not None:
            call.density = float(self.density.mean())
        if self._sample and self.out is not None:
            rows, exact = self._sample
            difference = (self.out[..., rows, :] - exact).abs().sum()
            call.error = float(difference / exact.abs().sum().clamp_min(torch.finfo().tiny))
        for log in logs:
            log.append(call)


def left_to_torch(reason: str, q: Tensor) -> contextlib.AbstractContextManager[object]:
    """For a block that calls SDPA without asking for a plan, in eager or compiled code."""
    if torch.compiler.is_compiling() or not logs:
        return contextlib.nullcontext()
    return Measurement(Plan(EXACT, "sdpa", reason), q.device)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _time_of_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> float | None:
    """Measured once for each kind of call. None if SDPA cannot run it."""
    key = checks.signature(q, k, v, mask), options.is_causal
    if options.window != NO_WINDOW:
        return None
    if key not in _sdpa_seconds:
        _sdpa_seconds[key] = None
        with contextlib.suppress(RuntimeError):  # it refuses the mask, or runs out of memory
            for _ in range(2):  # the first call loads its kernel
                start, is_grouped = _now(q.device), q.shape[-3] != k.shape[-3]
                torch_private.sdpa(q, k, v, mask, 0.0, options.is_causal, enable_gqa=is_grouped)
            _sdpa_seconds[key] = _now(q.device) - start
    return _sdpa_seconds[key]


def _exact_rows(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
) -> tuple[slice, Tensor]:
    """Evenly spaced rows of the output in float32, one KV head at a time to need little memory."""
    queries, keys, kv_heads = q.shape[-2], k.shape[-2], k.shape[-3]
    stride = queries // _SAMPLED_QUERIES | 1  # odd, or all could be in one column of a picture
    rows = slice(stride // 2, None, stride)
    visibility = masks.Visibility(queries, keys, options.is_causal, options.window, mask)
    sample = q[..., rows, :].float()
    bias = visibility.bias(rows, q.device, torch.float32).expand(*sample.shape[:-1], keys)
    heads = zip(*(x.chunk(kv_heads, -3) for x in (sample, k, v, bias)), strict=True)
    exact = functools.partial(reference.exact, sm_scale=options.scale)
    parts = [exact(q, k, v, attn_mask=bias)[0] for q, k, v, bias in heads]
    return rows, torch.cat(parts, -3)
