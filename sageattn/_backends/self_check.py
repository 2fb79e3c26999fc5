"""Trying kernels on a tiny input before trusting them, on GPUs where they have never been run."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import reference
from .._core import grouping, sparsity, tracing
from .._core.recipes import TILE, padded_dim
from .._core.sparsity import COMPUTED, ESTIMATED, Selection
from .._core.types import Hardware, Options, Plan, Result
from . import store
from .native import attention, sparse
from .native.sparse import STRIPE

_QUERIES, _KEYS = 150, 200  # two ragged blocks of each
# Of the sparse trial: each tile's scores are raised by these, so that no rounding can change which
# tiles meet the budget. The highest and the ragged one are always computed, and the probes must
# find that the first is needed too.
_TILE_SCORES, _TILE_CHOICES = (1.5, 2.5, -1.5, 0), (COMPUTED, COMPUTED, ESTIMATED, COMPUTED)
_SPARSE_KEYS, _MAX_ERROR = 3 * TILE + 50, 0.08
# Against the reference. Working kernels stay within a fifth of these in emulation.
_MOST_RELATIVE_L1, _MOST_LSE_ERROR = 0.015, 0.05
_MOST_LOCAL_L1 = 0.1  # of one row, or one channel
_LONG_KEYS = 1100  # enough steps for every periodic part of a loop

_PLAIN, _CAUSAL = Options(with_lse=True), Options(is_causal=True, with_lse=True)

Trial = tuple[str, Result, tuple[Tensor, Tensor]]  # its name, result and reference

_Result = TypeVar("_Result")

_verdicts: dict[tuple[Hashable, ...], str | None] = {}
postponed: set[torch.device] = set()  # on these, a plan was made without its check or its trial


def of_plan(
    plan: Plan, hardware: Hardware, device: torch.device, dtype: torch.dtype, head_dim: int
) -> str | None:
    """What is wrong with the kernels that a plan may launch."""
    if plan.backend == "sdpa":
        return None
    kernels, name = Plan(plan.recipe, plan.backend), f"{plan.precision} kernels"
    return report(name, hardware, _trials, kernels, device, dtype, padded_dim(head_dim))


def report(
    name: str, hardware: Hardware, trials: Callable[..., Iterator[Trial]], *arguments: Any
) -> str | None:
    """A sentence on the `verdict` of these trials, if this GPU needs them and they fail."""
    target = hardware.target
    if not (target and target.needs_self_check and (fault := verdict(trials, *arguments))):
        return None
    return (
        f"the {name} for {target.name} failed their self-check ({fault}); "
        "please report the output of `python -m sageattn check`"
    )


def verdict(
    trials: Callable[..., Iterator[Trial]], kernels: Hashable, device: torch.device, *more: Hashable
) -> str | None:
    """The first fault of `trials(kernels, device, *more)`. Once passed, they do not run again."""
    key, subject = (trials, kernels, device, *more), (trials.__name__, kernels, *more)
    if key in _verdicts:
        return _verdicts[key]
    fault = None
    if not store.load(device, subject):
        if tracing.is_recording(device):
            postponed.add(device)
            return None
        try:
            fault = first_fault(trials(kernels, device, *more))
        except torch.OutOfMemoryError:
            postponed.add(device)
            return None
        store.save(device, subject, fault is None)
    _verdicts[key] = fault
    return fault


class MismatchError(RuntimeError):
    """Of results that must equal the reference's."""


def in_isolation(function: Callable[[], _Result]) -> _Result:
    """Whatever the caller's defaults, references are computed on the CPU and in float32. No caller
    watches the guard."""
    with (
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.no_grad(),
    ):
        return contextvars.Context().run(function)


