"""The ways to divide a call: keys split among multiprocessors, and heads taken in rounds."""

from dataclasses import replace

import pytest
import torch

from sageattn import attend, explain, quantize, sageattn, watch_guard
from sageattn._backends.native import attention as native
from sageattn._cli import measure
from sageattn._core.types import KeySplit, Options
from support import cases
from support.witness import kernels_run

KEYS = 2100


def launch(q, k, v, recipe, attn_mask=None, is_causal=False, window_size=(-1, -1), **schedule):
    offsets, out = schedule.pop("offsets", (None, None)), schedule.pop("out", None)
    plan = replace(cases.plan_of(q, recipe), **schedule)
    options = Options(is_causal, window_size, None, True)
    return native.launch(plan, q, k, v, attn_mask, options, offsets, out)


@pytest.fixture
def hopper(gpu):
    if cases.gpu_architecture().name != "sm90":
        pytest.skip("only the Hopper mainloop splits keys")
    return gpu


PATTERNS = {
    "dense": lambda key: {},
    "causal": lambda key: {"is_causal": True},
    "window": lambda key: {"window_size": (700, 100)},
    "parts that see no key": lambda key: {"attn_mask": (key < 100) | (key > 1900)},
    "a rising bias": lambda key: {"attn_mask": (key / 100).bfloat16()},
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("split", [KeySplit(5, 3), KeySplit(8, 16), KeySplit(1, 40)], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_split_keys(hopper, recipe, dim, split, pattern):
    if (recipe, dim) == ("exact", 256):
        pytest.skip("that runs the warp-level loop")
    q, k, v = cases.gaussian(hopper, 333, KEYS, dim, batch=2, heads=2, kv_heads=1)
    options = PATTERNS[pattern](torch.arange(KEYS, device=hopper))
    with kernels_run(hopper) as kernels:
        result = launch(q, k, v, recipe, **options, key_split=split)
    assert any(name.startswith("merge_") for name in kernels)
    cases.assert_close_to_exact(result, q, k, v, recipe, **options)
    cases.assert_near_reference(result, launch(q, k, v, recipe, **options), recipe)
    cases.assert_same_bits(launch(q, k, v, recipe, **options, key_split=split), result)


def test_a_split_item_that_sees_no_key_gives_zeros(hopper, recipe):
    mask = torch.zeros(KEYS, dtype=torch.bool, device=hopper)
    out, lse = launch(*cases.gaussian(hopper, 50, KEYS), recipe, mask, key_split=KeySplit(2, 4))
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("fault", ["a huge key", "values that cancel between the parts"])
def test_a_split_item_still_trips_the_guard(hopper, precision, fault):
    q, k, v = cases.gaussian(hopper, 100, 2048)
    if fault == "a huge key":
        k[:, 0, 2000] *= 100
    else:
        k[:, 0, 1024:], v[:, 0, 1024:] = k[:, 0, :1024], -0.99 * v[:, 0, :1024]
    with watch_guard() as tripped:
        out, _ = launch(q, k, v, precision, key_split=KeySplit(2, 2))
    assert tripped[0].tolist() == [[True, False]]
    cases.assert_same_bits([out[:, 0]], [cases.exact_kernel(q, k, v)[0][:, 0]])


@pytest.mark.parametrize(("queries", "precision"), [(390, "exact"), (4680, "fast")])
def test_auto_splits_a_long_past(hopper, queries, precision):
    q, k, v = cases.gaussian(hopper, queries, 32760, heads=12)
    plan = explain(q, k, v)
    if torch.cuda.get_device_properties(hopper).multi_processor_count == 132:
        assert (plan.precision, plan.backend) == (precision, "sm90") and plan.key_split
    result = sageattn(q, k, v, return_lse=True)
    first = [x[:, :1, :256] for x in (*result, q)]
    cases.assert_close_to_exact(first[:2], first[2], k[:, :1], v[:, :1], plan.precision)
    if plan.qk_dtype:
        cases.assert_same_bits(attend(quantize(q, k, v), return_lse=True), result)


@pytest.mark.emulated
@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (3, 1, 1, 150), (1, 6, 1, 150)], ids=str)
@pytest.mark.parametrize("heads", [1, 2, 6])
def test_rounds_have_the_bits_of_one(gpu, heads, mask_shape, is_in_place):
    q, k, v = cases.gaussian(gpu, 20, 150, 64, batch=3, heads=6, kv_heads=3)
    k[2, 2, 7] *= 100
    mask = mask_shape and cases.random_mask(gpu, *mask_shape) | (torch.arange(150) == 7).to(gpu)
    with watch_guard() as tripped:
        expected = launch(q, k, v, "fast", mask)
        result = launch(q, k, v, "fast", mask, round_heads=heads, out=q if is_in_place else None)
    cases.assert_same_bits([*result, tripped[1]], [*expected, tripped[0]])
    assert tripped[0][2, 4:].all() and (result[0] is q) == is_in_place


@pytest.mark.emulated(count=1)
def test_rounds_of_a_packed_batch(gpu):
    q, k, v = cases.gaussian(gpu, 200, 200, 64, heads=3)
    k[0, 2, 190] *= 100
    offsets = (torch.tensor([0, 90, 200], dtype=torch.int32, device=gpu),) * 2
    with watch_guard() as tripped:
        expected, result = (
            launch(q, k, v, "fast", offsets=offsets, round_heads=heads) for heads in (None, 2)
        )
    cases.assert_same_bits([*result, tripped[1]], [*expected, tripped[0]])
    assert tripped[0][1, 2] and not tripped[0].all()


@pytest.mark.gpu
def test_scratch_does_not_grow_with_the_heads():
    def extra_bytes(heads):
        q, k, v = torch.randn(3, 1, heads, 32760, 128, dtype=torch.bfloat16, device="cuda")
        return measure.extra_bytes(lambda: sageattn(q, k, v, precision="fast"))

    assert extra_bytes(24) == extra_bytes(48) < 40 * 2**20
