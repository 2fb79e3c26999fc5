"""Where our kernels meet the fallback: mending SDPA's rows, taking its place, and giving way."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sageattn import explain, sageattn, scaled_dot_product_attention, sparse_sageattn
from sageattn._backends.native import attention as native
from sageattn._backends.native import sparse as native_sparse
from sageattn._plan import attention as planner
from support.cases import (
    assert_exact,
    assert_same_bits,
    gaussian,
    packed_alone,
    random_mask,
    relative_l1,
)
from support.oracle import exact
from support.witness import kernels_run

pytestmark = [pytest.mark.filterwarnings("ignore:sageattn leaves"), pytest.mark.emulated(kernel="")]


def hard_bias(device, shape, dtype):
    """Its rows take turns, so that every kind occurs whichever dimensions broadcast."""
    lowest, keys = torch.finfo(dtype).min, shape[-1]
    bias = torch.randn(shape, generator=torch.Generator().manual_seed(3))
    rows = bias.view(-1, keys)
    rows[0::6], rows[1::6], rows[2::6], rows[3::6] = -torch.inf, lowest, -torch.inf, lowest
    rows[2::6, 5 : keys // 2] = lowest / 2  # equal weights for some keys
    rows[2::6, -1] = lowest
    rows[3::6, keys - 2] = 0  # a single key, which the first looks miss
    return bias.to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((1, 1, 19, 300), 64), ((2, 4, 1, 300), 160), ((1, 4, 19, 300), 40)], ids=str
)
def test_empty_and_absorbed_rows_are_mended(gpu, shape, dim, dtype):
    q, k, v = gaussian(gpu, 19, 300, dim, batch=2, heads=4, dtype=dtype)
    bias = hard_bias(gpu, shape, dtype)
    for mask in (bias, bias > -100):
        assert explain(q, k, v, attn_mask=mask).backend == "sdpa"
        with kernels_run(gpu) as kernels:
            out, lse = sageattn(q, k, v, attn_mask=mask, return_lse=True)
        assert set(kernels) == {"mend_rows"}
        assert_exact((out, lse), exact(q, k, v, attn_mask=mask))
        assert_exact((sageattn(q, k, v, attn_mask=mask), lse), exact(q, k, v, attn_mask=mask))


def test_mending_changes_no_other_row(gpu):
    q, k, v = gaussian(gpu, 40, 72, 64)
    bias = random_mask(gpu, 1, 1, 40, 72).bfloat16().log()
    out, expected = sageattn(q, k, v, attn_mask=bias), scaled_dot_product_attention(q, k, v, bias)
    expected[:, :, 1] = 0
    assert torch.equal(out, expected)


@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_an_absorbed_row_still_shows_a_nan(gpu, which):
    q, k, v = tensors = gaussian(gpu, 3, 72, 64)
    tensors[which][0, 1, 2, 40] = torch.nan
    bias = torch.full((1, 1, 1, 72), -1e38, dtype=q.dtype, device=gpu)
    assert torch.equal(
        sageattn(q, k, v, attn_mask=bias).isnan(), exact(q, k, v, attn_mask=bias)[0].isnan()
    )


def test_the_mean_of_huge_values_is_finite(gpu):
    q, k, v = gaussian(gpu, 3, 72, 64)
    v.fill_(2.0**127)
    bias = torch.full((1, 1, 1, 72), -1e38, dtype=q.dtype, device=gpu)
    assert torch.equal(sageattn(q, k, v, attn_mask=bias), v[:, :, :3])


@pytest.mark.parametrize("function", [sageattn, scaled_dot_product_attention])
@pytest.mark.parametrize("is_masked", [False, True])
def test_our_kernels_run_where_torch_would_not_fuse(gpu, function, is_masked):
    q, k, v = gaussian(gpu, 40, 75, 64, heads=4, kv_heads=2)
    options = {"attn_mask": random_mask(gpu, 40, 75) if is_masked else None}
    with kernels_run(gpu) as kernels, sdpa_kernel(SDPBackend.MATH):
        assert "no fused kernel" in explain(q, k, v, **options).reason
        out = function(q, k, v, enable_gqa=True, **options)
    assert "attend_exact_bfloat16" in kernels
    assert relative_l1(out, exact(q, k, v, **options)[0]) < 0.004
    assert explain(q, k, v).backend == "sdpa"


def refuse_scratch(monkeypatch, fits):
    scratch_for = native.scratch_for

    def refusing(variant, q, *arguments, **options):
        if not fits(q):
            raise torch.OutOfMemoryError("planted")
        return scratch_for(variant, q, *arguments, **options)

    for module in (native, native_sparse):
        monkeypatch.setattr(module, "scratch_for", refusing)


def test_with_little_memory_heads_run_in_turn_with_the_same_bits(gpu, auto_quantizes, monkeypatch):
    q, k, v = gaussian(gpu, 40, 75, 64, heads=4, kv_heads=2)
    options = {"attn_mask": random_mask(gpu, 1, 4, 1, 75), "return_lse": True}
    assert explain(q, k, v, **options).qk_dtype
    expected = sageattn(q, k, v, **options)
    refuse_scratch(monkeypatch, lambda q: q.shape[1] <= 2)
    assert_same_bits(sageattn(q, k, v, **options), expected)


def test_with_little_memory_the_switch_stays_sparse(gpu, auto_quantizes, monkeypatch):
    monkeypatch.setenv("SAGEATTN_SPARSE", "0.5")
    for name in ("_REGROUPING_QUERIES", "_REGROUPING_KEYS"):
        monkeypatch.setattr(planner, name, 128)
    q, k, v = gaussian(gpu, 130, 700, 64, heads=4, kv_heads=2)
    options = {"attn_mask": random_mask(gpu, 1, 700), "return_lse": True}
    assert explain(q, k, v, **options).is_sparse
    expected = sageattn(q, k, v, **options)
    refuse_scratch(monkeypatch, lambda q: q.shape[1] <= 2)
    assert_same_bits(sageattn(q, k, v, **options), expected)


def sparse(q, k, v, **options):
    return sparse_sageattn(q, k, v, topk=0.5, **options)


@pytest.mark.parametrize("function", [sageattn, scaled_dot_product_attention, packed_alone, sparse])
@pytest.mark.emulated(kernel=None)
def test_with_no_scratch_auto_gives_way_to_sdpa(gpu, auto_quantizes, monkeypatch, function):
    q, k, v = gaussian(gpu, 40, 4096, 64)
    assert explain(q, k, v).qk_dtype
    refuse_scratch(monkeypatch, lambda _: False)
    assert relative_l1(function(q, k, v), exact(q, k, v)[0]) < 0.004
    if function is not scaled_dot_product_attention:
        with pytest.raises(torch.OutOfMemoryError):
            function(q, k, v, precision="fast")
