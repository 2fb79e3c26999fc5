"""The order of tokens: its definition, its worth, and using it again."""

import math

import pytest
import torch

from sageattn import reference, sparse_sageattn
from sageattn._core.grouping import groupings
from sageattn._core.recipes import sampled_ranks
from sageattn.reference import _regrouping
from support import cases
from support.sparse_cases import attend, block_queries, check, clustered, error

pytestmark = pytest.mark.emulated(count=1)


def halved(sketch, order, first, end, block):
    """One head's recursion, written apart from the package."""
    low, high = first // block, math.ceil(end / block)
    if high - low <= 1:
        return
    cut, rows = (low + high + 1) // 2 * block, order[first:end].clone()
    y = sketch[rows[sampled_ranks(end - first, "cpu")]]
    right = torch.arange(256) == 128
    for _ in range(5):
        d = 256 * y[right].sum(0) - right.sum() * y.sum(0)
        d = d.sign() * (d.abs() * 127 // max(1, d.abs().max()))
        right = 256 * (y @ d) > y.sum(0) @ d
    least, most = int((y @ d).min()), int((y @ d).max())
    bins = (sketch[rows] @ d).clamp(least, most) - least >> max(0, (most - least).bit_length() - 8)
    sides = bins.argsort(stable=True).tensor_split([cut - first])
    order[first:end] = torch.cat([rows[side.sort().values] for side in sides])
    halved(sketch, order, first, cut, block)
    halved(sketch, order, cut, end, block)


@pytest.mark.parametrize("block", [64, 192])
def test_the_levels_equal_the_recursion(block):
    q, k, _ = clustered("cpu", 10, 1500, 40, batch=2)
    mask = (torch.arange(1500) % 7 < torch.tensor([[5], [7]]))[:, None, None]
    keys = groupings(q, k, mask, (), [(1000, 1100)])[1]
    order = _regrouping.regrouped(keys, block)
    for head in [(0, 0), (0, 1), (1, 1)]:
        sketch = ((k[head].float() - keys.centre[head]) * keys.gain[head]).round().clamp(-127, 127)
        expected, (first, count) = keys.order[head].long(), keys.spans[head].tolist()
        halved(sketch.long(), expected, first, first + count, block)
        assert torch.equal(order[head].long(), expected)
        assert not torch.equal(order[head], keys.order[head])


def test_the_sketch_weighs_a_channel_by_the_other_side():
    q, k, _ = cases.gaussian("cpu", 256, 256, 8, heads=4, kv_heads=2, dtype=torch.float32)
    q[..., 0] *= 10
    queries, keys = groupings(q, k, None, (), ())
    of_q, of_k = ((x - x.mean(2, True)).abs().mean(2) for x in (q, k))
    pairs = (queries, of_q, of_k[:, [0, 0, 1, 1]]), (keys, of_k, (of_q[:, ::2] + of_q[:, 1::2]) / 2)
    for grouping, own, other in pairs:
        torch.testing.assert_close(grouping.centre, grouping.rows.mean(2))
        torch.testing.assert_close(grouping.gain, other * 127 / 3 / (own * other).amax(-1, True))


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
def test_long_orders_equal_the_reference(kind, length, dim):
    make = cases.gaussian if kind == "gaussian" else clustered
    q, k, v = make("cuda", length, length, dim, kv_heads=1)
    if kind == "repeats":
        q, k = (x[:, :, torch.arange(length, device="cuda") % 5] for x in (q, k))
    elif kind == "zeros":
        k = k * 0
    elif kind == "not finite":
        q[:, :, ::3, 1], k[:, :, ::5, 2] = math.nan, -math.inf
    order = attend(q, k, v, "fast", regroup=True, topk=0.1).order
    cases.assert_same_bits(order, reference.regroup(q, k, block_queries=block_queries(q, "fast")))
