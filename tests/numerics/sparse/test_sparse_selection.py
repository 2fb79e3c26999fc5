"""Choosing blocks and estimating the rest."""

import math

import pytest
import torch

from sageattn import reference, sparse_sageattn
from sageattn._core.sparsity import COMPUTED, ESTIMATED, HIDDEN
from support import cases
from support.bounds import RELATIVE_L1
from support.oracle import exact
from support.sparse_cases import attend, block_queries, check, clustered, error

pytestmark = pytest.mark.emulated(count=1)


def computed(result):
    return (result.blocks == COMPUTED).sum(-1)


@pytest.mark.parametrize("dim", [64, 128, 256, 80])
def test_every_kernel_with_tails_and_grouped_heads(device, quantized, dim):
    q, k, v = clustered(device, 401, 1100, dim, heads=4, kv_heads=2, dtype=torch.float16)
    result = check(q, k, v, quantized, regroup=True, topk=0.5)
    assert (computed(result) == 5).all()  # 4.5 rounds up
    assert (result.blocks[..., -1] == COMPUTED).all()  # the ragged tile has no estimate


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (300, 5), (129, 129), (193, 256)])
def test_tails_of_any_length(device, precision, queries, keys):
    q, k, v = clustered(device, queries, keys, 64, batch=2)
    result = check(q, k, v, precision, regroup=True, topk=0)
    assert (computed(result) == 1).all()


def test_more_tiles_and_query_blocks_than_a_warp_has_lanes(device):
    q, k, v = clustered(device, 8500 if device == "cuda" else 200, 8500, heads=1, in_runs=True)
    assert (computed(check(q, k, v, "fast", topk=0.25)) == 17).all()


@pytest.mark.parametrize("rule", [{"topk": 1}, {"cdf": 1}])
@pytest.mark.parametrize("is_causal", [False, True])
def test_keeping_everything_gives_the_dense_bits(device, quantized, rule, is_causal):
    q, k, v = clustered(device, 400, 400)
    result = attend(q, k, v, quantized, is_causal=is_causal, **rule)
    cases.assert_same_bits(result[:2], cases.attend(q, k, v, quantized, is_causal=is_causal))


