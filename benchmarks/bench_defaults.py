"""Times whole calls under default settings beside SDPA, with their extra memory and their error.

With --random it draws calls of every kind of mask, window, layout and packing, and exits with 1 if
one of 200 microseconds or more has less than 0.95 of SDPA's speed.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sageattn import explain, sageattn, sageattn_varlen
from sageattn._cli import measure
from sageattn._cli.shapes import NAMED, Shape

LEAST_SECONDS, LEAST_SPEEDUP, CHECKED_ROWS = 200e-6, 0.95, 256
MOST_MASK_ENTRIES = 2**29
FIRST_SEED = 1000  # the cost model was fitted on the calls of lower ones
ROUND_SECONDS, SCREENING_SECONDS = 0.06, 0.004
RETIMED_BELOW = 0.96  # after screening, in whose short rounds the first call's host time shows

sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)


class Case(NamedTuple):
    shape: Shape
    kind: str = "plain"
    group: int = 1  # query heads for each KV head
    layout: str = "NHD"  # of the memory
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{self.shape.name:26}{self.kind:15}{self.layout:6}{self.group:2}"


TABLE = [
    *(Case(NAMED[name]) for name in ("wan1.3b", "wan14b", "causal16k", "flux", "wan-cross")),
    Case(Shape(1, 24, 16384, 16384, 128), "key bias"),
    Case(Shape(1, 24, 8192, 8192, 128), "score bias"),
    Case(Shape(2, 16, 4096, 4096, 64), "head bias"),
    *(Case(Shape(1, 12, queries, 32760, 128)) for queries in (4680, 1560, 390)),
    *(Case(NAMED[name], "packed") for name in ("flux", "wan-cross")),
]
MASKS = {  # which of batch, heads and queries it has, and whether it is additive
    "key padding": (1, 0, 0, False),
    "bool matrix": (0, 0, 1, False),
    "key bias": (1, 0, 0, True),
    "score bias": (0, 0, 1, True),
    "head bias": (0, 1, 1, True),
}


def inputs(case: Case) -> list[Tensor]:
    q, k, v = case.shape.inputs("cuda", case.dtype)
    tensors = [q, *(x[:, : case.shape.heads // case.group] for x in (k, v))]
    if case.layout == "fused":  # each token's row is a third of a wider one
        wide = (torch.cat([x.transpose(1, 2)] * 3, 2) for x in tensors)
        return [x[:, :, : x.shape[2] // 3].transpose(1, 2) for x in wide]
    return [x.contiguous() for x in tensors] if case.layout == "HND" else tensors


def mask_shape(case: Case) -> list[int]:
    sizes = zip(case.shape[:3], MASKS[case.kind], strict=False)
    return [*(size if is_own else 1 for size, is_own in sizes), case.shape.keys]


def calls_of(case: Case) -> dict[str, Callable[[], Any]]:
    """SDPA gets a window as a ready mask, and a packed batch as a plain one."""
    (batch, _, queries, keys, _, is_causal), (q, k, v) = case.shape, inputs(case)
    ours: dict[str, Any] = {"is_causal": is_causal}
    theirs = dict(ours)
    if case.kind == "packed":
        arguments: list[Any] = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
        arguments += [(torch.arange(batch + 1, device="cuda") * n).int() for n in (queries, keys)]
        arguments += [queries, keys]
        packed = partial(sageattn_varlen, *arguments, **ours)
        return {"ours": packed, "sdpa": partial(sdpa, q, k, v, **theirs)}
    if case.kind == "window":
        ours["window_size"] = left, right = keys // 4, keys // 8
        band = torch.ones(queries, keys, dtype=torch.bool, device="cuda")
        theirs["attn_mask"] = band.triu_(keys - queries - left).tril_(keys - queries + right)
    elif case.kind in MASKS:
        mask = torch.randn(mask_shape(case), dtype=case.dtype, device="cuda")
        if case.kind == "key padding":
            mask[..., : keys * 15 // 16] = 0
        ours["attn_mask"] = theirs["attn_mask"] = mask if MASKS[case.kind][3] else mask <= 0
    return {"ours": partial(sageattn, q, k, v, **ours), "sdpa": partial(sdpa, q, k, v, **theirs)}


def drawn(seed: int) -> Case:
    draw = random.Random(seed)
    while True:
        batch, group = draw.choice((1, 1, 2, 4)), draw.choice((1, 1, 1, 4))
        heads, queries, keys = (int(2 ** draw.uniform(*n)) for n in ((1, 6), (5, 15), (6, 15)))
        keys, kind = (
            draw.choice((keys, queries)),
            draw.choice(("plain",) * 3 + ("packed", "window", *MASKS)),
        )
        if draw.random() < 0.7:
            queries, keys = -(-queries // 8) * 8, -(-keys // 8) * 8
        dim = draw.choice((40, 64, 64, 80, 96, 128, 128, 128, 128, 160, 256))
        is_causal = kind in ("plain", "packed") and queries == keys and draw.random() < 0.4
        shape = Shape(batch, -(-heads // group) * group, queries, keys, dim, is_causal)
        layout, dtype = (
            draw.choice(("NHD", "HND", "fused")),
            draw.choice((torch.half, torch.bfloat16)),
        )
        case = Case(shape, kind, group, layout, dtype)
        entries = torch.Size(mask_shape(case) if kind in MASKS else (queries, keys)).numel()
        if 5e10 < shape.operations < 1.5e12 and entries <= MOST_MASK_ENTRIES:
            return case


def report(case: Case, calls: dict[str, Any], round_seconds: float) -> dict[str, float]:
    """The error is against SDPA's result, whose own is 0.2%."""
    times, ours = measure.seconds(calls, "cuda", round_seconds), calls["ours"]
    is_packed = case.kind == "packed"
    out = ours()[:CHECKED_ROWS, 0] if is_packed else ours()[0, 0, -CHECKED_ROWS:]
    expected = calls["sdpa"]()[0, 0]
    expected = expected[:CHECKED_ROWS] if is_packed else expected[-CHECKED_ROWS:]
    error = measure.error(out[: len(expected)], expected.nan_to_num()).relative_l1
    plan = "" if is_packed else str(explain(*ours.args, **ours.keywords)).split(":")[0]
    print(
        f"{case}{times['ours'] * 1e3:9.3f}{times['sdpa'] / times['ours']:8.2f}"
        f"{measure.extra_bytes(ours) / 2**20:6.0f}{error:9.1%}  {plan}",
        flush=True,
    )
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=0, metavar="CALLS")
    wanted, speedups = parser.parse_args().random, []
    print(f"{'':49}       ms  x SDPA   MiB  rel. L1")
    if not wanted:
        for case in TABLE:
            report(case, calls_of(case), ROUND_SECONDS)
        return 0
    for case in map(drawn, count(FIRST_SEED)):
        times = report(case, calls_of(case), SCREENING_SECONDS)
        if times["sdpa"] < RETIMED_BELOW * times["ours"]:
            times = report(case, calls_of(case), ROUND_SECONDS)
        if times["sdpa"] >= LEAST_SECONDS:
            speedups.append(times["sdpa"] / times["ours"])
        if len(speedups) == wanted:
            break
    slow = sum(x < LEAST_SPEEDUP for x in speedups)
    print(f"{slow} of {wanted} calls are under {LEAST_SPEEDUP}; the least is {min(speedups):.2f}.")
    return int(slow > 0)


if __name__ == "__main__":
    raise SystemExit(main())
