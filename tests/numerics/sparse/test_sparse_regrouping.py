"""The order of tokens: its definition, its worth, and using it again."""

import math

import pytest
import torch

from sageattn import sparse_sageattn
from support import cases
from support.sparse_cases import (
    assert_as_good_as_the_references,
    attend,
    block_queries,
    check,
    clustered,
    error,
    spread,
)

pytestmark = pytest.mark.emulated(count=1)


def in_a_subspace(device, queries, keys, dim, **shape):
    """Scores depend on two directions. Q and K vary far more in others, which the other ignores."""
    q, k, v = (x.float() for x in cases.gaussian(device, queries, keys, dim, **shape))
    q[..., 2 : dim // 2] *= 4
    k[..., dim // 2 :] *= 4
    q[..., dim // 2 :], k[..., 2 : dim // 2] = 0, 0
    turn = torch.linalg.qr(cases.gaussian("cpu", dim, 1, dim)[0][0, 0].float()).Q.to(device)
    return [x.bfloat16() for x in (q @ turn, k @ turn + 3, v)]


@pytest.mark.parametrize("dim", [64, 128, 256, 36])
def test_blocks_and_pools_are_alike_in_their_scores(device, dim):
    q, k, v = in_a_subspace(device, 800, 1100, dim, heads=2, kv_heads=1)
    queries, keys = attend(q, k, v, "fast", regroup=True, topk=0.5).order
    assert spread(q, queries, block_queries(q, "fast"), k - k.mean(2, True)).max() < 0.5
    assert spread(k, keys, 128, q[:, :1]).max() < 0.3 and spread(k, keys, 32, q[:, :1]).max() < 0.15


def test_pinned_tokens_go_first_and_hidden_keys_last(device):
    q, k, v = clustered(device, 300, 900, heads=4, kv_heads=2)
    mask = torch.ones(4, 1, 900, dtype=torch.bool, device=device)
    mask[:2, :, 10:60] = mask[2, :, 100:400] = False  # the second group still sees every key
    ranges = {"exact_queries": [(290, 300)], "exact_keys": [(800, 803), (58, 62)]}
    queries, keys = check(q, k, v, "fast", True, topk=0.5, attn_mask=mask, **ranges).order
    assert queries[0, :, :10].tolist() == [list(range(290, 300))] * 4
    assert keys[0, 0, :5].tolist() == [60, 61, 800, 801, 802]
    assert keys[0, 0, -50:].tolist() == list(range(10, 60))
    assert keys[0, 1, :7].tolist() == [58, 59, 60, 61, 800, 801, 802]
    assert (keys.sort().values == torch.arange(900, device=device)).all()


def test_regrouping_finds_shuffled_clusters(device):
    q, k, v = clustered(device, 1536, 2048, clusters=4, heads=1)
    q = q * 2
    plain, regrouped = (check(q, k, v, "accurate", each, topk=0.5).out for each in (False, True))
    assert error(regrouped, q, k, v) < error(plain, q, k, v) / 3


def test_the_output_is_in_the_callers_order(device, precision):
    q, k, v = cases.gaussian(device, 500, 700, batch=2, heads=4, kv_heads=2)
    mask = cases.gaussian(device, 1, 1, 700, batch=2, heads=4)[0]
    result = check(q, k, v, precision, regroup=True, topk=1, attn_mask=mask)
    cases.assert_close_to_exact(result[:2], q, k, v, precision, attn_mask=mask)


def test_an_order_is_used_again(device):
    q, k, v = clustered(device, 500, 900)
    options = {"topk": 0.3, "precision": "accurate", "return_order": True}
    first, order = sparse_sageattn(q, k, v, regroup=True, **options)
    again, same = sparse_sageattn(q, k, v, regroup=order, **options)
    assert same is order and torch.equal(again, first)

    # It was found with no mask or range, and for other values.
    q, k, v = cases.gaussian(device, 500, 900)
    mask = torch.arange(900, device=device) % 3 > 0
    result = attend(q, k, v, "accurate", regroup=order, topk=0, attn_mask=mask)
    cases.assert_close_to_exact(result[:2], q, k, v, "accurate", attn_mask=mask)
    out = attend(q, k, v, "accurate", regroup=order, topk=0, exact_queries=[(7, 8)]).out
    assert error(out[:, :, 7:8], q[:, :, 7:8], k, v) < 0.02 < error(out, q, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["clusters", "gaussian", "repeats", "zeros", "not finite"])
@pytest.mark.parametrize(("length", "dim"), [(33000, 128), (9001, 64), (5000, 256), (3000, 36)])
def test_long_orders_are_as_good_as_the_references(kind, length, dim):
    make = cases.gaussian if kind == "gaussian" else clustered
    q, k, v = make("cuda", length, length, dim, heads=1)
    if kind == "repeats":
        q, k = (x[:, :, torch.arange(length, device="cuda") % 5] for x in (q, k))
    elif kind == "zeros":
        k = k * 0
    elif kind == "not finite":
        q[:, :, ::3, 1], k[:, :, ::5, 2] = math.nan, -math.inf
    assert_as_good_as_the_references(attend(q, k, v, "fast", regroup=True, topk=0.1).order, q, k)
