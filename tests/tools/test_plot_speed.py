"""benchmarks/plot_speed.py, on made-up figures in the benchmark's own format."""

import json
import sys
from xml.etree import ElementTree

import pytest

from sageattn._cli import bench, info, measure, shapes

pytest.importorskip("matplotlib")
import plot_speed


def made_up_rows(shape, _):
    def row(call, path, speedup, error):
        return bench.Row(shape.name, call, path, 1, 1, speedup, 1, error, 0)

    rows = [
        row("sdpa", "cudnn", 1, 0),
        row("fast", "", shape.heads / 8, 0.04),
        row("fp8", "", 9, 0),
        row("fa3", "A peer", 1.25, 0.002),
    ]
    failure = bench.Failure(shape.name, "accurate", "", "out of memory")
    return [*rows, failure if shape.name == "flux" else row("accurate", "", 0.75, 0.012)]


@pytest.fixture
def benchmark_json(monkeypatch, capsys):
    monkeypatch.setattr(measure, "choose_device", lambda: ("cuda", ""))
    monkeypatch.setattr(info, "facts", lambda: {"GPU 0": "Made-up GPU, 80 GiB"})
    monkeypatch.setattr(bench, "compare", made_up_rows)
    bench.run([shapes.NAMED["wan1.3b"], shapes.NAMED["flux"]], as_json=True)
    return capsys.readouterr().out


def test_each_bar_has_its_length_and_its_error(benchmark_json, tmp_path, monkeypatch):
    (axes,) = plot_speed.chart(json.loads(benchmark_json)).axes
    widths = [[bar.get_width() for bar in bars] for bars in axes.containers]
    assert widths == [[1.5, 3], [0.75], [1.25, 1.25]]

    source, picture = tmp_path / "speed.json", tmp_path / "speed.svg"
    source.write_text(benchmark_json)
    monkeypatch.setattr(sys, "argv", ["", str(source), str(picture)])
    plot_speed.main()
    texts = {each.text for each in ElementTree.parse(picture).iterfind(".//{*}text")}
    assert {"Made-up GPU", "SDPA (cudnn)", "A peer", "wan1.3b", "flux"} <= texts
    labels = {"1.50x, error 4.0%", "3.00x, error 4.0%", "0.75x, error 1.2%", "1.25x, error 0.2%"}
    assert {text for text in texts if ", error" in text} == labels


def test_a_run_with_no_peer_is_drawn(benchmark_json):
    benchmark = json.loads(benchmark_json)
    benchmark["results"] = [row for row in benchmark["results"] if row["call"] != "fa3"]
    (axes,) = plot_speed.chart(benchmark).axes
    assert [bars.get_label() for bars in axes.containers] == ["fast", "accurate"]


def test_timings_of_the_cpu_are_not_drawn(benchmark_json):
    with pytest.raises(SystemExit, match="on a GPU"):
        plot_speed.chart(json.loads(benchmark_json) | {"device": "cpu"})
