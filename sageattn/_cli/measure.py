"""Measuring the time, the memory and the error of a call."""

import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.native import library

Call = Callable[[], object]

_ROUNDS = 5


class Error(NamedTuple):
    cosine: float
    relative_l1: float

    def line_with(self, lse_error: float) -> str:
        return f"cosine {self.cosine:.6f}  relative L1 {self.relative_l1:.2%}  LSE {lse_error:.4f}"


def error(out: Tensor, exact: Tensor) -> Error:
    out, exact = out.double().flatten(), exact.double().flatten()
    return Error(
        float(out @ exact / (out.norm() * exact.norm())),
        float((out - exact).abs().sum() / exact.abs().sum()),
    )


def choose_device() -> tuple[str, str]:
    """The device that can run the quantized recipes here, and a sentence that says so."""
    if not torch.cuda.is_available():
        return "cpu", "No GPU: the recipes run in plain PyTorch, which shows error and not speed."
    name, target, *_ = library.hardware_of(torch.device("cuda"))
    gpu = f"{torch.cuda.get_device_name()} ({name})"
    if target:
        return "cuda", f"GPU: {gpu}, torch {torch.__version__}."
    return "cpu", f"No kernels for {gpu}, which gets SDPA. The recipes run in PyTorch on the CPU."


def seconds(calls: dict[str, Call], device: str, round_seconds: float = 0.2) -> dict[str, float]:
    """The median time of each call, over rounds in which the calls take turns in shuffled order.

    The default round is long enough for a power-limited GPU to settle on its clock.
    """
    if device == "cpu":
        return {name: mean_seconds(call, 1, device) for name, call in calls.items()}
    counts = {name: _count_for_a_round(call, device, round_seconds) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    order, draw = list(calls), random.Random(0)
    for _ in range(_ROUNDS):
        draw.shuffle(order)  # a call inherits the heat of the one before it
        for name in order:
            times[name].append(mean_seconds(calls[name], counts[name], device))
    return {name: statistics.median(each) for name, each in times.items()}


def extra_bytes(call: Call) -> int:
    """The GPU memory that a call takes at its peak and does not return."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


def _count_for_a_round(call: Call, device: str, round_seconds: float) -> int:
    call()
    count = max(1, int(round_seconds / 10 / mean_seconds(call, 1, device)))
    return max(1, round(round_seconds / mean_seconds(call, count, device)))


def mean_seconds(call: Call, count: int, device: str) -> float:
    """Of so many calls in a row. By itself it serves a call too long to repeat."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize()
    return (time.perf_counter() - start) / count
