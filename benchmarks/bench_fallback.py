"""Times masked calls under default settings beside SDPA, through `sageattn` and through the patch.

Exits with 1 if one is below 0.95 of SDPA's speed, or, where SDPA takes under 200 microseconds,
more than 15 microseconds slower.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import sageattn
from sageattn import reference
from sageattn._cli import measure
from sageattn._cli.shapes import Shape

LEAST_SPEED, SHORT_SECONDS, MOST_EXTRA_SECONDS = 0.95, 200e-6, 15e-6
CHECKED_QUERIES = 512


class Call(NamedTuple):
    name: str
    shape: Shape
    mask_shape: tuple[int, ...]
    is_bool: bool = False


CALLS = (
    Call("key bias, LTX", Shape(2, 32, 16384, 128, 64), (2, 32, 1, 128)),
    Call("key bias, PixArt", Shape(2, 16, 4096, 120, 72), (2, 16, 1, 120)),
    Call("score bias, T5", Shape(1, 64, 512, 512, 64), (1, 64, 512, 512)),
    Call("score bias, T5", Shape(8, 64, 512, 512, 64), (1, 64, 512, 512)),
    Call("sample bias, T5", Shape(8, 64, 512, 512, 64), (8, 64, 512, 512)),
    Call("bool, one query", Shape(1, 32, 1, 2048, 128), (1, 1, 1, 2048), is_bool=True),
    Call("key bias", Shape(1, 24, 16384, 16384, 128), (1, 1, 1, 16384)),
    Call("score bias", Shape(1, 24, 8192, 8192, 128), (1, 1, 8192, 8192)),
    Call("bias of each head", Shape(2, 16, 4096, 4096, 64), (1, 16, 4096, 4096)),
)


def compare(call: Call) -> bool:
    q, k, v = call.shape.inputs("cuda")
    mask: Tensor = torch.randn(call.mask_shape, device="cuda", dtype=q.dtype)
    mask = mask > 0 if call.is_bool else mask
    calls: dict[str, Any] = {
        "sdpa": partial(functional.scaled_dot_product_attention, q, k, v, mask)
    }
    calls["sageattn"] = partial(sageattn.sageattn, q, k, v, attn_mask=mask)
    with sageattn.patch_sdpa():
        calls["patch"] = partial(functional.scaled_dot_product_attention, q, k, v, mask)

    rows = slice(1), slice(1), slice(CHECKED_QUERIES)
    exact, _ = reference.exact(q[rows].float(), k[:1, :1], v[:1, :1], attn_mask=mask[rows])
    seconds = measure.seconds(calls, "cuda", round_seconds=0.06)
    figures = (
        f"{seconds[name] * 1e6:9.1f}{seconds['sdpa'] / seconds[name]:6.2f}x"
        f"{measure.error(each()[rows], exact).relative_l1:6.1%}"
        for name, each in calls.items()
    )
    path = sageattn.explain(q, k, v, attn_mask=mask).precision
    print(f"{call.name:19}{call.shape!s:22}{path:6}", *figures, flush=True)
    base = seconds["sdpa"]
    limit = base + MOST_EXTRA_SECONDS if base < SHORT_SECONDS else base / LEAST_SPEED
    return max(seconds.values()) <= limit


if __name__ == "__main__":
    print(f"{'microseconds, speed and relative L1 of':47}{'SDPA':>23}{'sageattn':>23}{'patch':>23}")
    failures = [call for call in CALLS if not compare(call)]
    raise SystemExit(1 if failures else 0)
