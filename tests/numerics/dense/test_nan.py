"""A NaN that exact attention shows is shown, and stays within its head and sample."""

import math

import pytest
import torch

from support.cases import (
    architecture_of,
    assert_close_to_exact,
    assert_same_bits,
    attend,
    check,
    gaussian,
)
from support.oracle import exact

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("row", [0, 200, 299])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_nan_is_shown_and_contained(device, recipe, which, row, poison, is_causal):
    if not math.isnan(poison) and (which != 2 or (recipe == "exact" and device != "cuda")):
        pytest.skip("in 16 bits, an infinite key that every query scores -inf is no NaN")
    tensors = gaussian(device, 300, 300, batch=2, heads=3)
    clean = attend(*tensors, recipe, is_causal=is_causal)
    tensors[which][1, 1, row, 9] = poison
    result = attend(*tensors, recipe, is_causal=is_causal)

    for got, expected in zip(result, exact(*tensors, is_causal), strict=True):
        if is_causal:  # a skipped tile's V is not multiplied by 0
            got, expected = got[:, :, row:], expected[:, :, row:]
        assert got[expected.isnan()].isnan().all()
        assert not got[~expected.isfinite()].isfinite().any()
    assert result[0].isnan().any()
    others = torch.ones(2, 3, dtype=torch.bool)
    others[1, 1] = False
    assert_same_bits([x[others] for x in result], [x[others] for x in clean])


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 1e30])
def test_keys_past_the_last_causal_query_have_no_effect(device, recipe, garbage):
    q, k, v = gaussian(device, 200, 700)
    if recipe == "exact" and not architecture_of(q):
        pytest.skip("there it is SDPA's arithmetic, in which 0 * NaN is NaN")
    expected = attend(q, k[:, :, :200], v[:, :, :200], recipe, is_causal=True)
    k[:, :, 200:], v[:, :, 200:] = garbage, garbage
    assert_same_bits(attend(q, k, v, recipe, is_causal=True), expected)


@pytest.mark.parametrize("rows", [slice(7, 8), slice(None)], ids=["one row", "all rows"])
def test_nan_queries_spare_the_rest_of_their_group(device, recipe, rows):
    q, k, v = gaussian(device, 200, 300, heads=4, kv_heads=1)
    poisoned = q.clone()
    poisoned[0, 0, rows] = torch.nan
    out, lse = attend(poisoned, k, v, recipe)
    assert torch.equal(out.isnan(), poisoned.isnan())
    assert_close_to_exact((out[:, 1:], lse[:, 1:]), q[:, 1:], k, v, recipe)


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"), [(9, 20, 12, 12), (1, 2, 1001, 503)]
)
@pytest.mark.emulated(count=1)
def test_tails_after_a_call_full_of_nan(device, precision, batch, heads, queries, keys):
    large = gaussian(device, 1024, 1024, heads=140 if device == "cuda" else 1)
    assert attend(*(x.fill_(torch.nan) for x in large), precision)[0].isnan().all()
    del large
    check(*gaussian(device, queries, keys, batch=batch, heads=heads), precision)


@pytest.mark.parametrize(("dim", "margin"), [(128, 8), (40, 8), (64, 3)])
def test_tails_of_slices_of_a_buffer_of_nan(device, recipe, dim, margin):
    tensors = gaussian(device, 131, 77, dim)
    padded = [torch.nn.functional.pad(x, [margin] * 4, value=torch.nan) for x in tensors]
    slices = [x[:, :, margin:-margin, margin:-margin] for x in padded]
    assert_same_bits(attend(*slices, recipe), attend(*tensors, recipe))
