"""What `python -m sageattn bench` tells the user of a Radeon, on emulated kernels."""

import json

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rdna import machine
from rdna.marks import needs_llvm
from sageattn import _cli
from sageattn._backends import self_check
from sageattn._cli import measure, shapes
from support.bounds import RELATIVE_L1

pytestmark = needs_llvm

SHAPE = "1,1,20,100,64"


@pytest.fixture
def rdna3():
    with machine.emulating("gfx1100", with_self_check=False):
        yield


@pytest.fixture
def bench(capsys):
    def run(*arguments, status=0):
        assert _cli.main(["bench", *arguments]) == status
        printed = capsys.readouterr().out
        if "--json" in arguments:
            return {row["call"]: row for row in json.loads(printed)["results"]}
        return printed

    return run


@pytest.fixture
def sdpa_without_memory(monkeypatch):
    """As under a torch with no fused kernel for the card."""

    def refuse(*_, **__):
        raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 47.98 GiB.")

    monkeypatch.setattr(torch.ops.aten, "scaled_dot_product_attention", refuse)
    monkeypatch.setattr("sageattn._core.torch_private.sdpa", refuse)
    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.mark.parametrize(
    ("target", "shape", "quantized", "of_sparse"),
    [
        ("gfx1100", "2,2,20,300,64", ["fast", "accurate"], "accurate"),
        ("gfx1201", "1,1,300,300,64,causal", ["fast", "accurate", "fp8"], "fast"),
    ],
)
def test_each_of_our_kernels_has_a_row(bench, target, shape, quantized, of_sparse):
    with machine.emulating(target, with_self_check=False):
        rows = bench("--json", shape)
    assert list(rows) == ["sdpa", "auto", *quantized, "exact", "sparse"]
    assert "attend_exact_bfloat16" in machine.kernels_run()
    assert rows["exact"]["path"] == f"exact on {target}"
    assert rows["sparse"]["path"] == f"{of_sparse} on {target}"
    for name in (*quantized, "exact"):
        assert rows[name]["relative_l1"] <= RELATIVE_L1[name] < rows["sparse"]["relative_l1"]


def test_a_head_dim_without_kernels_has_no_row_of_ours(rdna3, bench):
    assert list(bench("--json", "1,1,8,8,264")) == ["sdpa", "auto"]


@pytest.mark.parametrize(
    ("winner", "words"), [("sdpa", "torch's SDPA"), ("accurate", 'precision="accurate"')]
)
def test_the_fastest_dense_call_is_named(rdna3, bench, monkeypatch, winner, words):
    times = {"sparse": 1, "auto": 2, winner: 3}
    monkeypatch.setattr(measure, "seconds", lambda calls, _: {x: times.get(x, 4) for x in calls})
    printed = bench(SHAPE)
    assert f"Fastest dense call on {SHAPE}: {words}.\n" in printed
    assert "judge only its speed" in printed and "AOTRITON" not in printed


def test_the_kernels_are_timed_though_sdpa_has_no_memory(rdna3, sdpa_without_memory, bench):
    rows = bench("--json", SHAPE)
    assert rows["sdpa"]["failure"] == "out of memory" and rows["auto"]["path"] == "exact on gfx1100"
    for name in ("auto", "fast", "accurate", "exact", "sparse"):
        assert rows[name]["milliseconds"] > 0 and rows[name]["speedup"] is None


def test_the_demo_survives_that_too(rdna3, sdpa_without_memory, monkeypatch, capsys):
    monkeypatch.setattr(shapes, "SMALL", shapes.parse(SHAPE))
    assert _cli.main([]) == 0
    printed = capsys.readouterr().out
    assert printed.count("failed: out of memory") == 1 and "Fastest dense call" in printed
    assert "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1" in printed


def test_a_bench_that_times_nothing_fails(rdna3, sdpa_without_memory, bench):
    assert "Fastest" not in bench("1,1,8,8,264", status=1)


@pytest.mark.parametrize(
    ("precision", "failed"), [("accurate", {"accurate", "sparse"}), ("exact", {"exact"})]
)
def test_a_failed_self_check_is_a_row(bench, monkeypatch, precision, failed):
    def verdict(_, plan, *__):
        return "planted" if getattr(plan, "precision", None) == precision else None

    monkeypatch.setattr(self_check, "verdict", verdict)
    with machine.emulating("gfx1100"):
        lines = bench(SHAPE, status=1).splitlines()
    rows = {line.split()[1]: line for line in lines if line.startswith(SHAPE)}
    assert {name for name in rows if "failed their self-check (planted)" in rows[name]} == failed
    assert "fast on gfx1100" in rows["fast"] and "%" in rows["fast"]
