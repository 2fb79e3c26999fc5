"""The trial: checking and timing our recipes beside torch's SDPA, on a GPU with no cost model."""

import functools
import logging
import math
import random
import time
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import reference
from .._core import checks, settings, torch_private, tracing
from .._core.recipes import RECIPES, in_whole_steps
from .._core.types import SDPA, Hardware, Options, Plan, Timing
from . import sdpa, self_check, store
from .native import attention

Call = Callable[[], Tensor]

_SECONDS = 0.3  # of timing, which lets an idle GPU raise its clock
_LEAST_ROUNDS = 3
_RETRY_SECONDS = 10  # after a trial that ran out of memory
_QUERIES = 512  # for each multiprocessor: two whole waves of our kernels
_MOST_ENTRIES = 2**25  # of q. With k, v, the output and scratch, the trial stays under 256 MiB.
_MANY_KEYS, _FEW_KEYS, _PADDING = 4104, 264, 4  # ragged, as real calls are: their last step costs
_CHECKED_QUERIES, _MOST_ERROR = 32, 0.08  # of the long call, and the guard's promise


class Outcome(NamedTuple):
    timings: dict[str, Timing]  # of each recipe that is right, and of SDPA if it is also fused
    faults: dict[str, str]


class _Size(NamedTuple):
    heads: int
    queries: int
    keys: int


_outcomes: dict[Hashable, Outcome] = {}
_next_try: dict[torch.device, float] = {}


def timings(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int
) -> dict[str, Timing] | None:
    """This process's, stored ones or new ones. None if there are none, and none can be had now."""
    key = _key(hardware, device, dtype, head_dim)
    if key not in _outcomes:
        found = stored(hardware, device, dtype, head_dim)
        if not found and settings.runs_trials():
            found = _run_if_possible(hardware, device, dtype, head_dim)
        if not found:
            return None
        _outcomes[key] = found
        if found.faults:
            self_check.postponed.add(device)  # earlier plans were made without knowing them
    return _outcomes[key].timings


def faults(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int
) -> dict[str, str]:
    """Those that a trial of this process has found. They hold for calls of any length."""
    found = _outcomes.get(_key(hardware, device, dtype, head_dim)) if _outcomes else None
    return found.faults if found else {}


def stored(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int
) -> Outcome | None:
    rows = store.load(device, _subject(hardware, device, dtype, head_dim))
    return Outcome({name: Timing(*row) for name, row in rows.items()}, {}) if rows else None


def keep(
    found: Outcome, hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int
) -> None:
    """A fault only removes what was kept: it may pass, and each process should hear of it."""
    subject = _subject(hardware, device, dtype, head_dim)
    store.save(device, subject, None if found.faults else found.timings)


def run(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int, seconds: float
) -> Outcome:
    """It waits for the GPU."""
    return self_check.in_isolation(lambda: _run(hardware, device, dtype, head_dim, seconds))


