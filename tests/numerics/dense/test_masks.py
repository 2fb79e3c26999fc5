"""attn_mask in every spelling, shape and dtype."""

import itertools

import pytest
import torch

from support.bounds import RELATIVE_L1
from support.cases import (
    architecture_of,
    assert_close_to_exact,
    assert_same_bits,
    attend,
    check,
    gaussian,
    relative_l1,
)
from support.oracle import exact

pytestmark = [pytest.mark.thinned_on_cpu, pytest.mark.emulated]

HIDDEN = {"-inf": -torch.inf, "-10000": -10000, "-max": torch.finfo(torch.bfloat16).min}
SPELLINGS = ["bool", *HIDDEN]


def spelled(visible, spelling):
    if spelling == "bool":
        return visible
    return torch.zeros_like(visible, dtype=torch.bfloat16).masked_fill(~visible, HIDDEN[spelling])


def uniform(device, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1)).to(device)


def between(device, keys, first, end):
    key = torch.arange(keys, device=device)
    return (first <= key) & (key < end)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("hidden", [(1080, 1280), (0, 200), (40, 600)], ids=str)
@pytest.mark.emulated(count=1)
def test_key_padding(device, recipe, hidden, spelling):
    q, k, v = gaussian(device, 1280 if device == "cuda" else 100, 1280, batch=2, heads=4)
    visible = torch.stack([~between(device, 1280, *hidden), ~between(device, 1280, 7, 8)])
    v.masked_fill_(~visible[:, None, :, None], 100)
    check(q, k, v, recipe, attn_mask=spelled(visible[:, None, None], spelling))


@pytest.mark.parametrize("garbage", [3e38, torch.nan])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("rows", [1, 300], ids=["one row", "matrix"])
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
def test_padding_has_no_effect_whatever_it_holds(
    device, recipe, is_causal, rows, spelling, garbage
):
    q, k, v = gaussian(device, 300, 1000, heads=4, kv_heads=2)
    if recipe == "exact" and not architecture_of(q):
        pytest.skip("there it is SDPA's arithmetic, in which 0 * NaN is NaN")
    expected = attend(q, k[:, :, :77], v[:, :, :77], recipe, is_causal=is_causal)
    k[:, :, 77:], v[:, :, 77:] = garbage, garbage
    mask = spelled(between(device, 1000, 0, 77).repeat(rows, 1), spelling)
    assert_same_bits(attend(q, k, v, recipe, is_causal=is_causal, attn_mask=mask), expected)


def test_a_key_that_one_query_of_one_head_sees_is_not_padding(device, recipe):
    q, k, v = gaussian(device, 300, 500, heads=4, kv_heads=2)
    mask = between(device, 500, 0, 200).repeat(4, 300, 1)
    mask[3, 299] = between(device, 500, 499, 500)
    out = check(q, k, v, recipe, attn_mask=mask)
    assert relative_l1(out[0, 3, 299], v[0, 1, 499]) <= RELATIVE_L1[recipe]


@pytest.mark.parametrize("additive", [False, True], ids=["bool", "bias"])
@pytest.mark.parametrize("shape", [*itertools.product([1, 2], [1, 4], [1, 203], [1, 333])], ids=str)
def test_tails_of_every_broadcast(device, recipe, shape, additive):
    tensors = gaussian(device, 203, 333, 64, batch=2, heads=4, kv_heads=2)
    noise = uniform(device, *shape)
    check(*tensors, recipe, attn_mask=noise * 4 if additive else noise < 0.8)


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.bfloat16, torch.float32])
def test_tails_of_random_masks(device, recipe, dtype, dim, is_causal):
    noise = uniform(device, 450, 601)
    mask = noise < 0.5 if dtype == torch.bool else (noise * -8).where(noise < 0.5, -torch.inf)
    check(*gaussian(device, 450, 601, dim), recipe, attn_mask=mask.to(dtype), is_causal=is_causal)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn])
def test_other_float_dtypes(device, precision, dtype):
    tensors, mask = gaussian(device, 100, 300), uniform(device, 100, 300).to(dtype)
    expected = attend(*tensors, precision, attn_mask=mask.float())
    assert_same_bits(attend(*tensors, precision, attn_mask=mask), expected)


@pytest.mark.parametrize("additive", [False, True], ids=["bool", "bias"])
def test_tails_of_views_of_masks(device, precision, additive):
    tensors, noise = gaussian(device, 100, 300), uniform(device, 1, 2, 100, 300)
    mask = noise.half() if additive else noise < 0.5
    expected = attend(*tensors, precision, attn_mask=mask)
    framed = torch.nn.functional.pad(mask, (3, 2, 1, 1))[..., 1:-1, 3:-2]
    for view in (framed, mask.mT.contiguous().mT, mask[0]):
        assert_same_bits(attend(*tensors, precision, attn_mask=view), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 4, 1), (1, 1, 450), (2, 4, 450)], ids=str)
