"""Which queries the guard takes, in every kind of call, and how a caller learns of it."""

import pytest
import torch
from torch.nn.functional import pad

import sageattn
from sageattn import reference, watch_guard
from sageattn._core import shapes
from support import every_call
from support.bounds import RELATIVE_L1
from support.cases import (
    assert_same_bits,
    attend,
    gaussian,
    random_mask,
    relative_l1,
    uses_int8_values,
)
from support.hard_inputs import KINDS, Case
from support.oracle import exact
from support.tracing import captured, compile_whole

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]

HARD_HEADS = [[False, False, False], [False, True, False]]
CALLS = [
    call
    for call in every_call.KERNELS
    if call.__name__ not in ("planned", "decode", "prefill", "merge")
    and "bytes" not in call.__name__
]


def with_a_hard_head(device, queries=200, keys=300, dim=64):
    q, k, v = gaussian(device, queries, keys, dim, batch=2, heads=3)
    k[1, 1, 150, 1:] *= 100  # the calls make their masks from channel 0
    k[1, 1, 150, 0] = 0.5
    return q, k, v


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.emulated(count=6)
def test_a_hard_head_is_exact_and_leaves_the_others_alone(device, precision, call, dim):
    tensors = with_a_hard_head(device, dim=dim)
    with watch_guard() as report:
        out, lse = call(*tensors, precision)
    assert torch.cat(report).tolist() == HARD_HEADS

    # A sparse call redoes its tripped blocks against all keys.
    in_16_bits = every_call.dense if call is every_call.sparse else call
    expected, expected_lse = (x[1, 1] for x in in_16_bits(*tensors, "exact"))
    assert relative_l1(out[1, 1], expected, -1).max() <= 3 * RELATIVE_L1["exact"]
    torch.testing.assert_close(lse[1, 1], expected_lse, atol=0.01, rtol=1e-4)

    clean = call(*gaussian(device, 200, 300, dim, batch=2, heads=3), precision)
    others = ~torch.tensor(HARD_HEADS)
    assert_same_bits([out[others], lse[others]], [x[others] for x in clean])