def sdpa_fault(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """Some builds of torch pick a fused kernel that returns zeros, or whose launch fails later."""
    kernels = _torchs_kernels(device, dtype, head_dim, torch_private.enabled_sdpa_kernels())
    fault = self_check.verdict(_sdpa_trials, kernels, device, dtype, head_dim)
    return fault and f"torch's own SDPA is broken on this machine ({fault})"


def _key(hardware: Hardware, *kernels: Hashable) -> Hashable:
    return hardware.target, *kernels, torch_private.enabled_sdpa_kernels()


def _subject(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int
) -> Hashable:
    rivals = _torchs_kernels(device, dtype, head_dim, torch_private.enabled_sdpa_kernels())
    return hardware.target, dtype, head_dim, rivals


@functools.cache
def _torchs_kernels(
    device: torch.device, dtype: torch.dtype, head_dim: int, _switches: Hashable
) -> tuple[int | None, ...]:
    """Without a mask and with one. Variables of torch's, as for AOTriton, can change them."""
    with torch_private.without_dispatch_modes():
        x = torch.empty(head_dim, dtype=dtype, device=device).expand(1, 4, _MANY_KEYS, -1)
        mask = x.new_empty(1, 1, 1, _MANY_KEYS, dtype=torch.bool)
        return _fused_kernel(x, x, x, None), _fused_kernel(x, x, x, mask)


def _run_if_possible(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int
) -> Outcome | None:
    if not tracing.is_recording(device) and time.monotonic() >= _next_try.get(device, 0):
        logging.getLogger("sageattn").info(
            "sageattn is timing %s at head dim %d, once; `python -m sageattn info` has the result",
            *(device, head_dim),
        )
        try:
            found = run(hardware, device, dtype, head_dim, _SECONDS)
        except torch.OutOfMemoryError:
            _next_try[device] = time.monotonic() + _RETRY_SECONDS
        else:
            # If another process has ended its trial meanwhile, both should make the same choices.
            if earlier := not found.faults and stored(hardware, device, dtype, head_dim):
                return earlier
            keep(found, hardware, device, dtype, head_dim)
            return found
    self_check.postponed.add(device)
    return None


def _run(
    hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int, seconds: float
) -> Outcome:
    sizes = _sizes(hardware.multiprocessors, head_dim)
    inputs = _inputs(sizes, device, dtype, head_dim)
    q, k, v, _ = inputs[0]
    checked = slice(None), slice(-1, None), slice(-_CHECKED_QUERIES, None)
    expected, _ = reference.exact(q[checked].cpu().float(), k[:, -1:].cpu(), v[:, -1:].cpu())

    calls: dict[str, list[Call]] = {}
    errors, faulty = {}, {}
    for name, check, attend in _contenders(hardware, inputs):
        try:
            if fault := check():
                faulty[name] = fault
                continue
            own: list[Call] = [functools.partial(attend, *each) for each in inputs]
            for call in own:  # its first run may compile it
                call()
            error = float((own[0]()[checked].cpu() - expected).abs().sum() / expected.abs().sum())
            if not error <= _MOST_ERROR:
                raise self_check.MismatchError(f"a relative L1 error of {error:.0%}")
            calls[name], errors[name] = own, error
        except RuntimeError as failure:
            if self_check.is_out_of_memory(failure):
                raise torch.OutOfMemoryError(str(failure)) from failure
            faulty[name] = f"{name} failed its trial on a long call ({failure})"
    times = _least_seconds(calls, device, seconds)
    return Outcome({name: _fitted(sizes, times[name], errors[name]) for name in calls}, faulty)


def _sizes(multiprocessors: int, head_dim: int) -> list[_Size]:
    """A long call, the same with few keys, that with more queries, and the first in more heads."""
    most_parts = _MOST_ENTRIES // (_QUERIES * head_dim)
    parts = min(max(multiprocessors, 16), most_parts // 2) // 4 * 4
    long = _Size(4, parts * _QUERIES // 4, _MANY_KEYS)
    short = long._replace(keys=_FEW_KEYS)
    wide = short._replace(queries=short.queries * min(4, most_parts // parts))
    return [long, short, wide, _Size(16, long.queries // 4, _MANY_KEYS)]


_Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None]


def _inputs(
    sizes: list[_Size], device: torch.device, dtype: torch.dtype, head_dim: int
) -> list[_Inputs]:
    """One for each size, and the long one again under both kinds of padding mask."""
    generator = torch.Generator(device).manual_seed(0)
    rows = max(x.heads * x.queries for x in sizes), *[max(x.heads * x.keys for x in sizes)] * 2
    noise = [
        torch.randn(each, head_dim, generator=generator, device=device, dtype=dtype)
        for each in rows
    ]

    def view(which: int, heads: int, length: int) -> Tensor:
        return noise[which][: heads * length].view(1, length, heads, head_dim).transpose(1, 2)

    plain = [(view(0, h, q), view(1, h, k), view(2, h, k)) for h, q, k in sizes]
    is_padding = torch.arange(_MANY_KEYS, device=device).view(1, 1, 1, -1) >= _MANY_KEYS - _PADDING
    masks = ~is_padding, is_padding.to(dtype) * -10000
    return [*((*each, None) for each in plain), *((*plain[0], mask) for mask in masks)]


def _contenders(
    hardware: Hardware, inputs: list[_Inputs]
) -> Iterator[tuple[str, Callable[[], str | None], Callable[..., Tensor]]]:
    """Each one's name, its check on tiny inputs, and its attention."""
    assert hardware.target
    q, target = inputs[0][0], hardware.target._replace(needs_self_check=True)
    where = q.device, q.dtype, q.shape[3]
    for name in ("exact", *hardware.recipes):
        if RECIPES[name].qk_dtype != "fp8":  # which `auto` never takes by itself
            plan = Plan(RECIPES[name], target.name)
            check = functools.partial(
                self_check.of_plan, plan, hardware._replace(target=target), *where
            )
            yield name, check, functools.partial(_ours, plan)
    if _fused_kernel(*inputs[0]):  # last, because a launch that fails in it can fail later ones
        masks = {
            None if each[3] is None else each[3].dtype for each in inputs if _fused_kernel(*each)
        }
        yield SDPA, functools.partial(sdpa_fault, *where), functools.partial(_sdpa, masks)


def _ours(plan: Plan, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return attention.launch(plan, q, k, v, mask, Options())[0]


def _sdpa(
    fused: set[torch.dtype | None], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    """Unfused, it would hold every score. No plan asks for that, so its time is of no use."""
    return _torchs(q, k, v, mask if mask is not None and mask.dtype in fused else None)


def _torchs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool = False
) -> Tensor:
    with torch_private.without_function_hooks():  # a mode could send the call back to the patch
        return torch_private.sdpa(q, k, v, mask, is_causal=is_causal)


def _fused_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool = False
) -> int | None:
    tensors = checks.signature(q, k, v, mask)
    sizes, strides = (q.shape, k.shape, v.shape), [x.stride() for x in (q, k, v)]
    return sdpa.fused_kernel(
        sizes, list(strides), q.dtype, q.device, checks.mask_of(tensors), is_causal
    )


def _sdpa_trials(
    _kernels: Hashable, device: torch.device, dtype: torch.dtype, head_dim: int
) -> Iterator[self_check.Trial]:
    generator = torch.Generator().manual_seed(0)
    on_cpu = torch.randn(3, 1, 2, 200, head_dim, generator=generator, dtype=dtype)
    q, k, v = on_cpu.to(device)
    is_seen = torch.arange(200).expand(1, 1, 1, -1) < 150
    for name, mask, is_causal in (
        ("plain", None, False),
        ("causal", None, True),
        ("masked", is_seen, False),
    ):
        own_mask = None if mask is None else mask.to(device)
        if _fused_kernel(q, k, v, own_mask, is_causal):
            expected = reference.exact(on_cpu[0], on_cpu[1], on_cpu[2], is_causal, attn_mask=mask)
            yield name, (_torchs(q, k, v, own_mask, is_causal), expected[1]), expected


def _least_seconds(
    calls: dict[str, list[Call]], device: torch.device, seconds: float
) -> dict[str, list[float]]:
    """Of each call, over shuffled rounds. Another program on the GPU can only add to a time."""
    least = {name: [math.inf] * len(own) for name, own in calls.items()}
    order, draw, end, rounds = list(calls), random.Random(0), time.monotonic() + seconds, 0
    stream = torch.cuda.current_stream(device)
    while calls and (rounds < _LEAST_ROUNDS or time.monotonic() < end):
        draw.shuffle(order)
        for name in order:
            for _ in range(4):  # long calls, which let the host run ahead of the timed ones
                calls[name][0]()
            marks = [stream.record_event(torch.cuda.Event(enable_timing=True))]
            for call in calls[name]:
                call()
                marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
            marks[-1].synchronize()
            for i, known in enumerate(least[name]):
                least[name][i] = min(known, marks[i].elapsed_time(marks[i + 1]) / 1e3)
        rounds += 1
    return least


def _fitted(sizes: list[_Size], seconds: list[float], error: float) -> Timing:
    """Each cost comes from the difference of two calls, in which the cost of a call cancels."""
    long, short, wide, in_more_heads, masked, biased = (max(each, 1e-7) for each in seconds)
    rows, _, more_rows, _ = (x.heads * x.queries for x in sizes)
    keys, few_keys, _, more_keys = (x.heads * x.keys for x in sizes)
    per_key = max(0.0, in_more_heads - long) / (more_keys - keys)
    of_scores = max(long - short - per_key * (keys - few_keys), long / 4)
    per_score = of_scores / (rows * (_MANY_KEYS - _FEW_KEYS))
    of_few, of_many = (per_score * in_whole_steps(each) for each in (_FEW_KEYS, _MANY_KEYS))
    per_query = max(0.0, (wide - short) / (more_rows - rows) - of_few)
    per_call = max(0.0, short - rows * (per_query + of_few) - few_keys * per_key)
    masked, biased = (1 + max(0.0, each - long) / (rows * of_many) for each in (masked, biased))
    return Timing(per_call, per_score, per_query, per_key, masked, biased, error)
