"""Trying kernels on a tiny input before trusting them, on GPUs where they have never been run."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from . import _ops, _plan_recipe, _regrouping, _sparse_ops, reference
from ._options import Options
from ._plan import Plan
from ._recipes import TILE
from ._selection import COMPUTED, ESTIMATED, Selection
from ._sparse_ops import STRIPE

_QUERIES, _KEYS = 150, 200  # two ragged blocks of each
# Of the sparse trial: each tile's scores are raised by these, so that no rounding can change which
# half it computes. That is the highest tile, and the ragged one.
_TILE_SCORES, _TILE_CHOICES = (0, 0.5, -0.5, 0), (ESTIMATED, COMPUTED, ESTIMATED, COMPUTED)
_SPARSE_KEYS = 3 * TILE + 50
# Against the reference. Working kernels stay within a fifth of these in emulation.
_MOST_RELATIVE_L1, _MOST_LSE_ERROR = 0.015, 0.05
_MOST_LOCAL_L1 = 0.1  # of one row, or one channel
_LONG_KEYS = 600  # enough steps for every periodic part of a loop

_Result = tuple[Tensor, Tensor | None]
Trial = tuple[str, _Result, tuple[Tensor, Tensor]]  # its name, result and reference

_verdicts: dict[tuple[Hashable, ...], str | None] = {}
postponed: set[torch.device] = set()  # on these, a plan was made without its check


def fault_of(plan: Plan, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    """What is wrong with the kernels that a plan may launch."""
    kernels = dataclasses.replace(plan, reason="")
    return verdict(_trials, kernels, device, dtype, _ops.padded_dim(head_dim))


def verdict(
    trials: Callable[..., Iterator[Trial]], kernels: Hashable, device: torch.device, *more: Hashable
) -> str | None:
    """The first fault of `trials(kernels, device, *more)`. A process runs them once."""
    key = trials, kernels, device, *more
    if key not in _verdicts:
        if _is_recording(device):
            postponed.add(device)
            return None
        _verdicts[key] = _first_fault(trials(kernels, device, *more))
    return _verdicts[key]


class MismatchError(RuntimeError):
    """Of results that must equal the reference's."""


def _is_recording(device: torch.device) -> bool:
    """Whether a graph is being traced or captured, which must neither hold the check nor wait."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or (device.type == "cuda" and _is_capturing(device))
    )


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _first_fault(trials: Iterator[Trial]) -> str | None:
    try:
        # Whatever the caller's defaults, the reference is computed on the CPU and in float32.
        with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
            for name, result, expected in trials:
                if difference := _difference(result, expected):
                    return f"{name} attention has {difference}"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # such as a runtime that cannot load the code object
        return str(error)
    return None


def _trials(plan: Plan, device: torch.device, dtype: torch.dtype, head_dim: int) -> Iterator[Trial]:
    variant = _ops.variant_of(plan.backend, plan.precision, plan.qk_dtype or "int8", dtype)
    generator = torch.Generator().manual_seed(0)  # leaves the caller's seed alone
    shapes = (2, _QUERIES, head_dim), *[(1, _KEYS, head_dim)] * 2, (1, _QUERIES, _KEYS)
    *inputs, bias = (torch.randn(1, *x, generator=generator, dtype=dtype) for x in shapes)
    expect = functools.partial(_plan_recipe.function(plan), *inputs)
    q, k, v, mask = (x.to(device) for x in (*inputs, bias))
    plain, causal = Options(), Options(is_causal=True)

    yield "plain", _ops.attend(variant, q, k, v, None, plain, True), expect()

    yield _rising_trial(plan, variant, device, inputs[0][:, :1, :16], generator)

    of_queries, of_keys = (
        torch.tensor([0, rows], dtype=torch.int32, device=device) for rows in (_QUERIES, _KEYS)
    )
    result = _ops.attend_packed(variant, q, k, v, (of_queries, of_keys), causal, True)
    yield "packed causal", result, expect(is_causal=True)

    if plan.qk_dtype:  # which can also run in two calls
        packed, out = _ops.quantize(variant, q, k, v, mask, plain, True), torch.empty_like(q)
        result = out, _ops.attend_quantized(variant, packed, None, out, 1, _KEYS, mask, plain, True)
    else:
        result = _ops.attend(variant, q, k, v, mask, plain, True)
    yield "masked", result, expect(attn_mask=bias)

    blocks = torch.arange(-(-_QUERIES // STRIPE))[:, None] != torch.arange(-(-_KEYS // STRIPE))
    seen = blocks.repeat_interleave(STRIPE, 0).repeat_interleave(STRIPE, 1)[:_QUERIES, :_KEYS]
    given = blocks[None, None].to(device)
    result = _sparse_ops.attend_blocks(variant, q, k, v, given, STRIPE, None, plain, True)
    yield "block-masked", result, expect(attn_mask=seen)

    if plan.qk_dtype:
        keys_and_values = torch.randn(2, 1, 1, _SPARSE_KEYS, head_dim, generator=generator)
        yield _sparse_trial(plan, variant, device, inputs[0], *keys_and_values.to(dtype))


def _rising_trial(
    plan: Plan, variant: _ops.Variant, device: torch.device, q: Tensor, generator: torch.Generator
) -> Trial:
    """The first tile's scores are far below the rest, so its sums must be rescaled."""
    k, v = torch.randn(2, 1, 1, _LONG_KEYS, q.shape[3], generator=generator, dtype=q.dtype)
    unit = q.shape[3] ** -0.25  # in every channel of a query and a key, it adds 1 to their score
    q = q + 4 * unit
    k[:, :, :TILE] -= 5 * unit
    result = _ops.attend(variant, q.to(device), k.to(device), v.to(device), None, Options(), True)
    return "long", result, _plan_recipe.function(plan)(q, k, v)


