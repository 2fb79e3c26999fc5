"""Every shipped RDNA kernel, emulated from the public call down, and the guards around them."""

import ctypes
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

import sageattn
from rdna import hot_loop, machine, runtime
from rdna.marks import needs_llvm
from sageattn._backends import self_check
from sageattn._backends.native import attention as native
from sageattn._backends.native import library
from sageattn._backends.native import sparse as native_sparse
from sageattn._cli import check as check_command
from sageattn._cli.shapes import Shape
from sageattn._core import tracing
from sageattn._core.recipes import RECIPES
from sageattn._core.types import Options, Plan, Problem
from sageattn._ops import dispatch
from support import sparse_cases
from support.bounds import COSINE
from support.cases import check, cosine, gaussian, packed_alone, relative_l1
from support.oracle import exact

pytestmark = needs_llvm

CPU, GPU_1 = torch.device("cpu"), torch.device("cuda", 1)


@pytest.fixture
def rdna4():
    with machine.emulating("gfx1201"):
        yield


@pytest.fixture(params=["swapped channels", "NaN", "refused"])
def broken(request, monkeypatch, rdna4):
    """Plants a fault between the kernels and their callers."""
    attend = native.launch

    def faulty(*arguments):
        out, lse = attend(*arguments)
        if request.param == "refused":
            raise RuntimeError("cannot load the kernels")
        if request.param == "NaN":
            out[0, 0, -1, -1] = torch.nan
        else:
            out[..., :2] = out[..., :2].flip(-1)
        return out, lse

    monkeypatch.setattr(native, "launch", faulty)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("target", runtime.GENERATIONS)
def test_the_self_check_runs_every_kernel_and_passes_easily(target, dim, stricter_self_check):
    hardware = machine.hardware_of(target)
    dtypes = {"fp8": torch.float16, "fast_int8": torch.float16 if dim == 64 else torch.bfloat16}
    kernels = [(name, dtypes.get(name, torch.bfloat16)) for name in (*hardware.recipes, "exact")]
    with machine.emulating(target):
        for recipe, dtype in (*kernels, ("exact", torch.float16)):
            plan = Plan(RECIPES[recipe], target)
            assert self_check.of_plan(plan, hardware, CPU, dtype, dim) is None
    assert machine.kernels_run() == machine.kernels_in(target, f"d{dim}")


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("lost", [(0, 1, -1), (..., 7)], ids=["a row", "a channel"])
def test_the_self_check_sees_a_local_fault(lost, dim):
    expected = torch.randn(1, 2, 150, dim).bfloat16(), torch.zeros(1, 2, 150)
    assert self_check._difference(expected, expected) is None
    out = expected[0].clone()
    out[lost] = 0
    assert "100% in a row or channel" in self_check._difference((out, expected[1]), expected)


@pytest.mark.parametrize("target", runtime.TARGETS)
def test_each_target_on_gaussians(target):
    with machine.emulating(target, with_self_check=False):
        for dim, recipe in ((64, "accurate"), (128, "fast"), (256, "exact")):
            q, k, v = gaussian("cpu", 70, 300, dim, heads=1)
            machine.kernels_run()
            assert cosine(check(q, k, v, recipe), exact(q, k, v)[0]) >= COSINE[recipe]
            assert any(name.startswith(f"attend_{recipe}") for name in machine.kernels_run())


@pytest.mark.parametrize(
    ("target", "kernel", "least"),
    [("gfx1100", "fast", 0.84), ("gfx1100", "accurate", 0.84), ("gfx1201", "fast", 0.62)],
)
def test_wmma_keeps_its_share_of_the_hot_loop(target, kernel, least):
    loop = hot_loop.measure(target, kernel, 128)
    assert loop.products == 64 and least <= loop.wmma_share < 0.9


def test_a_launch_leaves_the_callers_device_current(rdna4):
    runtime.call("hipSetDevice", 3)
    sageattn.sageattn(*gaussian("cpu", 5, 5, 64), precision="accurate")
    runtime.call("hipGetDevice", ctypes.byref(current := ctypes.c_int()))
    assert current.value == 3 and "attend_accurate" in machine.kernels_run()