@pytest.mark.parametrize("keys", [300, 1100], ids=["few keys", "more keys"])
@pytest.mark.parametrize("row", [0, 191, 192, 383, 700, 999])
def test_a_stray_query_takes_only_the_blocks_around_it(device, precision, row, keys):
    q, k, v = gaussian(device, 1000, keys, heads=40 if device == "cuda" else 1)
    q[:, :, row] *= 30
    out, _ = attend(q, k, v, precision)
    in_runs = (x.unflatten(2, (-1, 8)) for x in (out, exact(q, k, v)[0]))
    is_exact = relative_l1(*in_runs, (3, 4)) <= RELATIVE_L1["exact"]
    is_near = (torch.arange(0, 1000, 8, device=device) - row).abs() < 320
    assert is_exact[:, :, row // 8].all() and not is_exact[:, :, ~is_near].any()


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_trip_where_the_reference_does(gpu, quantized, kind):
    """At all but the strength that lies closest to the threshold."""
    differences = 0
    for level in (0, 0.2, 0.4, 0.6, 1) if gpu == "cuda" else (0.2, 0.6):
        case = Case(gpu, 1, 150, 260, 64).add(kind, level)
        tensors = case.tensors()
        with watch_guard() as report:
            attend(*tensors, quantized, **case.options)
        name = "fast_int8" if uses_int8_values(tensors[0], quantized) else quantized
        failed = reference.guard(*tensors, recipe=name, **case.options)
        differences += int((report[0] != failed.any(2)).sum())
    assert differences <= (gpu == "cuda")


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_plain_inputs_stay_in_8_bits(device, precision, dim, is_causal):
    q, k, v = gaussian(device, *[8000 if device == "cuda" else 400] * 2, dim)
    k[:, 1], v[:, 1] = 0, 0  # as an empty prompt gives
    with watch_guard() as report:
        attend(1.5 * q, k, v, precision, is_causal=is_causal)
    assert len(report) == 1 and not report[0].any()


def test_a_nan_in_the_last_value_spares_the_rows_of_earlier_tiles(device, quantized):
    q, k, v = gaussian(device, 800, 800, 64, heads=1)
    expected, _ = exact(q, k, v, is_causal=True)
    v[:, :, -1] = torch.nan
    out, _ = attend(q, k, v, quantized, is_causal=True)
    assert out[:, :, -1].isnan().all()
    assert relative_l1(out[:, :, :768], expected[:, :, :768]) <= RELATIVE_L1["exact"]


@pytest.mark.parametrize("garbage", [torch.nan, 1e30])
@pytest.mark.parametrize("dim", [40, 128, 256])
def test_keys_that_nobody_sees_do_not_reach_a_tripped_head(device, precision, dim, garbage):
    q, k, v = with_a_hard_head(device, dim=dim)
    key = torch.arange(300, device=device)
    seen = (key % 7 != 5) & (key < 280)
    expected = attend(q, k, v, precision, attn_mask=seen)
    k[:, :, ~seen], v[:, :, ~seen] = garbage, garbage
    assert_same_bits(attend(q, k, v, precision, attn_mask=seen), expected)


@pytest.mark.parametrize("value", [6e4, -3, 0.01])
def test_a_constant_channel_comes_back_beside_repeated_keys(device, precision, value):
    q, k, v = gaussian(device, 1000 if device == "cuda" else 200, 512, dtype=torch.float16)
    k[:, :, 32:], v[:, :, 32:] = k[:, :, 32:33].clone(), v[:, :, 32:33].clone()
    v[..., 7] = value
    out, _ = attend(q, k, v, precision)
    assert (out[..., 7].float() / value - 1).abs().max() <= 0.01


@pytest.mark.parametrize("keys", [64, 128])
def test_equal_faint_weights_keep_their_share(device, precision, keys):
    """Each is under half of the smallest step of 8-bit integer P, and 64 of them are a tenth."""
    q, k, v = gaussian(device, 64, keys, 64, heads=1)
    q, k = q.zero_(), k.zero_()
    q[..., 0], k[:, :, 0, 0] = 8, 6.35
    v = v.sign()
    v[:, :, 2:] = v[:, :, 1:2]
    with watch_guard() as report:
        out, _ = attend(q, k, v, precision)
    assert not report[0].any() and relative_l1(out, exact(q, k, v)[0]) <= 0.025


@pytest.mark.parametrize("has_sample", [False, True])
def test_queries_that_quantize_could_not_foresee_are_refused(gpu, precision, has_sample):
    q, k, v = gaussian(gpu, 200, 300)
    sample = q.clone() if has_sample else None
    q[:, 1, :, :4] *= 1000
    k[:, 1, :, :4] /= 1000
    held = sageattn.quantize(None, k, v, query_sample=sample, precision=precision)
    with pytest.raises(RuntimeError, match=r"head 1 of sample 0.*query_sample"):
        sageattn.attend(held, q)
    served = sageattn.attend(sageattn.quantize(None, k, v, query_sample=q, precision=precision), q)
    assert relative_l1(served, exact(q, k, v)[0]) <= RELATIVE_L1[precision] + 0.005


@pytest.mark.parametrize("kind", ["ignored_keys", "later_values", "sink_with_a_small_value"])
def test_quantize_keeps_a_hard_head_with_no_sample(device, kind):
    case = Case(device, 0, 260, 260, 64).add(kind, 1)
    q, k, v = case.tensors()
    expected, _ = exact(q, k, v, **case.options)
    held = sageattn.quantize(None, k, v, precision="fast", **case.options)
    k.zero_(), v.zero_()
    assert relative_l1(sageattn.attend(held, q), expected, -1).max() <= 0.1


@pytest.mark.parametrize("padding", [0, 1e4, torch.nan])
@pytest.mark.parametrize("kind", ["values_that_cancel", "ignored_keys"])
@pytest.mark.parametrize("calls", ["one", "two", "queries later"])
@pytest.mark.emulated(count=4)
def test_masked_padding_hides_no_hard_head(device, calls, kind, padding):
    hard = Case(device, 0, 100, 64, 64, heads=1).add(kind, 0.6).tensors()
    q, k, v = (
        torch.cat(x, 1) for x in zip(gaussian(device, 100, 64, 64, heads=1), hard, strict=True)
    )
    expected, _ = exact(q, k, v)
    k, v = (pad(x, (0, 0, 0, 960), value=padding) for x in (k, v))
    options = {"attn_mask": torch.arange(1024, device=device) < 64, "precision": "fast"}
    with watch_guard() as report:
        if calls == "one":
            out = sageattn.sageattn(q, k, v, **options)
        else:
            early, late = (q, None) if calls == "two" else (None, q)
            out = sageattn.attend(sageattn.quantize(early, k, v, **options), late)
    assert report[0].tolist() == [[False, True]]
    assert relative_l1(out[:, 1], expected[:, 1]) <= 0.015


@pytest.mark.parametrize("mask_heads", [1, 6])
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_quantize_keeps_whole_groups_of_heads_with_their_masks(gpu, layout, mask_heads):
    q, k, v = gaussian(gpu, 70, 200, 64, batch=2, heads=6, kv_heads=3)
    k[0, 2, 9] *= 100
    k[1, :2, 9] *= 100
    mask = random_mask(gpu, 2, mask_heads, 70, 200)
    expected, _ = exact(q, k, v, attn_mask=mask)
    tensors = [shapes.swapped(x, layout) for x in (q, k, v)]
    held = sageattn.quantize(*tensors, layout, attn_mask=mask, precision="fast")
    errors = relative_l1(shapes.swapped(sageattn.attend(held), layout), expected, (2, 3))
    is_kept = torch.tensor([[0, 0, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0]]).bool()
    assert torch.equal(errors.cpu() <= RELATIVE_L1["exact"], is_kept)
    assert errors.max() <= RELATIVE_L1["fast"]


@pytest.mark.emulated(count=0)
def test_watchers_nest_and_see_only_quantized_calls(device):
    tensors = with_a_hard_head(device)
    compiled = compile_whole(lambda *x: sageattn.sageattn(*x, precision="fast"))
    with watch_guard() as outer:
        sageattn.sageattn(*tensors, precision="exact", window_size=(5, 5))
        eager = sageattn.sageattn(*tensors, precision="fast")
        with watch_guard() as inner:
            assert_same_bits([compiled(*tensors)], [eager])
    sageattn.sageattn(*tensors, precision="fast")
    assert [x.tolist() for x in outer] == [HARD_HEADS] * 2 and len(inner) == 1


@pytest.mark.gpu
@pytest.mark.emulated(count=0)
@pytest.mark.parametrize("call", [every_call.dense, every_call.packed, every_call.two_calls])
def test_a_graph_follows_heads_that_trip_and_recover(call):
    easy, hard = gaussian("cuda", 200, 300, 64, batch=2, heads=3), with_a_hard_head("cuda")
    static = [x.clone() for x in easy]
    call(*static, "fast")
    graph, result = captured(lambda: call(*static, "fast"))
    for tensors in (hard, easy, hard):
        for old, new in zip(static, tensors, strict=True):
            old.copy_(new)
        graph.replay()
        assert_same_bits(result, call(*tensors, "fast"))


@pytest.mark.gpu
@pytest.mark.emulated(count=0)
def test_a_graph_shows_refused_heads_as_nan():
    q, k, v = gaussian("cuda", 200, 300)
    held = sageattn.quantize(None, k, v, precision="fast")
    expected = sageattn.attend(held, q)
    graph, out = captured(lambda: sageattn.attend(held, q))
    q[:, 1] *= 50
    graph.replay()
    assert out[:, 1].isnan().all() and torch.equal(out[:, 0], expected[:, 0])
