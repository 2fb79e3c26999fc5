"""`Report`: what attention did in a run, as a table, as JSON and as a picture."""

import atexit
import dataclasses
import importlib.util
import json
import math
import operator
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from .._core import settings
from .._ops import recording
from .._ops.recording import Call

_COLUMNS = ("Path", "Calls", "Seconds", "Saved", "Density", "Guarded heads", "Error", "Worst")


class Report:
    """Measures the attention calls of every thread while its `with` block runs.

    Measuring waits for the GPU around each call and changes no result. A report may be entered
    again, and then adds to its `calls`.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __enter__(self) -> "Report":
        if any(log is self.calls for log in recording.logs):
            raise RuntimeError("this report is already on, and would count each call twice")
        recording.logs.append(self.calls)
        return self

    def __exit__(self, *_: object) -> None:
        recording.logs[:] = [log for log in recording.logs if log is not self.calls]

    def __str__(self) -> str:
        if not self.calls:
            return "No attention call reached sageattn."
        rows = [_row(path, calls) for path, calls in _grouped(self.calls, "path").items()]
        table = [_COLUMNS, *rows, _row("All", self.calls)]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ["  ".join([x[0].ljust(first), *map(str.rjust, x[1:], widths)]) for x in table]
        lines.append("")
        for (path, reason), calls in _grouped(self.calls, "path", "reason").items():
            lines.append(f"{len(calls)} x {path}: {reason}")
        if measured := [x for x in self.calls if x.error is not None and x.layer is not None]:
            worst = max(measured, key=lambda call: _rank(call.error))
            step = "" if worst.step is None else f" at step {worst.step}"
            lines.append(f"The worst error is in layer {worst.layer}{step}.")
        return "\n".join(lines)

    def to_json(self) -> str:
        """The totals of each path, and every call. An error that is not finite is a string."""
        paths = {path: _totals(calls) for path, calls in _grouped(self.calls, "path").items()}
        calls = [dataclasses.asdict(call) for call in self.calls]
        text = json.dumps({"total": _totals(self.calls), "paths": paths, "calls": calls})
        return json.dumps(json.loads(text, parse_constant=str), indent=1)

    def plot(self) -> Any:
        """A matplotlib figure of the worst error of each layer at each step."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        cells = _grouped([x for x in self.calls if x.error is not None], "layer", "step")
        worst = {(y or 0, x or 0): _totals(calls)["worst_error"] for (y, x), calls in cells.items()}
        layers, steps = (1 + max(each) for each in zip((0, 0), *worst, strict=True))
        grid = [[worst.get((y, x), math.nan) for x in range(steps)] for y in range(layers)]

        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.add_subplot(xlabel="Step", ylabel="Layer")
        axes.set_title("Sampled error of attention" if worst else "No call was quantized")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        image = axes.imshow(grid, aspect="auto", vmin=0)
        figure.colorbar(image, format=PercentFormatter(1), label="Relative L1")
        return figure

    def save(self, stem: str | os.PathLike[str]) -> list[Path]:
        """Write `stem`.txt, `stem`.json and, where matplotlib is installed, `stem`.png."""
        table, data, picture = (Path(f"{os.fspath(stem)}.{x}") for x in ("txt", "json", "png"))
        table.parent.mkdir(parents=True, exist_ok=True)
        table.write_text(f"{self}\n", encoding="utf-8")
        data.write_text(self.to_json(), encoding="utf-8")
        if not importlib.util.find_spec("matplotlib"):
            return [table, data]
        self.plot().savefig(picture)
        return [table, data, picture]


def start_if_the_variable_asks() -> None:
    if folder := settings.report_folder():
        if importlib.util.find_spec("matplotlib"):  # its first import cannot run at exit
            importlib.import_module("matplotlib.figure")
        atexit.register(_hand_in, Report().__enter__(), Path(folder).absolute())


def _hand_in(report: Report, folder: Path) -> None:
    """Each process has its own files, so that workers and ranks do not overwrite each other's."""
    print(report, file=sys.stderr)
    if report.calls:
        files = report.save(folder / f"sageattn-{os.getpid()}")
        print("Saved", *files, file=sys.stderr)


def _grouped(calls: list[Call], *names: str) -> dict[Any, list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[operator.attrgetter(*names)(call)].append(call)
    return groups


def _rank(error: float | None) -> float:
    """`max` would pass over a NaN, which is the worst error of all."""
    return math.inf if error is None or math.isnan(error) else error


def _totals(calls: list[Call]) -> dict[str, Any]:
    saved = [x.sdpa_seconds - x.seconds for x in calls if x.sdpa_seconds is not None]
    densities = [x.density for x in calls if x.density is not None]
    errors = [x.error for x in calls if x.error is not None]
    return {
        "calls": len(calls),
        "seconds": sum(x.seconds for x in calls),
        "seconds_saved": sum(saved) if saved else None,
        "density": statistics.fmean(densities) if densities else None,
        "heads": sum(x.heads for x in calls),
        "guarded_heads": sum(x.guarded_heads for x in calls),
        "mean_error": statistics.fmean(errors) if errors else None,
        "worst_error": max(errors, key=_rank, default=None),
    }


def _row(name: str, calls: list[Call]) -> tuple[str, ...]:
    totals = _totals(calls)

    def cell(key: str, style: str) -> str:
        return "-" if totals[key] is None else format(totals[key], style)

    return (
        name,
        cell("calls", "d"),
        cell("seconds", ".3f"),
        cell("seconds_saved", ".3f"),
        cell("density", ".2f"),
        f"{totals['guarded_heads']} of {totals['heads']}" if totals["heads"] else "-",
        cell("mean_error", ".2%"),
        cell("worst_error", ".2%"),
    )