def test_each_launch_takes_the_current_stream_of_its_thread_and_its_tensors_gpu():
    tensors = gaussian("cpu", 5, 5, 64)

    def stream_of_a_call():
        runtime.call("hipSetDevice", 0)
        sageattn.sageattn(*tensors, precision="accurate")
        sageattn.sparse_sageattn(*tensors, topk=0, regroup=True, precision="accurate")
        return runtime.last_stream("gfx1201")

    with machine.emulating("gfx1201", with_self_check=False), ThreadPoolExecutor(1) as thread:
        default = stream_of_a_call()
        for stream in (2**40, 2**41):
            with runtime.on_stream("gfx1201", stream):
                assert stream_of_a_call() == stream != default
                assert thread.submit(stream_of_a_call).result() == default
        assert stream_of_a_call() == default


def test_a_refused_code_object_is_named_and_leaves_torch_no_error(rdna4):
    machine.require_kernels("gfx1100")
    plan = Plan(RECIPES["fast_int8"], "gfx1100")
    with pytest.raises(RuntimeError, match=r"cannot load gfx1100_d64\.co: .* on a gfx1201"):
        native.launch(plan, *gaussian("cpu", 5, 5, 64), None, Options())
    assert runtime.library().hipGetLastError() == 0


def test_kernels_are_checked_once(rdna4):
    """Only the check has a mask."""
    for queries, dim, is_checked in ((5, 64, True), (7, 40, False)):
        sageattn.sageattn(*gaussian("cpu", queries, 5, dim), precision="accurate")
        assert ("classify_mask" in machine.kernels_run()) == is_checked


def test_the_check_ignores_and_keeps_the_callers_settings(rdna4):
    tensors, seed = gaussian("cpu", 5, 5, 64), torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert sageattn.explain(*tensors, precision="accurate").backend == "gfx1201"
    assert "classify_mask" in machine.kernels_run() and torch.equal(seed, torch.get_rng_state())


def test_the_check_waits_until_tracing_is_over(rdna4):
    tensors = gaussian("cpu", 5, 5, 64)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert sageattn.explain(*tensors, precision="accurate").backend == "gfx1201"
    assert not machine.kernels_run()
    sageattn.explain(*tensors, precision="accurate")
    assert "classify_mask" in machine.kernels_run()


