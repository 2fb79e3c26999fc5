"""`accurate` with float16 sums keeps the bounds of `accurate`. Only a trial would choose it."""

import pytest
import torch

from sageattn import watch_guard
from sageattn._backends.native import library
from sageattn._ops import dispatch
from support.bounds import RELATIVE_L1
from support.cases import assert_close_to_exact, attend, gaussian, random_mask, relative_l1
from support.hard_inputs import KINDS, Case, assert_promise, mixed_case
from support.oracle import exact
from support.witness import kernels_run

pytestmark = pytest.mark.thinned_on_cpu

RECIPE = "accurate_fp16_sums"


@pytest.fixture(autouse=True)
def only_recipe(device, monkeypatch):
    hardware = library.hardware_of(torch.device(device))
    if hardware.target and hardware.target.name != "ptx" and RECIPE not in hardware.recipes:
        pytest.skip("this GPU has no such kernel; SAGEATTN_ARCH gives it one")
    monkeypatch.setattr(library, "hardware_of", lambda _: hardware._replace(recipes=(RECIPE,)))
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


@pytest.mark.parametrize("dim", [40, 64, 128, 256])
@pytest.mark.parametrize("call", ["plain", "causal", "masked", "biased"])
def test_gaussians(device, dim, call):
    q, k, v = gaussian(device, 300, 1100, dim, heads=4, kv_heads=2, dtype=torch.float16)
    options = {
        "plain": {},
        "causal": {"is_causal": True},
        "masked": {"attn_mask": random_mask(device, 300, 1100)},
        "biased": {"attn_mask": gaussian(device, 300, 1, 1100, heads=1)[0].float()},
    }[call]
    with kernels_run(device) as ran:
        result = attend(q, k, v, "accurate", **options)
    assert_close_to_exact(result, q, k, v, "accurate", **options)
    assert device == "cpu" or f"attend_{RECIPE}" in ran


@pytest.mark.parametrize("value", [65504, -32767, 1e-3])
def test_the_largest_sums_stay_finite(device, value):
    """Every key has the largest weight, and a value near its channel's peak."""
    q, k, v = gaussian(device, 200, 4096, dtype=torch.float16)
    v = (value * (1 - v.abs().clamp_max(3).float() / 64)).half()
    with watch_guard() as report:
        out, _ = attend(q * 0, k, v, "accurate")
    assert not report[0].any() and relative_l1(out, exact(q * 0, k, v)[0]) <= 0.002


def test_a_long_faint_tail_beside_a_sink_keeps_its_share(device):
    q, k, v = gaussian(device, 64, 32768, 64, heads=1)
    q, k, v = q / 8, k / 8, v + 1
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 8, 11, v[:, :, 0] / 100
    with watch_guard() as report:
        out, _ = attend(q, k, v, "accurate")
    assert not report[0].any() and relative_l1(out, exact(q, k, v)[0]) <= RELATIVE_L1["accurate"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_promise(device, kind):
    size, first = 1000 if device == "cuda" else 200, 10 * list(KINDS).index(kind)
    cases = [Case(device, 5, size, size, 128).add(kind, level / 6) for level in range(7)]
    cases += (
        mixed_case(device, first + seed, size + 128) for seed in range(10 * (device == "cuda"))
    )
    for case in cases:
        assert_promise(attend(*case.tensors(torch.bfloat16), "accurate", **case.options)[0], case)
