"""Plots the error and time of sparse attention against density on your own q, k and v.

    torch.save({"q": q, "k": k, "v": v}, "qkv.pt")  # in your model, where it calls attention
    python scripts/plot_sparse.py qkv.pt --output sparse.png

It also draws the first head's block map. With no matplotlib it only prints the table.
"""

import argparse
import dataclasses
import importlib.util
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sageattn import explain, sageattn, sparse_sageattn
from sageattn._backends import sparse as sparse_backend
from sageattn._cli import measure
from sageattn._core import shapes, sparsity
from sageattn._core.types import Options

TOPKS = (0.05, 0.1, 0.25, 0.5, 0.75)


class Point(NamedTuple):
    series: str
    density: float
    percent: float
    milliseconds: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", help="from torch.save, or safetensors")
    parser.add_argument("--prefix", default="", help='of the names "q", "k" and "v" in the file')
    parser.add_argument("--layout", choices=["HND", "NHD"], default="HND")
    parser.add_argument("--causal", action="store_true")
    parser.add_argument("--scale", type=float)
    parser.add_argument("--precision", choices=["fast", "accurate"], default="fast")
    parser.add_argument("--map-topk", type=float, default=0.25, help="topk of the block map")
    parser.add_argument("--output", default="sparse.png")
    return parser.parse_args()


def load(path: str, prefix: str, layout: str, device: str) -> list[Tensor]:
    if path.endswith(".safetensors"):
        from safetensors.torch import load_file

        saved = load_file(path)
    else:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    names = [prefix + name for name in "qkv"]
    if not isinstance(saved, dict) or not all(name in saved for name in names):
        found = list(saved) if isinstance(saved, dict) else f"a {type(saved).__name__}"
        raise SystemExit(f"{path} must be a dictionary with the tensors {names}; it holds {found}")
    dtype = torch.float16 if saved[names[0]].dtype == torch.float16 else torch.bfloat16
    return [shapes.swapped(saved[name].detach().to(device, dtype), layout) for name in names]


def sweep(qkv: list[Tensor], options: dict[str, Any], device: str) -> list[Point]:
    q, k, v = qkv
    unquantized: dict[str, Any] = options | {"precision": "exact"}
    exact: Any = sageattn(q.float(), k.float(), v.float(), **unquantized)
    runs: list[tuple[str, dict[str, Any]]] = [("default", {})]
    runs += [("in order", {"topk": topk, "regroup": False}) for topk in TOPKS]
    if not options["is_causal"]:
        runs += [("regrouped", {"topk": topk, "regroup": True}) for topk in TOPKS]

    def point(series: str, call: Any, out: Any, density: float) -> Point:
        seconds = measure.seconds({series: call}, device, 0.05)[series]
        return Point(series, density, 100 * measure.error(out, exact).relative_l1, 1e3 * seconds)

    dense = partial(sageattn, q, k, v, **options)
    points = [point("dense", dense, dense(), 1)]
    for series, rule in runs:
        call = partial(sparse_sageattn, q, k, v, **options, **rule)
        out, density = call(return_density=True)
        points.append(point(series, call, out, float(density.mean())))
    return points


def block_map(qkv: list[Tensor], options: dict[str, Any], topk: float) -> Tensor:
    q, k, v = (x[:1, :1] for x in qkv)
    is_causal = options["is_causal"]
    pattern = sparse_backend.Pattern(*sparsity.rule_of(topk, None, None, q))
    plan, band = explain(q, k, v, **options), Options(is_causal, scale=options["sm_scale"])
    plan = dataclasses.replace(plan, regroups=not is_causal)
    return sparse_backend.run_selected(plan, q, k, v, None, band, pattern).blocks[0, 0].cpu()


def draw(points: list[Point], blocks: Tensor, title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4.5), layout="constrained")
    errors, times, picture = figure.subplots(1, 3)
    for series in dict.fromkeys(point.series for point in points):
        _, density, percent, milliseconds = zip(
            *(x for x in points if x.series == series), strict=True
        )
        errors.plot(density, percent, "o-", label=series)
        times.plot(density, milliseconds, "o-")
    errors.set(xlabel="density", ylabel="relative L1, %", yscale="log")
    errors.legend()
    times.set(xlabel="density", ylabel="milliseconds", ylim=(0, None))
    picture.imshow(
        blocks.numpy(), cmap="Blues", vmin=0, vmax=2, aspect="auto", interpolation="nearest"
    )
    picture.set(xlabel="key block", ylabel="query block", title="dark: computed; light: estimated")
    figure.suptitle(title)
    figure.savefig(path)


def main() -> None:
    arguments = parse_arguments()
    device, machine = measure.choose_device()
    qkv = load(arguments.file, arguments.prefix, arguments.layout, device)
    options = {
        "is_causal": arguments.causal,
        "sm_scale": arguments.scale,
        "precision": arguments.precision,
    }
    points = sweep(qkv, options, device)
    print(f"{machine}\n{'':10}{'density':>9}{'rel. L1':>9}{'ms':>10}")
    for series, density, percent, milliseconds in points:
        print(f"{series:10}{density:9.2f}{percent:8.2f}%{milliseconds:10.2f}")
    if importlib.util.find_spec("matplotlib") is None:
        raise SystemExit("the picture needs matplotlib: pip install matplotlib")
    draw(points, block_map(qkv, options, arguments.map_topk), machine, arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