@pytest.mark.emulated(count=0)
def test_aligned_biases_have_the_bits_of_float32_ones(gpu, shape, dim, dtype):
    """Hopper copies the first kind through its ring, and reads the second where it lies."""
    tensors = gaussian(gpu, 450, 1000, dim, batch=2, heads=4, kv_heads=2)
    mask = (uniform(gpu, *shape, 1000) * 6 - 50).to(dtype)
    mask[..., 256:512], mask[..., 700:710] = -44, -torch.inf
    expected = attend(*tensors, "fast", attn_mask=mask.float())
    assert_same_bits(attend(*tensors, "fast", attn_mask=mask), expected)
    check(*tensors, "fast", attn_mask=mask)


@pytest.mark.parametrize("block", [64, 100, 128])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.emulated(count=1)
def test_most_blocks_hidden(gpu, recipe, dim, block):
    """Whole stripes see nothing, and others must skip more tiles than a warp has lanes."""
    blocks = uniform(gpu, 2, 8, 150) < 0.02
    blocks[:, 1:5] = False
    mask = blocks.repeat_interleave(block, 1).repeat_interleave(block, 2)[:, :500, :9000]
    check(*gaussian(gpu, 500, 9000, dim), recipe, attn_mask=mask)


@pytest.mark.parametrize("spelling", ["bool", "-inf"])
def test_padded_rows_give_zeros(device, recipe, spelling):
    q, k, v = gaussian(device, 700, 700)
    valid = between(device, 700, 0, 431)
    out = check(q, k, v, recipe, attn_mask=spelled(valid[:, None] & valid, spelling))
    assert not out[:, :, 431:].any()
    q[:, :, 431:] = torch.nan
    out, lse = attend(q, k, v, recipe, attn_mask=spelled(valid[:, None] & valid, spelling))
    assert not out[:, :, 431:].any() and lse[:, :, 431:].isneginf().all()


def test_nothing_visible(device, recipe):
    mask = torch.zeros(1, 300, dtype=torch.bool, device=device)
    out, lse = attend(*gaussian(device, 100, 300), recipe, attn_mask=mask)
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("spelling", ["-10000", "-max"])
@pytest.mark.parametrize("is_causal", [False, True], ids=["matrix", "causal"])
def test_a_row_of_finite_biases_is_not_empty(device, recipe, is_causal, spelling):
    """As in SDPA, -10000 everywhere changes nothing, and -max swallows the scores."""
    q, k, v = gaussian(device, 300, 300)
    valid = between(device, 300, 140, 300)
    mask = spelled(valid if is_causal else valid[:, None] & valid, spelling)
    options = {"attn_mask": mask, "is_causal": is_causal}
    out, lse = attend(q, k, v, recipe, **options)
    assert_close_to_exact((out, lse), q, k, v, recipe, **options)
    unmasked, _ = exact(q * (spelling == "-10000"), k, v, is_causal)
    assert relative_l1(out[:, :, :140], unmasked[:, :, :140]) <= RELATIVE_L1[recipe]


@pytest.mark.parametrize("slope", [0.01, 1, 30])
def test_alibi(device, recipe, slope):
    position = torch.arange(700, device=device)
    mask = -slope * (position[:, None] - position).abs().float()
    tensors = gaussian(device, 700, 700)
    assert_close_to_exact(
        attend(*tensors, recipe, attn_mask=mask), *tensors, recipe, attn_mask=mask
    )


def test_biased_tiles_among_plain_ones(device, recipe):
    tensors, mask = gaussian(device, 400, 1500), torch.zeros(400, 1500, device=device)
    mask[:, 300:400], mask[100:200, 1400:], mask[399, 0] = -1, -2, 5
    assert_close_to_exact(
        attend(*tensors, recipe, attn_mask=mask), *tensors, recipe, attn_mask=mask
    )


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_in_a_bias_is_shown_in_its_row(device, recipe, poison):
    mask = torch.zeros(200, 400, device=device)
    mask[77, 333] = poison
    out, _ = attend(*gaussian(device, 200, 400), recipe, attn_mask=mask)
    assert torch.equal(out.isnan(), between(device, 200, 77, 78)[:, None].expand_as(out))


@pytest.mark.gpu
@pytest.mark.parametrize("spelling", ["bool", "-inf"])
def test_more_than_2_to_the_31_entries(precision, spelling):
    length, valid_length = 50345, 50001
    q, k, v = gaussian("cuda", length, length, 64, heads=1)
    valid = between("cuda", length, 0, valid_length)
    mask = spelled(valid, spelling).repeat(length, 1)
    mask[valid_length:] = spelled(valid & False, spelling)
    last = slice(valid_length - 100, valid_length + 100)
    mask[last, 100:] = spelled(valid[100:] & False, spelling)
    out, lse = attend(q, k, v, precision, attn_mask=mask)
    for rows in (slice(100), last):
        result = out[:, :, rows], lse[:, :, rows]
        assert_close_to_exact(result, q[:, :, rows], k, v, precision, attn_mask=mask[rows])
    assert not out[:, :, valid_length:].any()
    del mask
    torch.cuda.empty_cache()  # other test processes may share the GPU
