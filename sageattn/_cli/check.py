"""A self-test: each precision against float32 SDPA, on shapes with ragged tiles."""

import itertools

import torch

from .. import explain, reference, sageattn
from . import measure
from .shapes import Shape

_SHAPES = (
    Shape(2, 3, 1001, 503, 128),
    Shape(1, 4, 777, 777, 64, is_causal=True),
    Shape(1, 2, 300, 1500, 64),
    Shape(1, 2, 1100, 1100, 128, is_causal=True),
)
# The lowest cosine, and the largest difference in any row's log-sum-exp.
_BOUNDS = {"fast": (0.999, 0.1), "accurate": (0.9999, 0.1), "exact": (0.99999, 0.001)}


def run() -> int:
    device, machine = measure.choose_device()
    print(machine)
    cases = itertools.product(_SHAPES, (torch.float16, torch.bfloat16), _BOUNDS)
    failures = sum(not _passes(*case, device) for case in cases)
    print(f"{failures} checks failed." if failures else "All checks passed.")
    return 1 if failures else 0


def _passes(shape: Shape, dtype: torch.dtype, precision: str, device: str) -> bool:
    q, k, v = shape.inputs(device, dtype)
    wide = q.float(), k.float(), v.float()
    exact = torch.ops.aten.scaled_dot_product_attention(*wide, is_causal=shape.is_causal)
    _, exact_lse = reference.exact(*wide, shape.is_causal)
    out, lse = sageattn(q, k, v, is_causal=shape.is_causal, return_lse=True, precision=precision)

    error, lse_error = measure.error(out, exact), float((lse - exact_lse).abs().max())
    lowest_cosine, lse_tolerance = _BOUNDS[precision]
    passed = error.cosine >= lowest_cosine and lse_error <= lse_tolerance
    backend = explain(q, k, v, is_causal=shape.is_causal, precision=precision).backend
    print(
        f"{'ok' if passed else 'FAILED':7}{f'{precision} on {backend}':22}{shape!s:25}"
        f"{str(dtype).removeprefix('torch.'):9} cosine {error.cosine:.6f}  "
        f"relative L1 {error.relative_l1:.2%}  LSE {lse_error:.4f}",
        flush=True,
    )
    return passed