@pytest.fixture
def capturing(monkeypatch):
    """The set of GPUs whose stream is being captured. The tensors count as GPU 1's."""
    gpus, current, is_recording = set(), [0], tracing.is_recording

    @contextmanager
    def on_gpu(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", on_gpu)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] in gpus)
    monkeypatch.setattr(tracing, "is_recording", lambda _: is_recording(GPU_1))
    return gpus


def test_the_check_waits_until_its_own_gpus_capture_is_over(rdna4, capturing):
    tensors = gaussian("cpu", 5, 5, 64)
    capturing.add(1)
    for _ in range(2):
        captured = sageattn.sageattn(*tensors, precision="accurate")
        assert machine.kernels_run() == {
            "statistics",
            "pack_accurate",
            "attend_accurate",
            "attend_exact_bfloat16",
        }
    capturing.symmetric_difference_update({0, 1})
    assert torch.equal(sageattn.sageattn(*tensors, precision="accurate"), captured)
    assert "classify_mask" in machine.kernels_run()


@pytest.mark.parametrize("broken", ["NaN"], indirect=True)
def test_a_fault_that_a_capture_missed_is_found_after_it_and_kept(broken, capturing):
    tensors = gaussian("cpu", 5, 5, 64)
    capturing.add(1)
    assert sageattn.sageattn(*tensors, precision="accurate").isnan().any()
    for change in (capturing.remove, capturing.add):
        change(1)
        with pytest.raises(RuntimeError, match="failed their self-check"):
            sageattn.sageattn(*tensors, precision="accurate")


def test_after_a_mismatch_a_quantized_precision_raises(broken):
    for _ in range(2):
        with pytest.raises(RuntimeError, match="accurate kernels for gfx1201 failed their self"):
            sageattn.sageattn(*gaussian("cpu", 5, 5, 64), precision="accurate")


def two_calls(q, k, v, **options):
    return sageattn.attend(sageattn.quantize(q, k, v, **options))


@pytest.mark.parametrize(
    ("call", "meaning"),
    [
        (partial(sageattn.sageattn, window_size=(9, 9)), {"window_size": (9, 9)}),
        (partial(two_calls, window_size=(9, 9)), {"window_size": (9, 9)}),
        (packed_alone, {}),
        (
            partial(sageattn.sparse_sageattn, block_mask=torch.tensor([[True, False]])),
            {"attn_mask": torch.arange(128) < 64},
        ),
    ],
    ids=["window", "two calls", "packed", "block mask"],
)
@pytest.mark.parametrize("broken", ["swapped channels"], indirect=True)
def test_after_a_mismatch_exact_raises_and_its_advice_works(broken, call, meaning):
    q, k, v = gaussian("cpu", 64, 128, 64)
    with pytest.raises(RuntimeError, match=r"exact kernels for gfx1201 failed.*'auto' uses SDPA"):
        call(q, k, v, precision="exact")
    with pytest.warns(UserWarning, match="uses torch's SDPA, because"):
        out = call(q, k, v, precision="auto")
    assert relative_l1(out, exact(q, k, v, **meaning)[0]) <= 0.004
    assert sageattn.explain(q, k, v, precision="exact").backend == "sdpa"


def test_after_a_mismatch_auto_warns_once_and_uses_sdpa(broken):
    q, k, v = gaussian("cpu", 2048, 2048, 64, heads=1)
    with pytest.warns(UserWarning, match="SDPA, because the fast kernels for gfx1201 failed"):
        out = sageattn.sageattn(q, k, v)
    assert relative_l1(out, exact(q, k, v)[0]) <= 0.004
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sageattn.explain(q, k, v, is_causal=False, sm_scale=0.1).backend == "sdpa"


@pytest.mark.parametrize(
    ("target", "one_call", "two_calls"),
    [
        ("gfx1100", "sdpa", "accurate"),
        ("gfx1151", "sdpa", "accurate"),
        ("gfx1201", "gfx1201", "fast"),
    ],
)
def test_what_auto_chooses(target, one_call, two_calls):
    with machine.emulating(target, with_self_check=False):
        short = gaussian("cpu", 5, 5, 64)
        assert sageattn.explain(*gaussian("cpu", 2048, 2048, 64)).backend == one_call
        assert sageattn.explain(*short).backend == "sdpa"
        assert sageattn.explain(*short, window_size=(1, 1)).backend == target
        assert sageattn.quantize(*short).plan.precision == two_calls


@pytest.mark.parametrize(
    ("target", "recipe"), [("gfx1100", "accurate"), ("gfx1151", "accurate"), ("gfx1201", "fast")]
)
def test_auto_runs_long_sparse_calls_sparse(target, recipe):
    q, k, v = sparse_cases.clustered("cpu", 2048, 4096, 64, heads=1, in_runs=True)
    with machine.emulating(target, with_self_check=False):
        out, density = sageattn.sparse_sageattn(q, k, v, topk=0.0625, return_density=True)
        assert density == 0.0625 and f"attend_{recipe}" in machine.kernels_run()
        assert torch.equal(out, sageattn.sparse_sageattn(q, k, v, topk=0.0625, precision=recipe))


@pytest.mark.parametrize("target", runtime.GENERATIONS)
def test_a_long_order_is_as_good_as_the_references(target):
    q, k, v = sparse_cases.clustered("cpu", 300, 9001, 64, heads=1)
    k[:, :, ::5, 2] = -torch.inf
    with machine.emulating(target, with_self_check=False):
        order = sparse_cases.attend(q, k, v, "fast", regroup=True, topk=0).order
        sparse_cases.assert_as_good_as_the_references(order, q, k)
    assert "split" in machine.kernels_run()


def test_what_stays_dense_on_rdna3(monkeypatch):
    q, k, v = gaussian("cpu", 2048, 4096, 64, heads=1)
    with machine.emulating("gfx1100", with_self_check=False):
        sageattn.sparse_sageattn(q[:, :, :8], k, v, topk=0.1)
        sageattn.sparse_sageattn(q, k, v, topk=0.1, precision="exact")
        monkeypatch.setenv("SAGEATTN_PRECISION", "exact")
        sageattn.sparse_sageattn(q, k, v, topk=0.1)
        assert not machine.kernels_run()


def test_a_block_mask_under_auto_checks_the_exact_kernels_that_it_takes(rdna4):
    q, k, v = gaussian("cpu", 64, 128, 64)
    out = sageattn.sparse_sageattn(q, k, v, block_mask=torch.tensor([[True, False]]))
    assert relative_l1(out, exact(q, k[:, :, :64], v[:, :, :64])[0]) <= 0.004
    assert {"attend_exact_bfloat16", "find_sequences"} <= machine.kernels_run()


def test_after_a_mismatch_a_block_mask_under_auto_uses_sdpa(broken):
    q, k, v = gaussian("cpu", 64, 128, 64)
    with pytest.warns(UserWarning, match="SDPA, because the exact kernels for gfx1201 failed"):
        out = sageattn.sparse_sageattn(q, k, v, block_mask=torch.tensor([[True, False]]))
    assert relative_l1(out, exact(q, k[:, :, :64], v[:, :, :64])[0]) <= 0.004


@pytest.mark.parametrize(
    ("op", "spoil", "message"),
    [
        ("regroup", lambda given, _: given[2].order[..., :2].add_(1), "lost a token"),
        ("launch_selected", lambda _, results: results[2].fill_(2), "other blocks"),
        ("launch_selected", lambda _, results: results[0].mul_(1.05), "sparse attention has"),
        ("launch_blocks", lambda _, results: results[0].mul_(1.05), "block-masked attention has"),
    ],
)
def test_the_check_finds_a_fault_of_the_sparse_path(rdna4, monkeypatch, op, spoil, message):
    sound = getattr(native_sparse, op)

    def faulty(*arguments):
        results = sound(*arguments)
        spoil(arguments, results)
        return results

    monkeypatch.setattr(native_sparse, op, faulty)
    with pytest.raises(RuntimeError, match=message):
        sageattn.sparse_sageattn(*gaussian("cpu", 5, 5, 64), precision="accurate")


def test_rdna3_has_no_fp8():
    with machine.emulating("gfx1100"), pytest.raises(NotImplementedError, match="gfx1100 has none"):
        sageattn.sageattn(*gaussian("cpu", 5, 5), qk_dtype="fp8")


@pytest.mark.parametrize("name", ["gfx942", "gfx1030"])
def test_other_amd_gpus_get_sdpa_and_one_notice(name, monkeypatch):
    hardware = machine.hardware_of(name)
    monkeypatch.setattr(library, "hardware_of", lambda _: hardware)
    shape = (1, 8, 8192, 128)
    problem = Problem(torch.float16, shape, shape, 128)
    with pytest.warns(UserWarning, match=f"no kernels for {name}") as notices:
        plans = [dispatch.plan(Options(), torch.device("cuda"), problem) for _ in range(2)]
    assert len(notices) == 1 and {plan.backend for plan in plans} == {"sdpa"}


@pytest.fixture
def one_small_shape(monkeypatch):
    monkeypatch.setattr(check_command, "_SHAPES", [Shape(1, 1, 40, 150, 64)])
    monkeypatch.setattr(check_command.check_decoding, "CACHE_SHAPES", [])  # see test_rdna_decode
    for module in (check_command.check_patterns, check_command.check_packages):
        monkeypatch.setattr(module, "CHECKS", {})


def test_the_check_command_passes_on_our_kernels(rdna4, one_small_shape, capsys):
    assert check_command.run() == 0
    report = capsys.readouterr().out
    assert "clang" in report and "fp8 on gfx1201" in report and "exact on gfx1201" in report


def test_the_check_command_reports_every_failure(broken, one_small_shape, capsys):
    assert check_command.run() == 1
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("FAILED") and "self-check" in line for line in lines) == 8
