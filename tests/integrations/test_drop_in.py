"""sageattn.scaled_dot_product_attention and patch_sdpa."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from sageattn import patch_sdpa, scaled_dot_product_attention
from support.cases import gaussian, random_mask, relative_l1
from support.oracle import exact
from support.tracing import compile_whole

TORCH_SDPA = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def leaves_no_patch():
    yield
    assert F.scaled_dot_product_attention is TORCH_SDPA


def test_signature_is_torch_s():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    ours = inspect.signature(scaled_dot_product_attention).parameters.values()
    assert [(p.name, p.kind is p.KEYWORD_ONLY, p.default) for p in ours] == [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect._empty)
        for a in schema.arguments
    ]


CALLS = {
    "plain": lambda q, k, v, m: ((q, k, v), {}),
    "by name": lambda q, k, v, m: ((), {"query": q, "key": k, "value": v, "scale": 0.3}),
    "causal": lambda q, k, v, m: ((q, k, v, None, 0.0, True), {}),
    "dropout": lambda q, k, v, m: ((q, k, v, None, 0.5), {}),
    "mask": lambda q, k, v, m: ((q, k, v, m), {}),
    "mask and causal": lambda q, k, v, m: ((q, k, v, m, 0.0, True), {}),
    "2-D": lambda q, k, v, m: ((q[0, 0], k[0, 0], v[0, 0]), {}),
    "3-D": lambda q, k, v, m: ((q[:, 0], k[:, 0], v[:, 0], m), {}),
    "5-D": lambda q, k, v, m: ((q[None], k[None], v[None]), {}),
    "broadcast": lambda q, k, v, m: ((q, k[:1, :1], v[:1, :1]), {}),
    "groups": lambda q, k, v, m: ((q, k[:, :2], v[:, :2]), {"enable_gqa": True}),
    "float32": lambda q, k, v, m: ((q.float(), k.float(), v.float(), m), {}),
    "narrow v": lambda q, k, v, m: ((q, k, v[..., :32]), {}),
    "tensor scale": lambda q, k, v, m: ((q, k, v), {"scale": torch.tensor(0.3)}),
    "unasked groups": lambda q, k, v, m: ((q, k[:, :2], v[:, :2]), {}),
    "groups in 2-D": lambda q, k, v, m: ((q[0, 0], k[0, 0], v[0, 0]), {"enable_gqa": True}),
    "two dtypes": lambda q, k, v, m: ((q, k.float(), v), {}),
    "int mask": lambda q, k, v, m: ((q, k, v, m.int()), {}),
    "float64 mask": lambda q, k, v, m: ((q, k, v, m.double()), {}),
    "short mask": lambda q, k, v, m: ((q, k, v, m[:, :5]), {}),
    "no tensor": lambda q, k, v, m: ((q, None, v), {}),
    "bad flag": lambda q, k, v, m: ((q, k, v, None, 0.0, "yes"), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_does_as_torch_does(device, name):
    tensors = gaussian(device, 40, 80, 64, batch=2, heads=4)
    arguments, keywords = CALLS[name](*tensors, random_mask(device, 80).expand(40, 80))

    def outcome(function):
        torch.manual_seed(0)
        try:
            return function(*arguments, **keywords)
        except (RuntimeError, TypeError, IndexError) as error:
            return repr(error)

    got, expected = outcome(scaled_dot_product_attention), outcome(TORCH_SDPA)
    if isinstance(expected, str):
        assert got == expected
    else:
        torch.testing.assert_close(got, expected, atol=0.02, rtol=0)
        assert got.is_contiguous() or not expected.is_contiguous()


def test_gradients_under_autocast(device):
    q, k, v = gaussian(device, 40, 80, 64, dtype=torch.float32)
    bias = torch.randn(40, 80, device=device)
    gradients = []
    for function in (scaled_dot_product_attention, TORCH_SDPA):
        with torch.autocast(device, torch.bfloat16):
            out = function(q.requires_grad_(), k, v, bias)
        assert out.dtype == torch.bfloat16
        gradients += torch.autograd.grad(out.square().sum(), q)
    assert relative_l1(*gradients) < 0.01


def test_nested_tensors_are_torch_s():
    q, k, _ = gaussian("cpu", 40, 80, 64, dtype=torch.float32)
    nested = torch.nested.nested_tensor([q[0], k[0]])
    outs = [f(nested, nested, nested).unbind() for f in (scaled_dot_product_attention, TORCH_SDPA)]
    torch.testing.assert_close(*outs, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("bias", "options"),
    [(causal_upper_left, {"is_causal": True}), (causal_lower_right, {"window_size": (-1, 0)})],
)
def test_torch_s_causal_bias_under_the_patch(device, bias, options):
    q, k, v = gaussian(device, 40, 80, 64)
    with patch_sdpa():
        out = F.scaled_dot_product_attention(q, k, v, bias(40, 80))
    assert relative_l1(out, exact(q, k, v, **options)[0]) < 0.01


def test_patches_nest_and_end_in_any_order():
    with pytest.raises(KeyError), patch_sdpa() as outer:
        assert F.scaled_dot_product_attention is scaled_dot_product_attention
        with patch_sdpa():
            assert F.scaled_dot_product_attention is scaled_dot_product_attention
        assert F.scaled_dot_product_attention is scaled_dot_product_attention
        with patch_sdpa(precision="accurate"):
            inner = F.scaled_dot_product_attention
            outer.restore()
            assert F.scaled_dot_product_attention is inner is not scaled_dot_product_attention
        assert F.scaled_dot_product_attention is TORCH_SDPA
        raise KeyError


def test_a_host_s_own_patch_is_restored_and_never_called(monkeypatch):
    def host(*_, **__):
        pytest.fail("recursed")

    q, k, v = gaussian("cpu", 40, 80, 64)
    with monkeypatch.context() as scope:
        scope.setattr(F, "scaled_dot_product_attention", host)
        with patch_sdpa():
            assert torch.equal(F.scaled_dot_product_attention(q, k, v), TORCH_SDPA(q, k, v))
        assert F.scaled_dot_product_attention is host


def test_a_bad_precision_patches_nothing():
    with pytest.raises(ValueError, match=r"precision.*accurate.*'best'"):
        patch_sdpa(precision="best")


@pytest.mark.parametrize("name", ["plain", "mask", "groups", "broadcast", "float32"])
def test_the_patch_compiles_whole(device, name):
    def call(*tensors):
        arguments, keywords = CALLS[name](*tensors)
        return F.scaled_dot_product_attention(*arguments, **keywords)

    tensors = *gaussian(device, 40, 80, 64, batch=2, heads=4), random_mask(device, 40, 80)
    compiled = compile_whole(call, dynamic=True)
    with patch_sdpa(precision="accurate"):
        torch.testing.assert_close(compiled(*tensors), call(*tensors), equal_nan=True)


def test_torchscript_still_compiles_under_the_patch():
    attention, x = torch.nn.MultiheadAttention(16, 2).eval(), torch.randn(5, 1, 16)
    expected, _ = attention(x, x, x, need_weights=False)
    with patch_sdpa():
        out, _ = torch.jit.script(attention)(x, x, x, need_weights=False)
    torch.testing.assert_close(out, expected)
