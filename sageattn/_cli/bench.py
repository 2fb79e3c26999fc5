"""Whole calls, quantization included, timed beside SDPA, with the error next to each speed."""

import json
import sys
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .. import explain, reference, sageattn
from . import info, measure, shapes

_CHECKED_QUERIES = 1024  # of the last head; exact attention on all would outlast the benchmark
_CALLS: dict[str, dict[str, Any]] = {
    "auto": {},
    "fast": {"precision": "fast"},
    "accurate": {"precision": "accurate"},
    "fp8": {"precision": "accurate", "qk_dtype": "fp8"},
}


@dataclass(frozen=True)
class Row:
    shape: str
    call: str
    path: str
    milliseconds: float
    tops: float
    speedup: float
    cosine: float
    relative_l1: float
    extra_mib: float | None


def run(requested: list[shapes.Shape], as_json: bool) -> int:
    device, machine = measure.choose_device()
    print(machine, file=sys.stderr)
    chosen = requested or (list(shapes.NAMED.values()) if device == "cuda" else [shapes.SMALL])
    rows: list[Row] = []
    for number, shape in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {shape.name}", file=sys.stderr, flush=True)
        try:
            rows += compare(shape, device)
        except torch.OutOfMemoryError:
            print("  skipped: it does not fit in this GPU's memory", file=sys.stderr)
    if as_json:
        results = [asdict(row) for row in rows]
        print(json.dumps({"machine": info.facts(), "device": device, "results": results}, indent=2))
    else:
        print(table(rows))
    return 0 if rows else 1


def compare(shape: shapes.Shape, device: str) -> list[Row]:
    """One row for SDPA, and one for each precision that can serve the shape."""
    q, k, v = shape.inputs(device)
    sdpa = torch.ops.aten.scaled_dot_product_attention
    calls: dict[str, measure.Call] = {"sdpa": partial(sdpa, q, k, v, is_causal=shape.is_causal)}
    backend = SDPBackend(torch._fused_sdp_choice(q, k, v, is_causal=shape.is_causal))
    paths = {"sdpa": backend.name.lower().removesuffix("_attention")}
    for name, keywords in _CALLS.items():
        try:
            plan = explain(q, k, v, is_causal=shape.is_causal, **keywords)
        except NotImplementedError:
            continue
        paths[name] = f"{plan.precision} on {plan.backend}"
        calls[name] = partial(sageattn, q, k, v, is_causal=shape.is_causal, **keywords)

    checked = (slice(-1, None), slice(-1, None), slice(_CHECKED_QUERIES))
    exact, _ = reference.exact(q[checked].float(), k[-1:, -1:], v[-1:, -1:], shape.is_causal)
    errors = {n: measure.error(cast(Tensor, call())[checked], exact) for n, call in calls.items()}
    times = measure.seconds(calls, device)
    return [
        Row(
            shape.name,
            name,
            paths[name],
            times[name] * 1e3,
            shape.operations / times[name] / 1e12,
            times["sdpa"] / times[name],
            *errors[name],
            measure.extra_bytes(call) / 2**20 if device == "cuda" else None,
        )
        for name, call in calls.items()
    ]


def table(rows: list[Row]) -> str:
    lines = [["shape", "call", "path", "ms", "TOPS", "x SDPA", "cosine", "rel. L1", "extra MiB"]]
    for row in rows:
        speed = [f"{row.milliseconds:.3f}", f"{row.tops:.0f}", f"{row.speedup:.2f}"]
        error = [f"{row.cosine:.5f}", f"{row.relative_l1:.2%}"]
        memory = "-" if row.extra_mib is None else f"{row.extra_mib:.1f}"
        lines.append([row.shape, row.call, row.path, *speed, *error, memory])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    template = "  ".join(f"{{:{'<' if i < 3 else '>'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(template.format(*line) for line in lines)
