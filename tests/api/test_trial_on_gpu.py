"""The trial and the self-check on a real GPU, which pretends to have no cost model."""

import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sageattn import _cli, explain, sageattn
from sageattn._backends import decode_check, self_check, trial
from sageattn._backends.native import attention as native
from sageattn._backends.native import library
from sageattn._cli import tune
from sageattn._core import torch_private
from sageattn._core.recipes import RECIPES
from sageattn._core.types import SDPA, Plan
from support.bounds import RELATIVE_L1
from support.cases import assert_same_bits, gaussian, relative_l1
from support.memory import room_for
from support.oracle import exact

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*sageattn")]

GPU = torch.device("cuda", 0)
KEEP_BUSY = """
import torch

x = torch.ones(8192, 8192, dtype=torch.bfloat16, device="cuda")
print(float((x @ x).sum()), flush=True)
while True:
    x @ x
"""


@pytest.fixture
def untimed(new_process, monkeypatch):
    real = library.hardware_of(GPU)
    hardware = real._replace(target=real.target._replace(cost_model=None, needs_self_check=True))
    monkeypatch.setattr(library, "hardware_of", lambda _: hardware)
    return hardware


def long_call():
    return gaussian("cuda", 2048, 4096, 64, heads=16)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_self_check_passes(untimed, dim, dtype):
    for name in (*untimed.recipes, "exact"):
        plan = Plan(RECIPES[name], untimed.target.name)
        assert self_check.of_plan(plan, untimed, GPU, dtype, dim) is None
    q = torch.empty(1, 1, 1, dim, dtype=dtype, device=GPU)
    assert [decode_check.of_cache(untimed, q, each) for each in (False, True)] == [None] * 2
    assert decode_check.of_merge(untimed, GPU) is decode_check.of_mending(untimed, GPU) is None
    assert trial.sdpa_fault(GPU, dtype, dim) is None
    assert len(self_check._verdicts) == len(untimed.recipes) + 6


@pytest.mark.parametrize("dim", [40, 128, 256])
def test_a_trial_times_every_candidate_in_under_256_mib(untimed, dim):
    torch.cuda.reset_peak_memory_stats()
    before, seed = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
    timings, faults = trial.run(untimed, GPU, torch.bfloat16, dim, 0.01)
    assert torch.cuda.max_memory_allocated() - before < 2**28 and not faults
    assert set(timings) == {SDPA, "exact", *untimed.recipes} - {"fp8"}
    assert all(0 < each.error < RELATIVE_L1["fast"] for each in timings.values())
    assert torch.equal(seed, torch.cuda.get_rng_state())


def test_a_later_process_skips_the_trial_and_gives_the_same_bits(untimed, new_process, monkeypatch):
    tensors = long_call()
    first, reason = sageattn(*tensors), explain(*tensors).reason
    new_process()
    monkeypatch.setattr(self_check, "in_isolation", None)
    assert_same_bits([sageattn(*tensors)], [first])
    assert explain(*tensors).reason == reason and "by the trial" in reason


def test_a_capture_runs_no_trial_and_the_next_call_does(untimed):
    tensors = long_call()
    expected = sageattn(*tensors, precision="exact")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sageattn(*tensors)
    graph.replay()
    assert not trial._outcomes and torch.equal(out, expected)
    assert "by the trial" in explain(*tensors).reason


def test_a_full_card_postpones_the_trial(untimed):
    tensors = long_call()
    expected = sageattn(*tensors, precision="exact")
    with room_for(24 * 2**20):
        out = sageattn(*tensors)
    assert torch.equal(out, expected) and not trial._outcomes
    trial._next_try.clear()
    assert "by the trial" in explain(*tensors).reason


def test_on_a_busy_card_the_trial_finds_no_fault_and_the_result_is_right(untimed):
    tensors = long_call()
    with subprocess.Popen([sys.executable, "-c", KEEP_BUSY], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            out = sageattn(*tensors)
            assert other.poll() is None
        finally:
            other.kill()
    (outcome,) = trial._outcomes.values()
    assert not outcome.faults and {SDPA, "exact", "accurate"} < set(outcome.timings)
    assert relative_l1(out, exact(*tensors)[0]) <= RELATIVE_L1["fast"]


def test_wrong_kernels_are_left_out(untimed, monkeypatch):
    launch, tensors = native.launch, long_call()

    def faulty(plan, *arguments):
        out, lse = launch(plan, *arguments)
        return (out.flip(-1) if plan.precision == "fast" else out), lse

    monkeypatch.setattr(native, "launch", faulty)
    with sdpa_kernel(SDPBackend.MATH), pytest.warns(UserWarning, match="fast kernels .* failed"):
        out = sageattn(*tensors)
    assert relative_l1(out, exact(*tensors)[0]) <= RELATIVE_L1["accurate"]


def test_a_wrong_sdpa_is_left_out(untimed, monkeypatch):
    tensors = long_call()
    monkeypatch.setattr(torch_private, "sdpa", lambda q, *_, **__: torch.zeros_like(q))
    with pytest.warns(UserWarning, match="torch's own SDPA is broken"):
        assert relative_l1(sageattn(*tensors), exact(*tensors)[0]) <= RELATIVE_L1["fast"]
        short = gaussian("cuda", 50, 50, 64)
        assert relative_l1(sageattn(*short), exact(*short)[0]) <= RELATIVE_L1["exact"]


def test_tune_prints_what_info_then_knows(untimed, monkeypatch, capsys):
    monkeypatch.setattr(tune, "_SECONDS", 0.01)
    assert _cli.main(["info"]) == 0 and "has not been timed" in capsys.readouterr().out
    assert _cli.main(["tune", "64"]) == 0
    assert capsys.readouterr().out.count("`auto` takes this") == 2
    assert _cli.main(["info"]) == 0 and capsys.readouterr().out.count("by the trial") == 2
