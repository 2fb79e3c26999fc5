"""Masks and windows on the paths that quantize nothing."""

import contextlib
import itertools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from sageattn import explain, sageattn
from sageattn._backends import masked_sdpa
from sageattn._core.masks import Visibility, simplified
from sageattn._core.types import Options
from support.cases import assert_exact, gaussian, random_mask, relative_l1
from support.oracle import exact


def check(q, k, v, **options):
    assert explain(q, k, v, **options).precision == "exact"
    expected = exact(q, k, v, **options)
    out, lse = sageattn(q, k, v, return_lse=True, **options)
    assert out.dtype == q.dtype and lse.dtype == torch.float32 and lse.is_contiguous()
    assert_exact((out, lse), expected)
    assert_exact((sageattn(q, k, v, **options), lse), expected)


def additive(mask, dtype, hidden=-torch.inf):
    bias = torch.randn(mask.shape, generator=torch.Generator().manual_seed(2)) * 3
    return bias.double().to(mask.device).masked_fill(~mask, hidden).to(dtype)


@pytest.fixture(params=["default", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
def each_kernel(request, device):
    if request.param == "default":
        scope = contextlib.nullcontext()
    elif device == "cpu" and request.param != "MATH":
        pytest.skip("a GPU kernel")
    else:
        scope = sdpa_kernel([getattr(SDPBackend, request.param), SDPBackend.MATH], True)
    with scope:
        yield


@pytest.mark.parametrize(
    "shape", [(), (75,), (40, 1), (40, 75), (4, 1, 75), (2, 1, 1, 75), (2, 4, 40, 75)], ids=str
)
def test_each_shape_in_both_layouts(device, shape):
    q, k, v = gaussian(device, 40, 75, 64, batch=2, heads=4, kv_heads=2)
    mask = random_mask(device, *shape)
    check(q, k, v, attn_mask=mask)
    out = sageattn(*(x.transpose(1, 2) for x in (q, k, v)), "NHD", attn_mask=mask)
    assert torch.equal(out.transpose(1, 2), sageattn(q, k, v, attn_mask=mask))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_each_kernel_agrees_on_hard_masks(device, each_kernel, dtype):
    q, k, v = gaussian(device, 40, 331, 64, batch=2, dtype=dtype)
    mask = random_mask(device, 2, 1, 40, 331)
    mask[0, ..., :200] = False  # whole tiles, before any key is seen
    misaligned = torch.cat([mask.new_zeros(1), mask.flatten()])[1:].view(mask.shape)
    for each in (mask, mask[:, :, :1], misaligned, mask.mT.contiguous().mT):
        check(q, k, v, attn_mask=each)
    for hidden in (-torch.inf, -10000, torch.finfo(dtype).min):
        check(q, k, v, attn_mask=additive(mask, dtype, hidden))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "mask_dtype", [torch.float16, torch.float32, torch.float64, torch.float8_e5m2], ids=str
)
def test_a_bias_of_another_dtype_is_not_rounded(device, dtype, mask_dtype):
    q, k, v = gaussian(device, 40, 75, 64, dtype=dtype)
    bias = additive(random_mask(device, 40, 75), torch.float64) + 50
    check(q, k, v, attn_mask=bias.to(mask_dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(40, 75), (75, 40)])
@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("window", [(-1, -1), (0, 0), (9, -1), (-1, 0), (50, 3)], ids=str)
def test_bands_in_chunks(device, monkeypatch, dtype, queries, keys, is_causal, window):
    monkeypatch.setattr(masked_sdpa, "_ENTRIES_AT_ONCE", 17 * keys)
    q, k, v = gaussian(device, queries, keys, 64, dtype=dtype)
    for mask in (None, additive(random_mask(device, queries, keys), dtype)):
        check(q, k, v, attn_mask=mask, is_causal=is_causal, window_size=window)


def test_a_long_window_never_holds_its_whole_mask(monkeypatch):
    sizes, attend_chunk = [], masked_sdpa._run_chunk

    def recorded(kernel, q, k, v, bias, is_additive):
        sizes.append(bias.numel())
        return attend_chunk(kernel, q, k, v, bias, is_additive)

    monkeypatch.setattr(masked_sdpa, "_run_chunk", recorded)
    monkeypatch.setattr(masked_sdpa, "_ENTRIES_AT_ONCE", 100_000)
    sageattn(*gaussian("cpu", 1000, 1000, 8), window_size=(10, 10))
    assert max(sizes) == 100 * 120


def test_simplifying_keeps_the_band_and_drops_idle_limits():
    def band(queries, keys, options):
        return Visibility(queries, keys, *options[:2]).band(slice(None), torch.device("cpu"))

    sizes, sides = (1, 2, 4), range(-1, 5)
    for *shape, is_causal, left, right in itertools.product(sizes, sizes, (0, 1), sides, sides):
        options = Options(bool(is_causal), (left, right))
        simple = simplified(options, *shape)
        assert torch.equal(band(*shape, simple), band(*shape, options))
        assert simple.window == (-1, -1) or not band(*shape, options).all()
    assert simplified(Options(window=(-1, 0)), 9, 9) == Options(is_causal=True)


@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "mask"])
@pytest.mark.parametrize("window", [(-1, -1), (20, 5)], ids=str)
def test_gradients_beside_an_empty_row(device, which, window):
    tensors = gaussian(device, 40, 75, 64, dtype=torch.float32)
    tensors.append(additive(random_mask(device, 40, 75), torch.float32))
    source = tensors[which].requires_grad_()
    options = {"attn_mask": tensors[3], "window_size": window}

    def gradient(out, lse):
        loss = out.square().sum() + lse.masked_fill(lse.isneginf(), 0).square().sum()
        return torch.autograd.grad(loss, source)[0]

    got = gradient(*sageattn(*tensors[:3], return_lse=True, **options))
    assert relative_l1(got, gradient(*exact(*tensors[:3], **options))) < 1e-3
    with pytest.raises(NotImplementedError, match="requires gradients"):
        sageattn(*tensors[:3], precision="exact", **options)


def test_a_nan_in_the_mask_is_shown_and_the_mask_is_not_written(device):
    q, k, v = gaussian(device, 40, 75, 64)
    bias = additive(random_mask(device, 40, 75), q.dtype)
    bias[5, 7] = torch.nan
    before = bias.clone()
    rows = sageattn(q, k, v, attn_mask=bias).isnan().any(-1)
    assert rows[..., 5].all() and rows.sum() == 2
    torch.testing.assert_close(bias, before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_nothing_to_attend(device, queries, keys):
    q, k, v = gaussian(device, queries, keys, 64)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device)
    check(q, k, v, attn_mask=mask, window_size=(1, 1))


@pytest.mark.parametrize("precision", ["auto", "accurate"])
@pytest.mark.parametrize(
    ("make", "options"),
    [(causal_upper_left, {"is_causal": True}), (causal_lower_right, {"window_size": (-1, 0)})],
)
def test_torch_s_causal_bias_objects(device, make, options, precision):
    """They are tensors whose storage is never written."""
    tensors = gaussian(device, 20, 30, 64)
    out = sageattn(*tensors, attn_mask=make(20, 30), precision=precision)
    assert type(out) is torch.Tensor
    assert relative_l1(out, exact(*tensors, **options)[0]) <= 0.02