def first_fault(trials: Iterator[Trial]) -> str | None:
    faults = (
        f"{name} attention has {difference}"
        for name, result, expected in trials
        if (difference := _difference(result, expected))
    )
    try:
        return in_isolation(lambda: next(faults, None))
    except RuntimeError as error:  # such as a runtime that cannot load the code object
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(str(error)) from error
        return str(error)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Drivers and cuDNN allocate too, and say so only in words."""
    words = "out of memory", "ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in words)


def _trials(plan: Plan, device: torch.device, dtype: torch.dtype, head_dim: int) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)  # leaves the caller's seed alone
    sizes = (2, _QUERIES, head_dim), *[(1, _KEYS, head_dim)] * 2, (1, _QUERIES, _KEYS)
    q, k, v, bias = (torch.randn(1, *x, generator=generator, dtype=dtype) for x in sizes)
    expect = functools.partial(reference.run_recipe, plan.recipe.name, q, k, v)
    q_on_cpu = q
    q, k, v, mask = (x.to(device) for x in (q, k, v, bias))

    yield "plain", attention.launch(plan, q, k, v, None, _PLAIN), expect(None, _PLAIN)

    yield _rising_trial(plan, device, q_on_cpu[:, :1, :16], generator)

    of_queries, of_keys = (
        torch.tensor([0, rows], dtype=torch.int32, device=device) for rows in (_QUERIES, _KEYS)
    )
    result = attention.launch(plan, q, k, v, None, _CAUSAL, (of_queries, of_keys))
    yield "packed causal", result, expect(None, _CAUSAL)

    if plan.qk_dtype:  # which can also run in two calls
        packed, out = attention.quantize(plan, q, k, v, mask, _PLAIN, True)[0], torch.empty_like(q)
        result = attention.launch_quantized(plan, packed, None, out, k.shape, mask, _PLAIN)
    else:
        result = attention.launch(plan, q, k, v, mask, _PLAIN)
    yield "masked", result, expect(bias, _PLAIN)

    blocks = torch.arange(-(-_QUERIES // STRIPE))[:, None] != torch.arange(-(-_KEYS // STRIPE))
    seen = blocks.repeat_interleave(STRIPE, 0).repeat_interleave(STRIPE, 1)[:_QUERIES, :_KEYS]
    result = sparse.launch_blocks(plan, q, k, v, blocks[None, None].to(device), STRIPE, _PLAIN)
    yield "block-masked", result, expect(seen, _PLAIN)

    if plan.qk_dtype:
        noisy = q_on_cpu * torch.tensor([[[1]], [[64]]], dtype=dtype)  # in its second head
        result = attention.launch(plan, noisy.to(device), k, v, None, _PLAIN)
        yield (
            "guarded",
            result,
            reference.run_recipe(plan.recipe.name, noisy, k.cpu(), v.cpu(), None, _PLAIN),
        )
        keys_and_values = torch.randn(2, 1, 1, _SPARSE_KEYS, head_dim, generator=generator)
        yield _sparse_trial(plan, device, q_on_cpu, *keys_and_values.to(dtype))


def _rising_trial(plan: Plan, device: torch.device, q: Tensor, generator: torch.Generator) -> Trial:
    """The first tile's scores are far below the rest, so its sums must be rescaled."""
    k, v = torch.randn(2, 1, 1, _LONG_KEYS, q.shape[3], generator=generator, dtype=q.dtype)
    unit = q.shape[3] ** -0.25  # in every channel of a query and a key, it adds 1 to their score
    q = q + 4 * unit
    k[:, :, :TILE] -= 5 * unit
    result = attention.launch(plan, q.to(device), k.to(device), v.to(device), None, _PLAIN)
    return "long", result, reference.run_recipe(plan.recipe.name, q, k, v, None, _PLAIN)


def _sparse_trial(plan: Plan, device: torch.device, q: Tensor, k: Tensor, v: Tensor) -> Trial:
    order = _checked_order(plan, device, q, k)
    unit = q.shape[3] ** -0.25  # in every channel of a query and a key, it adds 1 to their score
    raised = torch.tensor(_TILE_SCORES)[order[1].argsort() // TILE, None]
    q, k = q / 4 + unit, (k + unit * raised).to(k.dtype)

    inputs = q.to(device), k.to(device), v.to(device)
    rule = sparsity.rule_of(None, None, _MAX_ERROR, inputs[0])
    ranking = sparsity.empty_ranking(*inputs[:2])
    selection = Selection(*rule, *ranking, order[0].to(device), order[1].to(device))
    out, lse, chosen = sparse.launch_selected(plan, *inputs, None, _PLAIN, selection)
    blocks = torch.tensor(_TILE_CHOICES, dtype=torch.uint8).expand(chosen.shape)
    if not torch.equal(chosen.cpu(), blocks):
        raise MismatchError("sparse attention chose other blocks")
    rows = sparse.block_queries(plan, q)
    expected = reference.sparse(
        q, k, v, recipe=plan.recipe.name, order=order, blocks=blocks, block_queries=rows
    )
    return "sparse", (out, lse), expected[:2]


def _checked_order(plan: Plan, device: torch.device, q: Tensor, k: Tensor) -> grouping.Order:
    """Any permutation gives a right result, and a poor one only costs time."""
    sides = grouping.groupings(q.to(device), k.to(device), None, (), ())
    queries, keys = (x.cpu() for x in sparse.regroup(plan, *sides, None))
    if not all((x.sort().values == torch.arange(x.shape[2])).all() for x in (queries, keys)):
        raise MismatchError("regrouping lost a token")
    return queries, keys


def _difference(result: Result, expected: tuple[Tensor, Tensor]) -> str | None:
    out, lse = (x.cpu().float() for x in result if x is not None)
    errors, sizes = (x.flatten(0, 2).abs() for x in (out - expected[0], expected[0].float()))
    relative_l1 = float(errors.sum() / sizes.sum())
    # A channel may be near 0 in all rows by chance, and its rounding errors would then look large.
    local_sizes = (sizes.sum(dim).clamp_min(sizes.sum(dim).mean() / 4) for dim in (0, 1))
    local_l1 = max(float((errors.sum(dim) / each).max()) for dim, each in enumerate(local_sizes))
    lse_error = float((lse - expected[1]).abs().max())
    is_close = relative_l1 <= _MOST_RELATIVE_L1 and local_l1 <= _MOST_LOCAL_L1  # NaN fails
    if is_close and lse_error <= _MOST_LSE_ERROR:
        return None
    return (
        f"a relative L1 error of {relative_l1:.2%} ({local_l1:.0%} in a row or channel) "
        f"and an LSE error of {lse_error:.3f}"
    )