@pytest.mark.parametrize("keys", [768, 4500], ids=["one tail tile", "two"])
def test_the_estimate_is_exact_for_any_query_where_pools_are_uniform(device, precision, keys):
    q, k, v = cases.gaussian(device, 200, keys, heads=1)
    k, v = (x[:, :, torch.arange(keys) // 32] for x in (k, v + 1))
    v = v + cases.gaussian(device, 1, keys, heads=1, seed=1)[2]
    result = check(q, k + 3, v, precision, topk=0.3)
    assert (result.blocks == COMPUTED).float().mean() < 0.35
    cases.assert_close_to_exact(result[:2], q, k + 3, v, precision)


@pytest.mark.parametrize("scale", [0.02, -0.1, 0.3])
def test_cdf_is_covered_at_the_callers_scale(device, scale):
    q, k, v = clustered(device, 384, 2048, in_runs=True)
    result = check(q, k, v, "accurate", cdf=0.8, sm_scale=scale)
    means = q.float().unflatten(2, (-1, block_queries(q, "accurate"))).mean(3)
    shares = (means @ k.float().mT * scale).softmax(-1).unflatten(-1, (-1, 128)).sum(-1)
    kept = shares.where(result.blocks == COMPUTED, math.nan)
    assert (kept.nansum(-1) >= 0.79).all()
    assert (kept.nansum(-1) - kept.nan_to_num(1).amin(-1) <= 0.81).all()


def test_each_head_has_its_own_rule_and_density(device):
    q, k, v = clustered(device, 256, 1024, heads=3, batch=2)
    topk = [0.25, 0.5, 1.0]
    for given in (topk, torch.tensor(topk, device=device)):
        _, density = sparse_sageattn(q, k, v, topk=given, precision="fast", return_density=True)
        assert density.tolist() == [topk, topk] and density.device == q.device
    both = check(q, k, v, "fast", topk=[0.5, 0.0, 0.5], cdf=[0.0, 1.0, 0.1])
    assert (computed(both) == torch.tensor([[4], [8], [4]], device=device)).all()


def test_equal_masses_keep_the_first_tiles(device):
    q, k, v = cases.gaussian(device, 100, 1024)
    result = check(q * 0, k, v, "accurate", topk=0.5)
    assert (result.blocks[..., :4] == COMPUTED).all() and (computed(result) == 4).all()
    cases.assert_close_to_exact(result[:2], q * 0, k, v, "accurate")


def test_one_dominant_key_among_unlike_keys_is_kept(device, precision):
    q, k, v = cases.gaussian(device, 256, 1024)
    direction = torch.ones(128, device=device, dtype=q.dtype)
    q = q + direction
    k[:, :, 640:768] -= 0.5 * direction  # so that its block has the lowest mean score
    k[:, :, 700] = 1.5 * direction
    result = check(q, k, v, precision, topk=0.5)
    assert (result.blocks[..., 5] == COMPUTED).all()
    assert error(result.out, q, k, v) <= RELATIVE_L1[precision]


def test_causal_tails_see_no_later_value(device, precision):
    q, k, v = clustered(device, 900, 900, in_runs=True)
    v[..., 0] = (torch.arange(900, device=device) >= 700).to(v.dtype)
    result = check(q, k, v, precision, topk=0.1, is_causal=True)
    assert not result.out[:, :, :700, 0].any() and result.out[:, :, 700:, 0].any()
    assert (result.blocks == ESTIMATED).any() and (result.blocks[:, :, 0, 2:] == HIDDEN).all()


def test_a_window(device, precision):
    q, k, v = clustered(device, 700, 1200, in_runs=True)
    v[..., 0] = (torch.arange(1200, device=device) < 100).to(v.dtype)
    result = check(q, k, v, precision, topk=0.1, window_size=(500, 100))
    assert not result.out[:, :, 100:, 0].any() and (result.blocks == ESTIMATED).any()


@pytest.mark.parametrize("regroup", [False, True])
@pytest.mark.parametrize("hiding", [None, -math.inf, -10000.0])
def test_padding_tails_are_never_seen(device, precision, regroup, hiding):
    q, k, v = clustered(device, 200, 1280, batch=3, heads=4, kv_heads=2)
    mask = torch.ones(3, 1, 1, 1280, dtype=torch.bool, device=device)
    mask[0, ..., -200:] = mask[1, ..., 70:400] = mask[2] = False
    if hiding == -10000:
        mask[2] = True  # a row of finite biases is never empty
    v = v.masked_fill(~mask.mT, 1e4)
    given = mask if hiding is None else torch.where(mask, 0, hiding).to(q.dtype)
    result = check(q, k, v, precision, regroup=regroup, topk=0.4, attn_mask=given)
    assert result.out.abs().max() < 5 and (result.blocks == ESTIMATED).any()
    assert result.lse[2].isneginf().all() == (not result.out[2].any()) == (hiding != -10000)


def test_a_bias_makes_its_tiles_computed(device):
    q, k, v = clustered(device, 384, 1024)
    bias = torch.full((384, 1024), 7.0, device=device)
    bias[5, 300], bias[:, 896:] = 5, -math.inf
    blocks = check(q, k, v, "accurate", topk=0, attn_mask=bias).blocks
    assert (blocks[:, :, 0, 2] == COMPUTED).all() and (blocks[..., 7] == HIDDEN).all()
    assert ((blocks == COMPUTED).sum(-1) == 1).all()


@pytest.mark.parametrize("regroup", [False, True])
def test_exact_tokens_with_tails(device, regroup):
    q, k, v = clustered(device, 700, 1100, heads=4, kv_heads=2)
    ranges = {"exact_queries": [(3, 9), (650, 700)], "exact_keys": [(250, 260), (255, 270)]}
    result = check(q, k, v, "accurate", regroup=regroup, topk=0, **ranges)
    expected = exact(q, k, v)[0]
    for start, stop in ranges["exact_queries"]:
        assert cases.relative_l1(result.out[:, :, start:stop], expected[:, :, start:stop]) < 0.014
    pinned = [0] if regroup else [1, 2]
    assert (result.blocks[..., pinned] == COMPUTED).all()
    assert computed(result).min() == len(pinned) + 1  # and the ragged tile


@pytest.mark.parametrize("regroup", [False, True])
@pytest.mark.parametrize("tensor", range(3))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nan_is_shown_and_stays_in_its_head(device, regroup, tensor, value):
    inputs = clustered(device, 512, 512, 64)
    clean = attend(*inputs, "fast", regroup=regroup, topk=0.25).out
    inputs[tensor][0, 1, 300, 7] = value
    out = attend(*inputs, "fast", regroup=regroup, topk=0.25).out
    assert torch.equal(out[:, 0], clean[:, 0])
    assert out[~exact(*inputs)[0].isfinite()].isnan().all() and out.isnan().any()


@pytest.mark.parametrize(("scores", "value"), [(0, 2000), (1e-20, 1e5), (1e3, 30), (1e15, 1e30)])
def test_constant_values_survive_any_scores(device, precision, scores, value):
    q, k, v = clustered(device, 300, 640)
    v = torch.full_like(v, value)
    out = attend(q * scores, k * scores, v, precision, regroup=True, topk=0.3).out
    torch.testing.assert_close(out, v[:, :, :300], atol=0, rtol=0.01)


def test_the_reference_merges_the_estimate_that_a_map_asks_for():
    q, k, v = cases.gaussian("cpu", 128, 256, dtype=torch.float32)
    q, k = q + 0.5, k + 0.5
    blocks = torch.tensor([COMPUTED, ESTIMATED], dtype=torch.uint8).expand(1, 2, 1, 2)
    out, lse, _ = reference.sparse(q, k, v, sm_scale=0.1, recipe="exact", blocks=blocks)
    pools = [x[:, :, 128:].unflatten(2, (4, 32)).mean(3).repeat_interleave(32, 2) for x in (k, v)]
    keys, values = (
        torch.cat([x[:, :, :128], pool], 2) for x, pool in zip((k, v), pools, strict=True)
    )
    scores = q @ keys.mT * 0.1
    torch.testing.assert_close((out, lse), (scores.softmax(-1) @ values, scores.logsumexp(-1)))
