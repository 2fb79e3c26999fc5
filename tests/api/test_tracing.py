"""torch.compile, torch.export and opcheck."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from sageattn import explain, sageattn
from support.cases import (
    assert_same_bits,
    gaussian,
    gpu_architecture,
    random_mask,
    recipes_of,
    relative_l1,
)
from support.host_calls import nhd
from support.oracle import exact


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dim", [40, 64, 96, 128])
@pytest.mark.parametrize("precision", ["auto", "fast", "accurate"])
def test_one_dynamic_graph_gives_eager_s_values_and_strides(device, precision, dim):
    def attention(q, k, v):
        views = [x.transpose(1, 2) for x in (q, k, v)]
        return sageattn(*views, is_causal=True, return_lse=True, precision=precision)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attention, backend=counter, fullgraph=True, dynamic=True)
    for length in (300, 517, 8000) if device == "cuda" else (300, 517):
        tensors = nhd(gaussian(device, length, length, dim, heads=8, kv_heads=4))
        result, expected = compiled(*tensors), attention(*tensors)
        assert_same_bits(result, expected)
        assert [x.stride() for x in result] == [x.stride() for x in expected]
    assert counter.frame_count == 1


@pytest.mark.parametrize("precision", ["auto", "exact", "fast"])
def test_scale_as_a_dynamic_argument(device, precision):
    compiled = torch.compile(sageattn, fullgraph=True, dynamic=True)
    tensors = nhd(gaussian(device, 100, 130, 64, batch=2, heads=3))
    for scale in (0.1, -0.2):
        options = {"tensor_layout": "NHD", "sm_scale": scale, "precision": precision}
        assert torch.equal(compiled(*tensors, **options), sageattn(*tensors, **options))


@pytest.mark.parametrize("v_dim", [64, 32])
def test_compiled_gradients(device, v_dim):
    q, k, v = nhd(gaussian(device, 100, 130, 64, batch=2, heads=3))
    q.requires_grad_()
    compiled = torch.compile(sageattn, backend="aot_eager", fullgraph=True, dynamic=True)
    outs = [function(q, k, v[..., :v_dim], "NHD") for function in (compiled, sageattn)]
    assert all(out.is_contiguous() for out in outs)
    assert relative_l1(*(torch.autograd.grad(out.square().sum(), q)[0] for out in outs)) < 0.01


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("precision", ["auto", "fast"])
def test_export(device, precision, strict):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return sageattn(q, k, v, "NHD", return_lse=True, precision=precision)

    queries, keys = torch.export.dims("queries", "keys", min=2, max=100_000)
    program = torch.export.export(
        Attention(),
        tuple(nhd(gaussian(device, 100, 130, heads=8))),
        dynamic_shapes=({1: queries}, {1: keys}, {1: keys}),
        strict=strict,
    )
    assert "sageattn._attention" in program.graph_module.code
    length = 8000 if device == "cuda" else 200
    tensors = nhd(gaussian(device, length, length + 1, heads=8))
    assert_same_bits(program.module()(*tensors), Attention()(*tensors))


@pytest.mark.parametrize("with_lse", [False, True])
@pytest.mark.parametrize("precision", ["auto", "exact", "fast", "accurate"])
def test_opcheck(device, precision, with_lse):
    q, k, v = gaussian(device, 100, 130, batch=2, heads=4, kv_heads=2)
    q = torch.stack([q.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2)
    arguments = (q, k, v, True, None, with_lse, precision)
    torch.library.opcheck(torch.ops.sageattn._attention.default, arguments)


def test_opcheck_with_gradients(device):
    tensors = [x.requires_grad_() for x in gaussian(device, 50, 70, dtype=torch.float32)]
    torch.library.opcheck(
        torch.ops.sageattn._attention.default, (*tensors, True, None, True, "auto")
    )


def sdpa_gradient(q, k, v):
    return torch.func.grad(lambda x: exact(x, k, v)[0].square().sum())(q)


@pytest.mark.parametrize("compiled", [False, True])
def test_torch_func_grad(device, compiled):
    q, k, v = gaussian(device, 50, 70)
    gradient = torch.func.grad(lambda x: sageattn(x, k, v).float().square().sum())
    if compiled:
        gradient = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    assert relative_l1(gradient(q), sdpa_gradient(q, k, v)) < 0.02


def exported(precision, q, k, v):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return sageattn(q, k, v, precision=precision)

    return torch.export.export(Attention(), (q.detach(), k, v)).module()


def mapped(precision, q, k, v):
    return torch.vmap(partial(sageattn, precision=precision))


@pytest.mark.parametrize("transform", [exported, mapped])
def test_gradients_that_tracing_did_not_see(device, transform):
    q, k, v = gaussian(device, 50, 70)
    q.requires_grad_()
    transform("auto", q, k, v)(q, k, v).float().square().sum().backward()
    assert relative_l1(q.grad, sdpa_gradient(q, k, v)) < 0.02
    with pytest.raises(NotImplementedError, match="requires gradients"):
        transform("fast", q, k, v)(q, k, v)


def test_vmap(device, precision):
    q, k, v = gaussian(device, 50, 70, batch=2)
    call = partial(sageattn, k=k, v=v, return_lse=True, precision=precision)
    results = torch.vmap(call, in_dims=1)(torch.stack([q, -q], 1))
    assert_same_bits([x[1] for x in results], call(-q))


def test_tensors_without_data():
    with FakeTensorMode():
        fake = torch.empty(2, 3, 500, 64, dtype=torch.float16)
        assert sageattn(fake, fake, fake, precision="fast").shape == fake.shape
    meta = torch.empty(2, 3, 500, 64, dtype=torch.float16, device="meta")
    assert explain(meta, meta, meta).backend == "sdpa"
    assert sageattn(meta, meta, meta, return_lse=True)[1].shape == (2, 3, 500)


def compiled_once(function):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    return torch._dynamo.config.patch(error_on_recompile=True)(compiled)


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fast"}, {"precision": "accurate", "qk_dtype": "fp8"}],
    ids=["auto", "fast", "fp8"],
)
def test_one_graph_for_any_mask_length_and_window(device, options):
    def attention(q, k, v, mask, left):
        keywords = {"softmax_scale": 0.1, "causal": False, "softcap": 0.0, "smooth_k": False}
        return sageattn(
            q, k, v, return_lse=True, attn_mask=mask, window_size=(left, 7), **keywords, **options
        )

    if "qk_dtype" in options and device == "cuda" and "fp8" not in recipes_of(gpu_architecture()):
        pytest.skip("this GPU has no fp8")
    compiled = compiled_once(attention)
    for length, left in ((100, 20), (130, 500)):
        tensors = gaussian(device, length, length + 9, 64, heads=3)
        arguments = *tensors, random_mask(device, length, length + 9), left
        assert_same_bits(compiled(*arguments), attention(*arguments))


def test_compiled_broadcasting(device):
    q, k, v = gaussian(device, 50, 70, 64, batch=2, heads=3)
    compiled = torch.compile(sageattn, backend="aot_eager", fullgraph=True, dynamic=True)
    for tensors in ((q, k[:1], v[0]), (q[0, 0], k[0, 0], v[0, 0])):
        assert torch.equal(compiled(*tensors), sageattn(*tensors))


def test_compiled_gradients_of_a_mask_in_a_window(device):
    def attention(q, k, v, bias):
        return sageattn(q, k, v, attn_mask=bias, window_size=(9, 4))

    compiled = compiled_once(attention)
    for length in (50, 61):
        q, k, v = gaussian(device, length, 70, 64, heads=3, dtype=torch.float32)
        bias = torch.randn(length, 70, device=device, requires_grad=True)
        gradients = [
            torch.autograd.grad(function(q, k, v, bias).square().sum(), bias)[0]
            for function in (compiled, attention)
        ]
        assert relative_l1(*gradients) < 1e-4


def test_compiled_dropout_differs_each_time(device):
    q, k, v = gaussian(device, 50, 70, 64)
    options = {"dropout_p": 0.5, "attn_mask": random_mask(device, 50, 70)}
    compiled = compiled_once(lambda: [sageattn(q, k, v, **options) for _ in range(2)])
    assert not torch.equal(*compiled())


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_mask_and_a_window(device, strict):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return sageattn(q, k, v, attn_mask=mask, window_size=(30, -1), precision="fast")

    def arguments(queries, keys):
        return *gaussian(device, queries, keys, 64), random_mask(device, queries, keys)

    queries, keys = torch.export.dims("queries", "keys", min=2, max=100_000)
    shapes = {2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}
    program = torch.export.export(
        Attention(), arguments(50, 70), dynamic_shapes=shapes, strict=strict
    )
    assert torch.equal(program.module()(*arguments(90, 20)), Attention()(*arguments(90, 20)))


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 1)], ids=str)
def test_vmap_with_a_mask(device, in_dims):
    q, k, v = gaussian(device, 50, 70, 64, batch=3)
    mask = random_mask(device, 50, 70)

    def call(q, mask):
        return sageattn(q, k, v, return_lse=True, attn_mask=mask, precision="fast")

    stacks = [
        x if dim is None else torch.stack([x.flip(-1), x], dim)
        for x, dim in zip((q, mask), in_dims, strict=True)
    ]
    assert_same_bits([x[1] for x in torch.vmap(call, in_dims)(*stacks)], call(q, mask))
