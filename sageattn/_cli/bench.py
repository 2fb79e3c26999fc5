"""Whole calls, quantization included, timed beside SDPA, with the error next to each speed."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .. import explain, reference, sageattn, sageattn_varlen, sparse_sageattn
from .._backends.native import library
from .._core import torch_private
from .._core.recipes import RECIPES
from .._core.targets import Target
from .._core.types import Options, Problem
from .._ops import dispatch
from . import info, measure, shapes

_CHECKED_QUERIES = 1024  # of the last head; exact attention on all would outlast the benchmark
_CALLS: dict[str, dict[str, Any]] = {"auto": {}}
_CALLS |= {recipe.label: recipe.keywords for recipe in RECIPES.values() if recipe.qk_dtype}
_TOPK = 0.25
_NO_MEMORY = "out of memory"


def _spelled(keywords: dict[str, str]) -> str:
    return " with ".join(f'{name}="{x}"' for name, x in keywords.items() if x != "int8")


_HOW_TO_CALL = {
    "sdpa": "torch's SDPA",
    **{name: _spelled(keywords) for name, keywords in _CALLS.items() if keywords},
    "exact": 'sageattn_varlen with precision="exact"',
}

_Prepare = Callable[[], tuple[str, measure.Call]]  # gives a call and its path, or raises
_Peer = Callable[[Tensor, Tensor, Tensor, bool], tuple[str, measure.Call]]  # the same, from inputs


@dataclass(frozen=True)
class Row:
    shape: str
    call: str
    path: str
    milliseconds: float
    tops: float
    speedup: float | None  # None if SDPA failed
    cosine: float
    relative_l1: float
    extra_mib: float | None


@dataclass(frozen=True)
class Failure:
    shape: str
    call: str
    path: str
    failure: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=shapes.parse,
        metavar="SHAPE",
        help=f"one of {', '.join(shapes.NAMED)}, or {shapes.SYNTAX}; by default all the named ones",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(requested: list[shapes.Shape], as_json: bool, **peers: _Peer) -> int:
    device, machine = measure.choose_device()
    print(machine, file=sys.stderr)
    chosen = requested or (list(shapes.NAMED.values()) if device == "cuda" else [shapes.SMALL])
    rows: list[Row | Failure] = []
    for number, shape in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {shape.name}", file=sys.stderr, flush=True)
        try:
            rows += compare(shape, device, **peers)
        except torch.OutOfMemoryError:
            print("  skipped: it does not fit in this GPU's memory", file=sys.stderr)
    if as_json:
        results = [asdict(row) for row in rows]
        print(json.dumps({"machine": info.facts(), "device": device, "results": results}, indent=2))
    else:
        print(report(rows, device))
    return exit_status(rows)


def compare(shape: shapes.Shape, device: str, **peers: _Peer) -> list[Row | Failure]:
    """One row for SDPA, one for each peer, and one for each precision that can serve the shape."""
    q, k, v = shape.inputs(device)
    checked = (slice(-1, None), slice(-1, None), slice(_CHECKED_QUERIES))
    exact, _ = reference.exact(q[checked].float(), k[-1:, -1:], v[-1:, -1:], shape.is_causal)

    paths, calls, errors, failures = {}, {}, {}, {}
    for name, prepare in _candidates(q, k, v, shape.is_causal, peers):
        try:
            paths[name], call = prepare()
            errors[name] = measure.error(cast(Tensor, call())[checked], exact)
            calls[name] = call
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) and name not in paths:
                continue  # it does not serve this shape or this GPU
            paths.setdefault(name, "-")
            is_memory = isinstance(error, torch.OutOfMemoryError)
            failures[name] = _NO_MEMORY if is_memory else " ".join(str(error).split())
    times = measure.seconds(calls, device)
    return [
        Failure(shape.name, name, path, failures[name])
        if name in failures
        else Row(
            shape.name,
            name,
            path,
            times[name] * 1e3,
            shape.operations / times[name] / 1e12,
            times["sdpa"] / times[name] if "sdpa" in times else None,
            *errors[name],
            measure.extra_bytes(calls[name]) / 2**20 if device == "cuda" else None,
        )
        for name, path in paths.items()
    ]


def report(rows: list[Row | Failure], device: str) -> str:
    advice = list(_advice(rows)) if _radeon(torch.device(device)) else []
    return "\n".join([_table(rows), *([""] if advice else []), *advice])


def exit_status(rows: list[Row | Failure]) -> int:
    """Running out of memory is an answer, unless every call does."""
    has_fault = any(isinstance(row, Failure) and row.failure != _NO_MEMORY for row in rows)
    return 1 if has_fault or not any(isinstance(row, Row) for row in rows) else 0


def _radeon(device: torch.device) -> Target | None:
    target = library.hardware_of(device).target
    return target if target and target.is_amd else None


def _candidates(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, peers: dict[str, _Peer]
) -> Iterator[tuple[str, _Prepare]]:
    for name, peer in {"sdpa": _sdpa, **peers}.items():
        yield name, partial(peer, q, k, v, is_causal)
    for name, keywords in _CALLS.items():
        yield name, partial(_ours, sageattn, q, k, v, is_causal=is_causal, **keywords)
    # ROCm's SDPA may be unfused, and on RDNA3 only skipping blocks is likely to gain.
    if radeon := _radeon(q.device):
        yield "exact", partial(_exact_kernels, q, k, v, is_causal)
        sparse = partial(sparse_sageattn, topk=_TOPK)
        options = {"is_causal": is_causal, "precision": RECIPES[radeon.family.recipes[0]].precision}
        yield "sparse", partial(_ours, sparse, q, k, v, **options)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> tuple[str, measure.Call]:
    backend = SDPBackend(torch_private.fused_sdp_choice(q, k, v, is_causal=is_causal))
    call = partial(torch.ops.aten.scaled_dot_product_attention, q, k, v, is_causal=is_causal)
    return backend.name.lower().removesuffix("_attention"), call


def _ours(
    function: Callable[..., object], q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> tuple[str, measure.Call]:
    plan = explain(q, k, v, **options)
    return f"{plan.precision} on {plan.backend}", partial(function, q, k, v, **options)


def _exact_kernels(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> tuple[str, measure.Call]:
    """As a packed batch, because a plain call with precision="exact" goes to SDPA."""
    q_shape, k_shape = ((1, x.shape[1], len(x) * x.shape[2], x.shape[3]) for x in (q, k))
    packed = Problem(q.dtype, q_shape, k_shape, v.shape[3], sequences=len(q))
    plan = dispatch.plan(Options(precision="exact"), q.device, packed)
    if plan.backend == "sdpa":
        raise NotImplementedError("our kernels cannot serve this shape")
    samples = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
    offsets, batch = (samples * q.shape[2], samples * k.shape[2]), len(q)
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))

    def call() -> Tensor:
        out = sageattn_varlen(q, k, v, *offsets, None, None, is_causal, precision="exact")
        return torch.unflatten(cast(Tensor, out), 0, (batch, -1)).transpose(1, 2)

    return f"exact on {plan.backend}", call


def _table(rows: list[Row | Failure]) -> str:
    lines = [["shape", "call", "path", "ms", "TOPS", "x SDPA", "cosine", "rel. L1", "extra MiB"]]
    lines += [[row.shape, row.call, row.path, *_figures(row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    template = "  ".join(f"{{:{'<' if i < 3 else '>'}{width}}}" for i, width in enumerate(widths))
    notes = ["", *(f"  failed: {row.failure}" if isinstance(row, Failure) else "" for row in rows)]
    return "\n".join(template.format(*line) + note for line, note in zip(lines, notes, strict=True))


def _figures(row: Row | Failure) -> list[str]:
    if isinstance(row, Failure):
        return ["-"] * 6
    speedup = "-" if row.speedup is None else f"{row.speedup:.2f}"
    memory = "-" if row.extra_mib is None else f"{row.extra_mib:.1f}"
    error = f"{row.cosine:.5f}", f"{row.relative_l1:.2%}"
    return [f"{row.milliseconds:.3f}", f"{row.tops:.0f}", speedup, *error, memory]


def _advice(rows: list[Row | Failure]) -> Iterator[str]:
    """For a Radeon, whose torch may lack a fused SDPA."""
    dense = [row for row in rows if isinstance(row, Row) and row.call in _HOW_TO_CALL]
    for shape in dict.fromkeys(row.shape for row in dense):
        best = min((row for row in dense if row.shape == shape), key=lambda row: row.milliseconds)
        yield f"Fastest dense call on {shape}: {_HOW_TO_CALL[best.call]}."
    if any(isinstance(row, Row) and row.call == "sparse" for row in rows):
        yield f"sparse is topk={_TOPK}. Gaussians have nothing to skip, so judge only its speed."
    if any(row.call == "sdpa" and row.path == "math" for row in rows):
        yield (
            "torch ran SDPA unfused. Try again with TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1, "
            "which may give it a fused kernel."
        )
