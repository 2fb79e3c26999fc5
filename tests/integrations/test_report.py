"""`Report`, SAGEATTN_REPORT and the line that says that sageattn is on."""

import json
import logging
import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import sageattn
from sageattn import Report, Schedule
from sageattn._ops import dispatch, recording
from support.cases import assert_same_bits, gaussian, random_mask, relative_l1
from support.oracle import exact
from support.schedules import assert_counts_match, kind_of
from support.sparse_cases import clustered
from support.tracing import captured, compile_whole
from support.witness import kernels_run


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "sm_scale": 0.2}, {"window_size": (50, 9)}, {"attn_mask": (300, 400)}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_the_sampled_error_is_the_call_s_and_no_result_changes(device, options):
    inputs = gaussian(device, 300, 400, 64, heads=4, kv_heads=2)
    if "attn_mask" in options:
        options = {"attn_mask": random_mask(device, *options["attn_mask"])}
    with Report() as report:
        out = sageattn.sageattn(*inputs, precision="fast", **options)
    assert_same_bits(out, sageattn.sageattn(*inputs, precision="fast", **options))
    (call,) = report.calls
    error = float(relative_l1(out, exact(*inputs, **options)[0]))
    assert call.error == pytest.approx(error, rel=0.15)
    assert call.seconds > 0 and (call.sdpa_seconds is None) == ("window_size" in options)


def test_it_counts_the_heads_that_the_guard_took(device):
    q, k, v = gaussian(device, 256, 256, 64, heads=3)
    q[:, 1] *= 1000
    with Report() as report, sageattn.watch_guard() as tripped:
        sageattn.sageattn(q, k, v, precision="fast")
    assert tripped[0].tolist() == [[False, True, False]] and "1 of 3" in str(report)


@pytest.mark.usefixtures("auto_quantizes")
def test_each_route_is_counted_once_with_its_reason(device, sageattention):
    q, k, v = gaussian(device, 200, 200, 64)
    offsets = torch.tensor([0, 200], device=device)
    compiled = compile_whole(lambda *inputs: sageattn.sageattn(*inputs))
    compiled(q, k, v)
    with Report() as report, kernels_run(device) as kernels, sageattn.patch_sdpa():
        F.scaled_dot_product_attention(q, k, v)
        sageattention.sageattn(q, k, v)
        sageattn.sageattn_varlen(*(x[0].transpose(0, 1) for x in (q, k, v)), offsets, offsets, 0, 0)
        compiled(q, k, v)
        F.scaled_dot_product_attention(q.float(), k.float(), v.float())
    sageattn.sageattn(q, k, v)
    assert [kind_of(call) for call in report.calls] == ["fast"] * 4 + ["SDPA"]
    assert "1 x SDPA: quantizing needs q, k and v in float16 or bfloat16" in str(report)
    assert_counts_match(report, kernels, device)


@pytest.mark.gpu
def test_the_variable_s_sparsity_has_a_density_and_a_graph_is_left_alone(monkeypatch):
    inputs = gaussian("cuda", 16384, 16384, heads=8)
    with Report() as report:
        with sageattn.patch_sdpa(sparse=0.25):
            F.scaled_dot_product_attention(*inputs)
        captured(lambda: sageattn.sageattn(*inputs))
    assert [call.density for call in report.calls] == [pytest.approx(0.25, abs=0.02)]


def test_nothing_is_measured_while_it_is_off():
    with Report():
        pass
    with mock.patch.object(recording, "Measurement", side_effect=AssertionError) as measurement:
        sageattn.sageattn(*gaussian("cpu", 8, 8), precision="fast")
        sageattn.scaled_dot_product_attention(*gaussian("cpu", 8, 8))
    assert not measurement.mock_calls


def test_a_report_cannot_be_entered_twice_at_once():
    with Report() as report, pytest.raises(RuntimeError, match="already on"), report:
        pass


@pytest.fixture(scope="module")
def report():
    """Two steps of two layers, of which the second step is sparse."""
    schedule = Schedule(precision="fast", sparse=0.5, min_tokens=512)
    with Report() as report:
        for step in range(2):
            schedule.begin(step, 2)
            for layer in range(2):
                schedule.attention([*clustered("cpu", 512, 512, 64, heads=1, seed=layer)], layer)
    return report


def test_the_table_the_json_and_the_picture_agree(report, tmp_path):
    table, data, picture = report.save(tmp_path / "new" / "run.1")
    saved, errors = json.loads(data.read_text()), [call.error for call in report.calls]
    assert [(x["step"], x["layer"], x["error"]) for x in saved["calls"]] == [
        (i // 2, i % 2, error) for i, error in enumerate(errors)
    ]
    assert saved["total"]["worst_error"] == max(errors)
    assert saved["total"]["seconds_saved"] == sum(x.sdpa_seconds - x.seconds for x in report.calls)
    assert saved["paths"]["sparse fast on reference"]["density"] == pytest.approx(0.5)
    total = next(x for x in table.read_text().splitlines() if x.startswith("All")).split()
    assert total[1] == "4" and total[-1] == f"{max(errors):.2%}"
    assert report.plot().axes[0].images[0].get_array().T.flatten().tolist() == errors
    assert picture.name == "run.1.png" and picture.read_bytes().startswith(b"\x89PNG")


def test_without_matplotlib_there_is_no_picture(report, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert [file.suffix for file in report.save(tmp_path / "run")] == [".txt", ".json"]


def test_a_nan_is_the_worst_error_and_the_json_stays_valid():
    inputs = gaussian("cpu", 64, 64)
    with Report() as report:
        for factor in (1, math.nan, 1):
            sageattn.sageattn(inputs[0] * factor, *inputs[1:], precision="fast")
    assert json.loads(report.to_json())["total"]["worst_error"] == "NaN"


def test_the_variable_writes_a_report_at_exit_and_no_host_is_imported(tmp_path):
    program = (
        "import sys, torch, sageattn; x = torch.ones(1, 1, 8, 8); sageattn.sageattn(x, x, x); "
        "assert not {'diffusers', 'transformers'} & set(sys.modules)"
    )
    environment = os.environ | {"SAGEATTN_REPORT": str(tmp_path / "reports")}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, check=True
    )
    assert b"1 x SDPA" in done.stderr
    assert sorted(x.suffix for x in (tmp_path / "reports").iterdir()) == [".json", ".png", ".txt"]


def test_one_line_says_that_it_is_on(device, caplog):
    dispatch._announce.cache_clear()
    dispatch.forget_plans()
    with caplog.at_level(logging.INFO, "sageattn"):
        for tokens in (8, 16):
            sageattn.sageattn(*gaussian(device, tokens, tokens))
    (line,) = caplog.messages
    assert line.startswith("sageattn is on, with") and f"for {device}" in line
