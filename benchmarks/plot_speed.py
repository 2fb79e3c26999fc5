"""Draws the README's chart from the benchmark's JSON. It needs matplotlib, and no GPU.

python benchmarks/bench_peers.py --json > speed.json  # or python -m sageattn bench --json
python benchmarks/plot_speed.py speed.json docs/speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

OURS = {"fast": "#0072b2", "accurate": "#e69f00"}
COLOURS = OURS | {"fa3": "#999999", "comfy-kitchen": "#009e73"}
GROUP_HEIGHT = 0.8
# Text stays text, and the same JSON gives the same bytes.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "sageattn"}


def chart(benchmark: dict[str, Any]) -> Figure:
    timed = [row for row in benchmark["results"] if row.get("speedup")]
    shapes = list(dict.fromkeys(row["shape"] for row in timed if row["call"] in OURS))
    if benchmark["device"] != "cuda" or not shapes:
        raise SystemExit("the JSON holds no timing of fast or accurate beside SDPA on a GPU")

    drawn = [row for row in timed if row["shape"] in shapes]
    calls = [call for call in COLOURS if any(row["call"] == call for row in drawn)]
    height = GROUP_HEIGHT / len(calls)
    figure = Figure(figsize=(8, 1.3 + 0.22 * len(calls) * len(shapes)), layout="constrained")
    axes = figure.subplots()
    for turn, call in enumerate(calls):
        rows = [row for row in drawn if row["call"] == call]
        shift = (turn + 0.5) * height - GROUP_HEIGHT / 2
        places = [shapes.index(row["shape"]) + shift for row in rows]
        speedups = [row["speedup"] for row in rows]
        name = rows[0]["path"] if call == "fa3" else call
        bars = axes.barh(places, speedups, height, color=COLOURS[call], label=name)
        labels = [f"{row['speedup']:.2f}x, error {row['relative_l1']:.1%}" for row in rows]
        axes.bar_label(bars, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 0})

    backends = " or ".join(sorted({row["path"] for row in timed if row["call"] == "sdpa"}))
    axes.axvline(1, color="black", linewidth=1, linestyle="--", label=f"SDPA ({backends})")
    axes.set_yticks(range(len(shapes)), shapes)
    axes.set_ylim(len(shapes) - 0.4, -0.6)
    axes.margins(x=0.25)  # room for the labels
    axes.set_xlabel("Speed of the whole call, as a multiple of SDPA's. Error is relative L1.")
    axes.set_title(benchmark["machine"]["GPU 0"].split(",")[0], loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(calls) + 1, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("json", type=Path, help="the benchmark's output")
    parser.add_argument("picture", help="an .svg or .png file to write")
    arguments = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        figure = chart(json.loads(arguments.json.read_text()))
        figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
