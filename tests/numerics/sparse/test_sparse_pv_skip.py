"""pv_threshold leaves out the blocks that SpargeAttn's PV skip does, and no others."""

import math

import pytest
import torch

from sageattn import sparse_sageattn
from sageattn._core.recipes import TILE
from support import cases
from support.sparse_cases import DEPTHS, LATE_AND_DEEP, stepped

pytestmark = pytest.mark.emulated(count=1)


def attend(q, k, v, recipe, pv_threshold, **options):
    blocks = torch.ones(-(-q.shape[2] // 128), -(-k.shape[2] // 128), dtype=bool, device=q.device)
    options |= cases.keywords_of(recipe) | {"return_lse": True}
    return sparse_sageattn(q, k, v, block_mask=blocks, pv_threshold=pv_threshold, **options)


def without(tiles, k):
    of_key = torch.arange(k.shape[2], device=k.device) // TILE
    return ~torch.isin(of_key, torch.tensor(tiles, device=k.device))


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_faint_tiles_and_tails_join_neither_sum(gpu, recipe, dim):
    q, k, v = stepped(gpu, dim, keys=len(DEPTHS) * TILE - 28)
    result = attend(q, k, v, recipe, 3)
    is_skipped = (result[0][..., : len(DEPTHS)] == 0).flatten(0, 2)
    expected = [] if recipe == "exact" else LATE_AND_DEEP
    assert is_skipped.eq(is_skipped[0]).all()
    assert is_skipped[0].nonzero().flatten().tolist() == expected
    cases.assert_close_to_exact(result, q, k, v, recipe, attn_mask=without(expected, k))


def test_each_head_has_its_threshold(gpu, precision):
    q, k, v = stepped(gpu, 128)
    plain = attend(q, k, v, precision, None)[0]
    assert plain[..., : len(DEPTHS)].all()
    for thresholds in ([3, 7], torch.tensor([3, math.inf]), torch.tensor([3, math.nan])):
        given = thresholds.to(gpu) if isinstance(thresholds, torch.Tensor) else thresholds
        out = attend(q, k, v, precision, given)[0]
        assert not out[:, 0, :, LATE_AND_DEEP].any() and torch.equal(out[:, 1], plain[:, 1])


def test_one_query_that_needs_a_tile_keeps_it(gpu, precision):
    q, k, v = stepped(gpu, 128)
    q[:, :, 77, 0] *= -1
    out = attend(q, k, v, precision, 3)[0]
    assert out[:, :, 77, LATE_AND_DEEP].all() and not out[:, :, 256:, LATE_AND_DEEP].any()


@pytest.mark.parametrize("last_keys", [1, 100])
def test_a_nan_in_a_ragged_tile_is_never_faint(gpu, recipe, last_keys):
    q, k, v = stepped(gpu, 64, [0, 5, 5], keys=2 * TILE + last_keys)
    k[:, 0, -1, 0] = math.nan
    out = attend(q, k, v, recipe, 3)[0]
    assert out[:, 0].isnan().all() and out[:, 1].isfinite().all()


def test_a_causal_call_skips_its_faint_diagonal(gpu, precision):
    q, k, v = stepped(gpu, 128, [0, 5, 5])
    result = attend(q, k, v, precision, 3, is_causal=True)
    mask = without([1, 2], k)
    assert not result[0][..., 1:].any()
    cases.assert_close_to_exact(result, q, k, v, precision, attn_mask=mask, is_causal=True)


@pytest.mark.parametrize(
    ("threshold", "error", "message"),
    [
        (-1, ValueError, "must not be negative"),
        (math.nan, ValueError, "must be finite"),
        ([1, 2, 3], ValueError, "each of 2 heads"),
        ("3", TypeError, "must be a number"),
    ],
)
def test_bad_thresholds(threshold, error, message):
    with pytest.raises(error, match=f"pv_threshold.*{message}"):
        attend(*stepped("cpu", 64), "fast", threshold)


def test_it_needs_a_block_mask():
    with pytest.raises(TypeError, match="go with a block_mask"):
        sparse_sageattn(*stepped("cpu", 64), topk=0.5, pv_threshold=3)
