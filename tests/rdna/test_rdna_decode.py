"""Decoding, pages and merging on every emulated target, and the self-check of their kernels."""

from unittest.mock import Mock

import pytest
import torch

from rdna import machine, runtime
from rdna.marks import needs_llvm
from sageattn import QuantizedKVCache, reference
from sageattn import merge_attention_states as merge
from sageattn._backends import byte_cache_check, decode_check, self_check
from sageattn._backends.native import byte_cache as native_bytes
from sageattn._backends.native import kvcache as native_kvcache
from sageattn._cli import check as check_command
from sageattn._cli import check_decoding
from sageattn._cli.shapes import Shape
from support.cache_cases import assert_close, check, expected, filled
from support.cases import assert_same_bits, gaussian, merge_parts, relative_l1
from support.oracle import exact

pytestmark = needs_llvm


CPU = torch.device("cpu")
CODE_OF_DIMS = [64, 128, 256, 512]


@pytest.fixture(params=runtime.GENERATIONS)
def target(request):
    return request.param


@pytest.mark.parametrize("each", runtime.TARGETS)
def test_each_target_decodes_and_merges(each):
    with machine.emulating(each, with_self_check=False):
        check(filled("cpu", [70, 9], 2, page=16), 2, causal=True)
        assert self_check.first_fault(byte_cache_check.trials(each, CPU, 32)) is None


def test_the_self_check_runs_every_kernel_and_passes_easily(target, stricter_self_check):
    with machine.emulating(target):
        hardware = machine.hardware_of(target)
        assert decode_check.of_merge(hardware, CPU) is None
        assert decode_check.of_mending(hardware, CPU) is None
        for dim in CODE_OF_DIMS:
            for dtype in (torch.float16, torch.bfloat16):
                q = torch.empty(1, 1, 1, dim, dtype=dtype)
                assert decode_check.of_cache(hardware, q, False) is None
        for dim in (48, 128, 256):
            assert byte_cache_check.fault(hardware, CPU, dim) is None
        assert machine.kernels_run() == machine.kernels_in(target, "decode")
        assert decode_check.of_cache(hardware, torch.empty(1, 9, 1, 64).half(), True) is None
        assert "attend_exact_float16" in machine.kernels_run()


def test_each_self_check_runs_the_merge_kernels_that_it_may_need(target):
    """A process may make only one of the two calls."""
    with machine.emulating(target):
        hardware = machine.hardware_of(target)
        assert decode_check.of_merge(hardware, CPU) is None
        assert machine.kernels_run() == {"merge", "merge_splits", "merge_wide_splits"}
        assert decode_check.of_cache(hardware, torch.empty(1, 1, 1, 64).half(), False) is None
        assert machine.kernels_run() >= {"merge", "merge_splits"}


def test_lanes_exchange_nothing_through_lds(target):
    with machine.emulating(target, with_self_check=False):
        runtime.take_profile()
        for dim in (64, 128, 512):
            filled("cpu", [70], dim=dim).attend(num_splits=2)
    executed = {each.text.split()[0] for each in runtime.take_profile()}
    assert "v_permlanex16_b32" in executed and not any("permute" in x for x in executed)


@pytest.mark.parametrize(("name", "queries"), [("decode", 1), ("prefill", 9)])
def test_a_faulty_cache_kernel_gives_way_to_sdpa(name, queries, monkeypatch):
    run = getattr(native_kvcache, name)
    monkeypatch.setattr(native_kvcache, name, lambda *call: [x.roll(1, -1) for x in run(*call)])
    case = filled("cpu", [40], queries, dim=64, page=16)
    with machine.emulating("gfx1201"), pytest.warns(match="failed their self-check"):
        assert_close(case.attend(), expected(case))


@pytest.mark.parametrize("name", ["edit", "widen", "vouch", "decode"])
def test_a_faulty_kernel_of_the_8_bit_cache_gives_way_to_the_reference(name, monkeypatch):
    decode = native_bytes.decode
    faulty = (lambda *call: [1.05 * x for x in decode(*call)]) if name == "decode" else Mock()
    monkeypatch.setattr(native_bytes, name, faulty)
    q, k, v = gaussian("cpu", 2, 40, 32)
    with machine.emulating("gfx1201"):
        with pytest.warns(match="in plain PyTorch.*failed their self-check") as heard:
            cache = QuantizedKVCache(1, 2, 40, 32)
        cache.append(k, v)
        assert relative_l1(cache.attend(q), exact(q, k, v)[0]) < 0.012
    assert [each.filename for each in heard] == [__file__]


def test_a_merge_that_is_one_bit_off_gives_way_to_the_reference(monkeypatch):
    run = native_kvcache.merge

    def faulty(*call):
        run(*call)
        call[-1].view(torch.int32)[0, 0, 0] += 1

    monkeypatch.setattr(native_kvcache, "merge", faulty)
    parts = merge_parts("cpu", 2)
    with machine.emulating("gfx1201"), pytest.warns(match="failed their self-check") as heard:
        assert_same_bits(merge(*parts), reference.merge(*parts))
    assert [each.filename for each in heard] == [__file__]


@pytest.fixture
def report(monkeypatch, capsys):
    """The verdict, call and backend of each kind of line that `python -m sageattn check` prints."""
    monkeypatch.setattr(check_command, "_SHAPES", [])
    for module in (check_command.check_patterns, check_command.check_packages):
        monkeypatch.setattr(module, "CHECKS", {})

    def run(status):
        assert check_command.run() == status
        lines = (line.split() for line in capsys.readouterr().out.splitlines())
        return {(x[0], x[1], x[3]) for x in lines if x[0] in ("ok", "FAILED")}

    return run


def test_the_check_command_runs_every_kernel(report):
    with machine.emulating("gfx1201", with_self_check=False):
        calls = "cache", "merge", "mend", "8-bit-cache"
        assert report(0) == {("ok", call, "gfx1201") for call in calls}
    prefill = {"attend_exact_float16", "attend_exact_bfloat16"}
    assert machine.kernels_run() >= machine.kernels_in("gfx1201", "decode") | prefill


@pytest.mark.parametrize("with_self_check", [False, True], ids=["as on NVIDIA", "self-checked"])
def test_the_check_command_is_not_fooled_by_a_fallback(report, with_self_check, monkeypatch):
    decode, run_merge = native_kvcache.decode, native_kvcache.merge
    monkeypatch.setattr(native_kvcache, "decode", lambda *call: [1.02 * x for x in decode(*call)])
    monkeypatch.setattr(
        native_kvcache, "merge", lambda *call: run_merge(*call) or call[-1].add_(1e-6)
    )
    monkeypatch.setattr(check_decoding, "CACHE_SHAPES", [Shape(1, 2, 1, 40, 64)])
    monkeypatch.setattr(check_decoding, "BYTE_CACHE_SHAPES", [])
    with machine.emulating("gfx1201", with_self_check):
        verdicts = {line[:2] for line in report(1)}
    assert verdicts == {("FAILED", "cache"), ("FAILED", "merge"), ("ok", "mend")}
