"""The checks of the kernels that read a KV cache, and of those that merge and mend results."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .. import attention_with_kvcache, merge_attention_states, reference
from .._backends import byte_cache_check, decode_check, self_check
from .._backends.native import library
from .._core.recipes import EXACT
from .._plan import kvcache as planner
from . import measure
from .shapes import Shape

Outcome = tuple[bool, str, str]  # whether it passed, what ran it, and the figures

CACHE_SHAPES = (  # one for each decode kernel, and for each size of its teams; then prefill
    Shape(2, 8, 1, 1000, 64),
    Shape(2, 8, 5, 700, 128, is_causal=True),
    Shape(2, 4, 1, 500, 256),
    Shape(2, 4, 2, 300, 512, is_causal=True),
    Shape(2, 4, 150, 500, 128, is_causal=True),
)
BYTE_CACHE_SHAPES = tuple(Shape(1, 6, 7, 181, dim) for dim in (64, 128, 256))
MERGE_SHAPE, MENDING_SHAPE = Shape(2, 3, 37, 37, 136), Shape(1, 2, 40, 40, 40)
_PAGE_KEYS, _GROUP, _PARTS = 16, 2, 19


def try_cache(shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    """Grouped heads, in reversed pages that hold NaN past each sample's length."""
    q, k, v = shape.inputs(device, dtype)
    k, v = k[:, ::_GROUP], v[:, ::_GROUP]
    lengths = [shape.keys // (1 + sample) for sample in range(shape.batch)]
    window = -1, 0 if shape.is_causal else -1
    samples = [
        reference.exact(
            q[i, None].float(), k[i, None, :, :n].float(), v[i, None, :, :n].float(),
            window_size=window,
        )
        for i, n in enumerate(lengths)
    ]  # fmt: skip
    exact, exact_lse = (torch.cat(each) for each in zip(*samples, strict=True))

    hardware = library.hardware_of(q.device)
    nhd = q.transpose(1, 2)
    problem = planner.CacheProblem(dtype, nhd.shape, k.shape[1], shape.keys, _PAGE_KEYS, True)
    if fault := decode_check.of_cache(hardware, nhd, planner.is_prefill(problem)):
        raise RuntimeError(fault)  # the call would pass, through SDPA
    (k, table), (v, _) = _paged(k, lengths), _paged(v, lengths)
    out, lse = attention_with_kvcache(
        nhd,
        k,
        v,
        cache_seqlens=table.new_tensor(lengths),
        block_table=table,
        causal=shape.is_causal,
        return_softmax_lse=True,
    )
    error = measure.error(out.transpose(1, 2), exact)
    lse_error = float((lse - exact_lse).abs().max())
    return (
        error.cosine >= EXACT.lowest_cosine and lse_error <= EXACT.lse_tolerance,
        hardware.target.name if hardware.target else "sdpa",
        error.line_with(lse_error),
    )


def try_merge(shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    """It must have the bits that the reference has on the CPU."""
    outs = shape._replace(batch=_PARTS * shape.batch).inputs(device, dtype)[0]
    outs = outs.unflatten(0, (_PARTS, -1))
    lses = 3 * outs[..., 0].float()
    lses[1, :, 0] = -torch.inf
    hardware = library.hardware_of(outs.device)
    if fault := decode_check.of_merge(hardware, outs.device):
        raise RuntimeError(fault)
    out, lse = merge_attention_states(outs, lses)
    expected_out, expected_lse = reference.merge(outs.cpu(), lses.cpu())
    unequal = int((out.cpu() != expected_out).sum() + (lse.cpu() != expected_lse).sum())
    return (
        unequal == 0,
        hardware.target.name if hardware.target else "reference",
        f"{unequal} numbers differ from the CPU's",
    )


def try_mending(_shape: Shape, _dtype: torch.dtype, device: str) -> Outcome:
    """By its self-check, which runs no SDPA that could be at fault."""
    success = "empty rows and rows of huge biases are right"
    return _by_self_check(decode_check.mending_trials, device, success)


def try_byte_cache(shape: Shape, _dtype: torch.dtype, device: str) -> Outcome:
    success = "its bytes, results and refusals are the CPU's"
    return _by_self_check(byte_cache_check.trials, device, success, shape.head_dim)


def _by_self_check(
    trials: Callable[..., Iterator[self_check.Trial]], device: str, success: str, *arguments: int
) -> Outcome:
    target = library.hardware_of(torch.device(device)).target
    assert target is not None
    fault = self_check.first_fault(trials(target.name, torch.device(device), *arguments))
    return fault is None, target.name, fault or success


def _paged(x: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """The pages of HND keys or values, last first, and their table."""
    batch, heads, keys, head_dim = x.shape
    columns = -(-keys // _PAGE_KEYS)
    cache = x.new_full((batch, columns * _PAGE_KEYS, heads, head_dim), torch.nan)
    for i, length in enumerate(lengths):
        cache[i, :length] = x[i, :, :length].transpose(0, 1)
    table = torch.arange(batch * columns, dtype=torch.int32, device=x.device).flip(0)
    return cache.view(-1, _PAGE_KEYS, heads, head_dim).flip(0), table.view(batch, columns)
