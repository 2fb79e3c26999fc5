"""A self-test to paste into a bug report: each kernel against the CPU's reference."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from .. import explain, reference, sageattn
from .._backends.native import library
from .._core.recipes import EXACT, RECIPES, Recipe
from .._core.types import NO_WINDOW
from . import check_decoding, check_packages, check_patterns, info, measure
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
_WINDOW = (100, 100)  # which takes an exact call to our kernel, wherever SDPA is fused
_SDPA_LSE_TOLERANCE = 0.001
_BROKEN_SDPA = (
    "torch's own SDPA is broken on this machine: the lines that say 'on sdpa' ran none of "
    "sageattn's kernels. Some calls can only go to it, so try another build of torch."
)
_CPU_TORCH = (
    "This torch was built without GPU support, so sageattn cannot speed anything up and no kernel "
    "was tested. Uninstall torch, and install its CUDA build for NVIDIA or its ROCm build for AMD."
)
_NO_GPU = (
    "torch finds no GPU, so sageattn cannot speed anything up and no kernel was tested. Update the "
    "GPU's driver, make sure that this torch is the build for that GPU, and unset any variable "
    "such as CUDA_VISIBLE_DEVICES that hides it."
)
_NO_KERNELS = (
    "sageattn has no kernels for this GPU, so none was tested and every call goes to torch's SDPA. "
    "docs/hardware.md lists the GPUs that it supports."
)


def run() -> int:
    device, machine = measure.choose_device()
    print(machine)
    info.run()
    failed = []
    for name, shape, dtype, attempt in _checks(device):
        try:
            passed, backend, details = attempt(shape, dtype, device)
        except (RuntimeError, ImportError) as error:
            passed, backend, details = False, device, str(error)
        failed += [] if passed else [backend]
        print(
            f"{'ok' if passed else 'FAILED':7}{f'{name} on {backend}':27}{shape!s:25}"
            f"{str(dtype).removeprefix('torch.'):9} {details}",
            flush=True,
        )
    for absence in filter(None, map(check_packages.absence, check_packages.CHECKS)):
        print(absence)
    warnings = [_lack_of_gpu(device), *map(check_packages.conflict, check_packages.CHECKS)]
    for warning in filter(None, warnings):
        print(f"WARNING: {warning}")
    if "sdpa" in failed:
        print(_BROKEN_SDPA)
    if failed:
        print(f"{len(failed)} checks failed.")
    else:
        print(
            "No check failed, but read the warnings above."
            if any(warnings)
            else "All checks passed."
        )
    return 1 if failed else 0


def _lack_of_gpu(device: str) -> str | None:
    if library.hardware_of(torch.device(device)).target:
        return None
    if torch.cuda.is_available():
        return _NO_KERNELS
    return _NO_GPU if torch.version.cuda or torch.version.hip else _CPU_TORCH


def _checks(device: str) -> Iterator[tuple[str, Shape, torch.dtype, Callable[..., Outcome]]]:
    target = library.hardware_of(torch.device(device)).target
    quantized = target.family.recipes if target else ("fast", "accurate")
    for shape, dtype in itertools.product(_SHAPES, _DTYPES):
        for recipe in {RECIPES[name].label: RECIPES[name] for name in quantized}.values():
            yield recipe.label, shape, dtype, functools.partial(_try, recipe, NO_WINDOW)
        if target:
            yield EXACT.label, shape, dtype, functools.partial(_try, EXACT, _WINDOW)
    default = RECIPES[quantized[0]]
    for name, (shape, attempt) in check_patterns.CHECKS.items():
        yield name, shape, torch.bfloat16, functools.partial(attempt, default)
    for name, attempt in check_packages.CHECKS.items():
        if check_packages.is_ours(name):
            yield name, check_patterns.SHAPE, torch.bfloat16, functools.partial(attempt, default)
    for shape, dtype in itertools.product(check_decoding.CACHE_SHAPES, _DTYPES):
        yield "cache", shape, dtype, check_decoding.try_cache
    for dtype in (*_DTYPES, torch.float32):
        yield "merge", check_decoding.MERGE_SHAPE, dtype, check_decoding.try_merge
    if target:
        yield "mend", check_decoding.MENDING_SHAPE, torch.bfloat16, check_decoding.try_mending
        for shape in check_decoding.BYTE_CACHE_SHAPES:
            yield "8-bit-cache", shape, torch.bfloat16, check_decoding.try_byte_cache
    # Last, because a launch that fails in a broken SDPA can fail every later one.
    for shape, dtype in itertools.product(_SHAPES, _DTYPES):
        yield EXACT.label, shape, dtype, functools.partial(_try, EXACT, NO_WINDOW)


def _try(
    recipe: Recipe, window: tuple[int, int], shape: Shape, dtype: torch.dtype, device: str
) -> Outcome:
    on_cpu = shape.inputs("cpu", dtype)
    options: dict[str, Any] = {
        **recipe.keywords,
        "is_causal": shape.is_causal,
        "window_size": window,
    }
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
    tolerance = _SDPA_LSE_TOLERANCE if backend == "sdpa" else recipe.lse_tolerance
    return (
        error.cosine >= recipe.lowest_cosine and lse_error <= tolerance,
        backend,
        error.line_with(lse_error),
    )
