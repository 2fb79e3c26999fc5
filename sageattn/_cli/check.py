"""A self-test to paste into a bug report: each kernel against float32, on ragged tiles."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
    _Recipe("exact", {"precision": "exact"}, 0.99999, 0.001),
)
_FP8 = _Recipe("fp8", {"precision": "accurate", "qk_dtype": "fp8"}, 0.999, 0.25)
# SDPA serves plain exact calls. With a window it is our kernel's turn.
_WINDOWED = _Recipe("exact", {"precision": "exact", "window_size": (100, 100)}, 0.99999, 0.008)


def run() -> int:
    device, machine = measure.choose_device()
    print(machine)
    info.run()
    failures = 0
    for name, shape, dtype, attempt in _checks(device):
        try:
            passed, backend, details = attempt(shape, dtype, device)
        except RuntimeError as error:
            passed, backend, details = False, device, str(error)
        failures += not passed
        print(
            f"{'ok' if passed else 'FAILED':7}{f'{name} on {backend}':22}{shape!s:25}"
            f"{str(dtype).removeprefix('torch.'):9} {details}",
            flush=True,
        )
    print(f"{failures} checks failed." if failures else "All checks passed.")
    return 1 if failures else 0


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


def _try(recipe: _Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    q, k, v = shape.inputs(device, dtype)
    options: dict[str, Any] = recipe.keywords | {"is_causal": shape.is_causal}
    plan = explain(q, k, v, **options)
    out, lse = sageattn(q, k, v, return_lse=True, **options)

    wide, window = (q.float(), k.float(), v.float()), options.get("window_size", (-1, -1))
    exact, exact_lse = reference.exact(*wide, shape.is_causal, window_size=window)
    if recipe is not _WINDOWED:
        exact = torch.ops.aten.scaled_dot_product_attention(*wide, is_causal=shape.is_causal)
    error = measure.error(out, exact)
    lse_error = float((lse - exact_lse).where(lse != exact_lse, 0).abs().max())  # both may be -inf
    return (
        error.cosine >= recipe.lowest_cosine and lse_error <= recipe.lse_tolerance,
        plan.backend,
        error.line_with(lse_error),
    )