def _sparse_trial(
    plan: Plan, variant: _ops.Variant, device: torch.device, q: Tensor, k: Tensor, v: Tensor
) -> Trial:
    rows = _sparse_ops.block_queries(variant, q.shape[3])
    order = _checked_order(variant, device, q, k, rows)
    unit = q.shape[3] ** -0.25  # in every channel of a query and a key, it adds 1 to their score
    raised = torch.tensor(_TILE_SCORES)[order[1].argsort() // TILE, None]
    q, k = q + unit, (k + unit * raised).to(k.dtype)

    rule = torch.tensor([[0.5, 0, torch.inf]] * q.shape[1], dtype=torch.float32, device=device)
    selection = Selection(rule, order[0].to(device), order[1].to(device), None, None)
    out, lse, chosen = _sparse_ops.attend_selected(
        variant, q.to(device), k.to(device), v.to(device), None, Options(), True, selection
    )
    blocks = torch.tensor(_TILE_CHOICES, dtype=torch.uint8).expand(chosen.shape)
    if not torch.equal(chosen.cpu(), blocks):
        raise MismatchError("sparse attention chose other blocks")
    recipe = _plan_recipe.name(plan)
    expected = reference.sparse(
        q, k, v, recipe=recipe, order=order, blocks=blocks, block_queries=rows
    )
    return "sparse", (out, lse), expected[:2]


def _checked_order(
    variant: _ops.Variant, device: torch.device, q: Tensor, k: Tensor, block_queries: int
) -> _regrouping.Order:
    # Both sides start from the CPU's statistics, whose last bits a GPU's sums would change.
    groupings = _regrouping.groupings(q, k, None, (), ())
    queries, keys = map(_regrouping.regrouped, groupings, (block_queries, TILE))
    moved = [_regrouping.Grouping(*(x.to(device) for x in each)) for each in groupings]
    _sparse_ops.regroup(variant, *moved)
    if not (torch.equal(moved[0].order.cpu(), queries) and torch.equal(moved[1].order.cpu(), keys)):
        raise MismatchError("regrouping found another order")
    return queries, keys


def _difference(result: _Result, expected: tuple[Tensor, Tensor]) -> str | None:
    out, lse = (x.cpu().float() for x in result if x is not None)
    errors, sizes = (x.flatten(0, 2).abs() for x in (out - expected[0], expected[0].float()))
    relative_l1 = float(errors.sum() / sizes.sum())
    local_l1 = max(float((errors.sum(dim) / sizes.sum(dim)).max()) for dim in (0, 1))
    lse_error = float((lse - expected[1]).abs().max())
    is_close = relative_l1 <= _MOST_RELATIVE_L1 and local_l1 <= _MOST_LOCAL_L1  # NaN fails
    if is_close and lse_error <= _MOST_LSE_ERROR:
        return None
    return (
        f"a relative L1 error of {relative_l1:.2%} ({local_l1:.0%} in a row or channel) "
        f"and an LSE error of {lse_error:.3f}"
    )
