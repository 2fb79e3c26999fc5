"""A self-test to paste into a bug report: each kernel against the CPU's reference."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch

from .. import _ops, explain, reference, sageattn
from . import check_decoding, info, measure
from .check_decoding import Outcome
from .shapes import Shape

_DTYPES = torch.float16, torch.bfloat16
_SHAPES = (
    Shape(2, 3, 1001, 503, 128),
    Shape(1, 4, 777, 777, 64, is_causal=True),
    Shape(1, 2, 300, 1500, 64),
    Shape(1, 2, 1100, 1100, 128, is_causal=True),
    Shape(1, 2, 300, 700, 256),
)


class _Recipe(NamedTuple):
    name: str
    keywords: dict[str, Any]
    lowest_cosine: float
    lse_tolerance: float  # of any row


_RECIPES = (
    _Recipe("fast", {"precision": "fast"}, 0.999, 0.1),
    _Recipe("accurate", {"precision": "accurate"}, 0.9999, 0.1),
)
_PLAIN = _Recipe("exact", {"precision": "exact"}, 0.99999, 0.001)
_FP8 = _Recipe("fp8", {"precision": "accurate", "qk_dtype": "fp8"}, 0.999, 0.25)
# SDPA serves plain exact calls where it is fused. With a window it is always our kernel's turn.
_WINDOWED = _Recipe("exact", {"precision": "exact", "window_size": (100, 100)}, 0.99999, 0.008)


_BROKEN_SDPA = (
    "torch's own SDPA is broken on this machine: the lines that say 'on sdpa' ran none of "
    "sageattn's kernels. precision='auto' sends short calls to it, so try another build of torch."
)


def run() -> int:
    device, machine = measure.choose_device()
    print(machine)
    info.run()
    failed = []
    for name, shape, dtype, attempt in _checks(device):
        try:
            passed, backend, details = attempt(shape, dtype, device)
        except RuntimeError as error:
            passed, backend, details = False, device, str(error)
        failed += [] if passed else [backend]
        print(
            f"{'ok' if passed else 'FAILED':7}{f'{name} on {backend}':22}{shape!s:25}"
            f"{str(dtype).removeprefix('torch.'):9} {details}",
            flush=True,
        )
    if "sdpa" in failed:
        print(_BROKEN_SDPA)
    print(f"{len(failed)} checks failed." if failed else "All checks passed.")
    return 1 if failed else 0


def _checks(device: str) -> Iterator[tuple[str, Shape, torch.dtype, Callable[..., Outcome]]]:
    recipes = list(_RECIPES)
    if architecture := _ops.hardware_of(torch.device(device)).architecture:
        recipes += [_WINDOWED, _FP8] if architecture.has_fp8 else [_WINDOWED]
    for shape, dtype, recipe in itertools.product(_SHAPES, _DTYPES, recipes):
        yield recipe.name, shape, dtype, functools.partial(_try, recipe)
    for shape, dtype in itertools.product(check_decoding.CACHE_SHAPES, _DTYPES):
        yield "cache", shape, dtype, check_decoding.try_cache
    for dtype in (*_DTYPES, torch.float32):
        yield "merge", check_decoding.MERGE_SHAPE, dtype, check_decoding.try_merge
    if architecture:
        yield "mend", check_decoding.MENDING_SHAPE, torch.bfloat16, check_decoding.try_mending
    # Last, because a launch that fails in a broken SDPA can fail every later one.
    for shape, dtype in itertools.product(_SHAPES, _DTYPES):
        yield _PLAIN.name, shape, dtype, functools.partial(_try, _PLAIN)


def _try(recipe: _Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    on_cpu = shape.inputs("cpu", dtype)
    options: dict[str, Any] = recipe.keywords | {"is_causal": shape.is_causal}
    window = options.get("window_size", (-1, -1))
    wide_q, wide_k, wide_v = (x.float() for x in on_cpu)
    exact, exact_lse = reference.exact(wide_q, wide_k, wide_v, shape.is_causal, window_size=window)

    q, k, v = (x.to(device) for x in on_cpu)
    backend = explain(q, k, v, **options).backend
    try:
        out, lse = (x.cpu() for x in sageattn(q, k, v, return_lse=True, **options))
        if backend == "sdpa":  # most calls want no log-sum-exp, and enter torch another way
            out = cast(torch.Tensor, sageattn(q, k, v, **options)).cpu()
    except RuntimeError as failure:
        return False, backend, str(failure)
    error = measure.error(out, exact)
    lse_error = float((lse - exact_lse).where(lse != exact_lse, 0).abs().max())  # both may be -inf
    return (
        error.cosine >= recipe.lowest_cosine and lse_error <= recipe.lse_tolerance,
        backend,
        error.line_with(lse_error),
    )
