"""The calls that go to torch's SDPA."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from sageattn import attend, explain, quantize, reference, sageattn
from sageattn._core import torch_private
from support.cases import gaussian, relative_l1
from support.oracle import exact

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def check_exact(q, k, v, precision="auto", torch_fuses=True, **options):
    is_sdpa = torch_fuses or not q.is_cuda
    plan = explain(q, k, v, precision=precision, **options)
    assert plan.precision == "exact" and (plan.backend == "sdpa") == is_sdpa
    expected, expected_lse = exact(q, k, v, **options)
    out, lse = sageattn(q, k, v, return_lse=True, precision=precision, **options)
    for each in (out, sageattn(q, k, v, precision=precision, **options)):
        assert each.dtype == q.dtype and each.shape == expected.shape
        assert relative_l1(each, expected) <= max(torch.finfo(q.dtype).eps, 1e-5)
    assert lse.dtype == torch.float32 and lse.is_contiguous()
    torch.testing.assert_close(lse.double(), expected_lse, atol=1e-3 if is_sdpa else 4e-3, rtol=0)


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [36, 40, 80, 160, 256, 384, 512])
def test_head_dims(device, dim, is_causal):
    check_exact(*gaussian(device, 70, 70, dim), is_causal=is_causal)


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dtypes_and_grouped_heads(device, dtype, kv_heads, is_causal):
    q, k, v = gaussian(device, 70, 90, 64, heads=4, kv_heads=kv_heads, dtype=dtype)
    check_exact(q, k, v, "exact", is_causal=is_causal)


def test_three_and_five_dimensions(device):
    tensors = gaussian(device, 70, 90, batch=2, heads=4, kv_heads=2)
    check_exact(*(x[0] for x in tensors), torch_fuses=False)
    check_exact(*(x[None] for x in tensors), torch_fuses=False)


def test_another_head_dim_for_v(device):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in gaussian(device, 70, 90))
    check_exact(q, k, v[..., :64])
    assert sageattn(q, k, v[..., :64]).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("scale", [0, 1e-300, -1e-300, 1e-30, -0.2, 0.2])
def test_any_finite_scale(device, scale, is_causal):
    check_exact(*gaussian(device, 200, 200), sm_scale=scale, is_causal=is_causal)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [36, 64])
@pytest.mark.parametrize(
    "backend",
    [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
    ids=lambda backend: backend.name,
)
def test_lse_from_each_of_torch_s_kernels(backend, dim):
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        for queries in (1, 70):
            tensors = gaussian("cuda", queries, 70, dim, batch=2)
            fuses = dim % 8 == 0 or backend == SDPBackend.FLASH_ATTENTION
            check_exact(*tensors, torch_fuses=fuses, is_causal=queries > 1)


@pytest.mark.parametrize("precision", ["auto", "exact", "fast"])
def test_when_a_host_has_replaced_sdpa(device, precision, monkeypatch):
    q, k, v = gaussian(device, 70, 90)
    expected = sageattn(q, k, v, precision=precision)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *_, **__: pytest.fail("recursed"))
    assert torch.equal(sageattn(q, k, v, precision=precision), expected)
    assert relative_l1(sageattn(q, k, v, return_lse=True, precision=precision)[0], expected) < 0.01


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_auto_keeps_gradients(device, which, return_lse):
    warnings.filterwarnings("ignore", "sageattn leaves")
    length, heads = (4096, 24) if device == "cuda" else (70, 2)
    tensors = gaussian(device, length, length, heads=heads)
    assert explain(*tensors).precision == ("fast" if device == "cuda" else "exact")
    source = tensors[which].requires_grad_()
    assert "gradients" in explain(*tensors).reason

    def gradient(out, lse=None):
        loss = out.double().square().sum() + (lse.square().sum() if return_lse else 0)
        return torch.autograd.grad(loss, source)[0]

    result = sageattn(*tensors, return_lse=return_lse)
    got = gradient(*result) if return_lse else gradient(result)
    assert relative_l1(got[:, :2], gradient(*exact(*(x[:, :2] for x in tensors)))[:, :2]) <= 0.02


@pytest.mark.parametrize("precision", ["fast", "accurate", "exact"])
def test_other_precisions_refuse_gradients(device, precision):
    q, k, v = gaussian(device, 70, 90)
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="requires gradients"),
    ):
        sageattn(q, forward_ad.make_dual(k, k), v, precision=precision)
    with pytest.raises(NotImplementedError, match="requires gradients"):
        sageattn(q, k, v.requires_grad_(), precision=precision)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not sageattn(q, k, v, precision=precision).requires_grad


@pytest.mark.parametrize("precision", ["auto", "fast"])
def test_autocast_casts_as_it_does_for_sdpa(device, precision):
    q, k, v = gaussian(device, 70, 90)
    results = []
    for scope, dtype in (
        (contextlib.nullcontext(), torch.bfloat16),
        (torch.autocast(device, torch.bfloat16), torch.float32),
    ):
        with scope:
            results.append(sageattn(q.to(dtype), k.to(dtype), v, precision=precision))
    assert results[1].dtype == torch.bfloat16 and torch.equal(*results)


@pytest.mark.parametrize("precision", ["auto", "exact"])
def test_dropout_is_torch_s(device, precision):
    q, k, v = gaussian(device, 70, 90)
    torch.manual_seed(0)
    expected = F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    torch.manual_seed(0)
    out, lse = sageattn(q, k, v, return_lse=True, precision=precision, dropout_p=0.5)
    assert torch.equal(out, expected)
    torch.testing.assert_close(lse.double(), exact(q, k, v)[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("return_lse", [False, True])
def test_head_dim_1_in_memory_that_is_also_channels_last(device, return_lse):
    q, k, v = (x.transpose(1, 2).contiguous() for x in gaussian(device, 70, 90, 1, batch=2))
    result = attend(quantize(q, k, v, "NHD", precision="exact"), return_lse=return_lse)
    out = result[0] if return_lse else result
    assert (
        relative_l1(out.transpose(1, 2), exact(*(x.transpose(1, 2) for x in (q, k, v)))[0]) < 0.01
    )


def test_the_efficient_kernel_gets_a_single_kv_head_expanded(monkeypatch):
    """Newer torch chooses it for such a call, and expands the head before it."""

    def efficient(q, k, v, *_, **__):
        assert k.shape[1] == v.shape[1] == q.shape[1]
        return reference.exact(q, k, v)

    monkeypatch.setattr(
        torch_private, "fused_sdp_choice", lambda *_, **__: int(SDPBackend.EFFICIENT_ATTENTION)
    )
    monkeypatch.setattr(torch_private, "efficient_attention", efficient)
    check_exact(*gaussian("cpu", 70, 90, heads=4, kv_heads=1))
