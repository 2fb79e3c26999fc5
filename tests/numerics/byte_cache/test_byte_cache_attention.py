"""Attention to an 8-bit cache, by the decode kernel and by the mainloops."""

import pytest
import torch

from sageattn import sparse_sageattn, watch_guard
from support.bounds import LSE_TOLERANCE, RELATIVE_L1
from support.byte_caches import STORAGE_L1, assert_close, cache_of, exact_for
from support.cases import assert_same_bits, gaussian, random_mask, relative_l1
from support.oracle import exact
from support.witness import kernels_run, recipes_run

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated(count=4, kernel="vouch")]

OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window_size": (37, 2)},
    "causal_window": {"window_size": (90, 9), "causal": True},
    "negative_scale": {"sm_scale": -0.05},
    "no_scale": {"sm_scale": 0.0},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("capacity", [150, 1100])  # the larger is split
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (1, 20), (5, 4), (16, 3)])
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(dim, (torch.float16, torch.bfloat16)[dim % 3 == 1]) for dim in (36, 64, 80, 128, 192, 256)],
)
@pytest.mark.emulated(count=16, kernel="decode_bytes")
def test_decoding(device, dim, dtype, queries, group, capacity, options):
    q, k, v = gaussian(device, queries, 150, dim, 3, 2 * group, 2, dtype)
    counts, options = [150, 3, 0], OPTIONS[options]
    result = cache_of(k, v, capacity, counts).attend(q, return_lse=True, **options)
    assert_close(result, exact_for(q, k, v, counts, **options))
    assert result[0].dtype == dtype


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("counts", [[200, 200], [200, 31], [0, 0]], ids=str)
@pytest.mark.parametrize("dim", [40, 128, 256])
@pytest.mark.parametrize("precision", ["fast", "accurate", "exact"])
def test_many_queries(device, precision, dim, counts, options):
    q, k, v = gaussian(device, 40, 200, dim, 2, 4, 2)
    cache, options = cache_of(k, v, 260, counts), OPTIONS[options]
    with recipes_run(device) as recipes:
        result = cache.attend(q, precision=precision, return_lse=True, **options)
    bound = (RELATIVE_L1[precision] ** 2 + STORAGE_L1**2) ** 0.5
    expected = exact_for(q, k, v, counts, **options)
    assert_close(result, expected, bound, max(LSE_TOLERANCE[precision], 0.03))
    assert precision == "exact" or recipes == [precision]


@pytest.mark.parametrize("queries", [3, 20])
@pytest.mark.parametrize("shape", ["keys", "rows", "heads", "wider", "transposed"])
def test_masks_end_at_the_newest_token_and_hide_what_is_not_finite(device, queries, shape):
    q, k, v = gaussian(device, queries, 90, 64, 2, 4, 2)
    mask = {
        "keys": random_mask(device, 90),
        "rows": random_mask(device, 2, 1, queries, 90),
        "heads": random_mask(device, 4, 1, 90),
        "wider": random_mask(device, queries, 120),
        "transposed": random_mask(device, 90, queries).T,
    }[shape]
    mask[..., -7] = False
    expected = exact_for(q, k, v, [90, 50], attn_mask=mask[..., -90:], causal=True)
    k[:, :, -7], v[:, :, -7] = torch.nan, torch.inf
    cache = cache_of(k, v, 600, [90, 50])
    result = cache.attend(q, attn_mask=mask, causal=True, precision="accurate", return_lse=True)
    assert_close(result, expected, 1.5 * STORAGE_L1, LSE_TOLERANCE["accurate"])


@pytest.mark.parametrize("queries", [2, 20])
def test_a_ring_that_has_turned_gives_the_bits_of_a_new_cache(device, queries):
    """So the error does not grow with the number of edits. Evicted tokens leave no trace."""
    q, k, v = gaussian(device, queries, 400, 64)
    k[:, :, 5:300] *= torch.linspace(1, 1000, 295, device=device)[:, None]
    v[:, :, 100] = torch.nan
    cache = cache_of(k[:, :, :50], v[:, :, :50], 105, sinks=5)
    for first in range(50, 400, 50):
        cache.append(-k[:, :, :50], k[:, :, :50], evict=True)
        cache.overwrite(k[:, :, first : first + 50], v[:, :, first : first + 50])
    new = cache_of(*(torch.cat([x[:, :, :5], x[:, :, 300:]], 2) for x in (k, v)))
    options = {"precision": "fast", "return_lse": True}
    assert_same_bits(cache.attend(q, **options), new.attend(q, **options))


@pytest.mark.parametrize("queries", [4, 20])
@pytest.mark.parametrize("side", ["q", "k", "v"])
def test_nan_shows_in_the_rows_that_see_it(device, queries, side):
    q, k, v = tensors = gaussian(device, queries, 60, 64)
    tensors["qkv".index(side)][0, 1, -1, 7] = torch.nan
    out = cache_of(k, v).attend(q, causal=True, precision="fast")
    other_head, own = out[0].isnan().any(2)
    assert own[-1] and not other_head.any()
    if side != "v" or queries == 4:  # a mainloop multiplies whole tiles of V, as SDPA does
        assert not own[:-1].any()


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_decoding_has_the_range_of_bfloat16(device, size):
    q, k, v = gaussian(device, 2, 70, 128)
    q, k, v = q * size, k / size, v * size**2
    assert_close(cache_of(k, v).attend(q, return_lse=True), exact(q, k, v))


@pytest.mark.parametrize("rule", [{"topk": 0.5}, {"cdf": 0.9}], ids=str)
def test_sparse_selection(device, rule):
    q, k, v = gaussian(device, 20, 1000, 64, batch=2, heads=1)
    q[..., 0], k[:, :, 128:384, 0] = 8, 5
    cache = cache_of(k, v, counts=[1000, 900])
    with kernels_run(device) as kernels:
        out = cache.attend(q, precision="accurate", **rule)
    assert "vouch" not in kernels or "choose" in kernels
    assert not torch.equal(out, cache.attend(q, precision="accurate"))
    assert relative_l1(out, exact_for(q, k, v, [1000, 900])[0]) < 0.05


@pytest.mark.parametrize("rule", [{}, {"topk": 1.0}], ids=["dense", "sparse"])
def test_the_guard_counts_the_error_of_storing(device, rule):
    """Its second head passes the guard and the cache's test, but not both together."""
    q, k, v = gaussian(device, 64, 200, 128)
    q[:, 1] *= 4.6
    cache = cache_of(k, v)
    with watch_guard() as report:
        sparse_sageattn(q, *cache.read(), precision="accurate", topk=1.0)
        cache.attend(q, precision="accurate", **rule)
    assert torch.cat(report).tolist() == [[False, False], [False, True]]
