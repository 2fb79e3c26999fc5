"""A caller's own pattern equals attention under the expanded mask."""

import math
from unittest import mock

import pytest
import torch

from sageattn import sparse_sageattn
from sageattn._backends.native import sparse as native
from support import cases
from support.oracle import exact

pytestmark = pytest.mark.emulated(count=1)

SIZES = [(128, 64), (64, 128), (128, 128), (64, 64)]


def expanded(blocks, size, q, k):
    mask = blocks.bool().repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
    return mask[..., : q.shape[2], : k.shape[2]]


def pattern(q, k, size, *leading):
    counts = math.ceil(q.shape[2] / size[0]), math.ceil(k.shape[2] / size[1])
    return cases.random_mask(q.device, *leading, *counts)


def check(q, k, v, recipe, blocks, size, attn_mask=None, **options):
    """Also proves that the kernels got the blocks, unless `attn_mask` makes the call dense."""
    keywords = cases.keywords_of(recipe) | options | {"attn_mask": attn_mask, "return_lse": True}
    with mock.patch.object(native, "launch_blocks", wraps=native.launch_blocks) as launch:
        result = sparse_sageattn(q, k, v, block_mask=blocks, **keywords)
    joins = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.shape[-2] == 1)
    launched = [call.args[0].recipe.label for call in launch.call_args_list]
    assert launched == ([recipe] if joins and cases.architecture_of(q) else [])
    mask = expanded(blocks, size, q, k)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        mask = mask & attn_mask if is_bool else attn_mask.where(mask, -math.inf)
    options.pop("block_size", None)
    if recipe != "exact":
        cases.assert_matches_reference(result, q, k, v, recipe, attn_mask=mask, **options)
    cases.assert_close_to_exact(result, q, k, v, recipe, attn_mask=mask, **options)
    assert not result[0][result[1].isneginf()].any()
    return result[0]


@pytest.mark.parametrize(("size", "dim"), list(zip(SIZES, [128, 64, 256, 80], strict=True)))
def test_each_geometry_with_tails(device, recipe, size, dim):
    q, k, v = cases.gaussian(device, 450, 530, dim, batch=2, heads=4, kv_heads=2)
    check(q, k, v, recipe, pattern(q, k, size, 2, 4), size)


@pytest.mark.parametrize("leading", [(), (2,), (3, 1)])
def test_a_mask_broadcasts(device, leading):
    q, k, v = cases.gaussian(device, 300, 400, batch=3)
    check(q, k, v, "fast", pattern(q, k, (64, 64), *leading), (64, 64), block_size=64)


@pytest.mark.parametrize("length", [1024, 1000, 930])
def test_one_pattern_in_both_of_spargeattns_geometries(device, length):
    """At 930 tokens a map that was rounded up to 1024 has an entry too many."""
    q, k, v = cases.gaussian(device, length, length, 64)
    blocks = cases.random_mask(device, 1, 2, 8, 8).to(torch.int8)
    wide = check(q, k, v, "fast", blocks.repeat_interleave(2, 3), (128, 64))
    tall = check(q, k, v, "fast", blocks.repeat_interleave(2, 2), (64, 128))
    assert torch.equal(wide, tall)


@pytest.mark.parametrize("band", [{"is_causal": True}, {"window_size": (200, 30)}])
def test_a_band_holds_inside_blocks(device, precision, band):
    q, k, v = cases.gaussian(device, 500, 500)
    check(q, k, v, precision, pattern(q, k, (128, 64), 2), (128, 64), **band)


@pytest.mark.parametrize("kind", ["keys", "rows", "bias"])
def test_tails_of_an_attn_mask_join_in(device, precision, kind):
    q, k, v = cases.gaussian(device, 200, 333, batch=2)
    mask = cases.random_mask(device, 2, 1, 200 if kind == "rows" else 1, 333)
    mask = mask.to(q.dtype) if kind == "bias" else mask
    check(q, k, v, precision, pattern(q, k, (64, 128), 2), (64, 128), mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.emulated(count=0)  # it is partly of SDPA
def test_auto_keeps_the_mask_where_it_does_not_quantize(device, dtype):
    q, k, v = cases.gaussian(device, 200, 300, dtype=dtype)
    blocks = pattern(q, k, (64, 64), 2)
    *result, density = sparse_sageattn(
        q, k, v, block_mask=blocks, return_lse=True, return_density=True
    )
    cases.assert_exact(result, exact(q, k, v, attn_mask=expanded(blocks, (64, 64), q, k)))
    torch.testing.assert_close(density, blocks.float().mean((1, 2))[None])
