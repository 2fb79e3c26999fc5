"""Packed batches: each sequence must give what it gives alone."""

import itertools

import pytest
import torch

from sageattn import sageattn_varlen
from support.cases import (
    architecture_of,
    assert_close_to_exact,
    assert_same_bits,
    attend,
    gaussian,
    keywords_of,
)
from support.tracing import captured

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]

QUERY_OFFSETS, KEY_OFFSETS = [0, 300, 300, 600, 600], [0, 40, 512, 589, 1024]


def packed(q, k, v, query_offsets, key_offsets, recipe, dtype=torch.int32, **options):
    """Takes and returns HND tensors of one sample."""
    offsets = (torch.tensor(x, dtype=dtype, device=q.device) for x in (query_offsets, key_offsets))
    tokens = (x[0].transpose(0, 1) for x in (q, k, v))
    options |= keywords_of(recipe)
    out, lse = sageattn_varlen(*tokens, *offsets, 1, 1, return_lse=True, **options)
    return out.transpose(0, 1)[None], lse[None]


def check_sequences(q, k, v, query_offsets, key_offsets, recipe, is_sharp=False, **options):
    out, lse = packed(q, k, v, query_offsets, key_offsets, recipe, **options)
    spans = (itertools.starmap(slice, itertools.pairwise(x)) for x in (query_offsets, key_offsets))
    for queries, keys in zip(*spans, strict=True):
        result = out[:, :, queries], lse[:, :, queries]
        alone = q[:, :, queries], k[:, :, keys], v[:, :, keys]
        if keys.start == keys.stop:
            assert not result[0].any() and result[1].isneginf().all()
        elif queries.start < queries.stop:
            if architecture_of(q) or recipe != "exact":
                assert_same_bits(result, attend(*alone, recipe, **options))
            if not is_sharp:
                assert_close_to_exact(result, *alone, recipe, **options)
    return out


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"window_size": (100, 20)}],
    ids=["full", "causal", "window"],
)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_tails_of_sequences(device, recipe, dim, options):
    tensors = gaussian(device, 600, 1024, dim, heads=4, kv_heads=2)
    check_sequences(*tensors, QUERY_OFFSETS, KEY_OFFSETS, recipe, **options)


def test_sharp_attention_stays_finite(device, recipe):
    q, k, v = gaussian(device, 600, 1024)
    out = check_sequences(q * 1e3, k, v, QUERY_OFFSETS, KEY_OFFSETS, recipe, is_sharp=True)
    assert out.isfinite().all()


@pytest.mark.emulated(count=1)
def test_many_sequences_of_any_length(device, precision):
    lengths = torch.tensor([0, 0, 1, 64, 127, 128, 129, 192, 300])
    picks = torch.randint(9, (2, 70), generator=torch.Generator().manual_seed(0))
    queries, keys = ([0, *x.cumsum(0).tolist()] for x in lengths[picks])
    check_sequences(*gaussian(device, queries[-1], keys[-1], 64), queries, keys, precision)


def test_nan_stays_in_its_sequence(device, recipe):
    q, k, v = gaussian(device, 600, 1024)
    clean, _ = packed(q, k, v, QUERY_OFFSETS, KEY_OFFSETS, recipe)
    k[:, :, 39:512], v[:, :, 39:512], v[:, :, 589:] = torch.nan, torch.nan, torch.nan
    out, _ = packed(q, k, v, QUERY_OFFSETS, KEY_OFFSETS, recipe)
    assert out[:, :, :300].isnan().all() and torch.equal(out[:, :, 300:], clean[:, :, 300:])


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([-5, 100, 50, 2**31 - 1], [0, 100, 100, 300]),
        ([300, 200, 100, 0], [300, 300, 300, 300]),
        ([-(2**31), -1, 130, 131], [0, 0, 130, 131]),
        ([20, 2**40, 30, -(2**40)], [20, 300, 300, 300]),
    ],
)
@pytest.mark.parametrize("side", [0, 1], ids=["queries", "keys"])
def test_tails_of_malformed_offsets(device, recipe, side, given, meant):
    tensors, sound = gaussian(device, 300, 300, 64), [10, 90, 200, 290]
    order = slice(None, None, 1 - 2 * side)
    dtype = torch.int32 if max(given) < 2**31 else torch.int64  # only int32 reaches a kernel as is
    result = packed(*tensors, *[given, sound][order], recipe, dtype)
    assert_same_bits(result, packed(*tensors, *[meant, sound][order], recipe))
    first, *_, end = [meant, sound][side]
    for outside in (slice(first), slice(end, None)):
        assert not result[0][:, :, outside].any() and result[1][:, :, outside].isneginf().all()


@pytest.mark.gpu
def test_a_graph_replays_on_new_offsets(precision):
    """Capturing also proves that the host never waits for the offsets."""
    q, k, v = (x[0].transpose(0, 1) for x in gaussian("cuda", 600, 600))
    offsets = torch.tensor([0, 100, 600], dtype=torch.int32, device="cuda")

    def call():
        return sageattn_varlen(q, k, v, offsets, offsets, 500, 500, precision=precision)

    before = call()
    graph, out = captured(call)
    offsets[1] = 333
    graph.replay()
    assert torch.equal(out, call()) and not torch.equal(out, before)
