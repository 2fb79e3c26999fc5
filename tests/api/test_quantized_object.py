"""What `quantize` holds and refuses, and the paths on which it keeps copies."""

import pickle
import weakref

import pytest
import torch

from sageattn import attend, quantize, sageattn
from support.cases import assert_exact, assert_same_bits, gaussian, random_mask
from support.oracle import exact


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fast", torch.bfloat16), ("exact", torch.bfloat16), ("auto", torch.float32)],
)
def test_inputs_may_be_overwritten_and_freed(device, precision, dtype):
    fused = torch.stack(gaussian(device, 70, 70, 64, dtype=dtype)).permute(1, 3, 0, 2, 4).clone()
    mask = random_mask(device, 70)
    options = {"attn_mask": mask, "window_size": (30, 100), "precision": precision}
    expected = sageattn(*fused.unbind(2), "NHD", return_lse=True, **options)
    held = quantize(*fused.unbind(2), "NHD", **options)
    fused.fill_(torch.nan), mask.fill_(False)
    storage = weakref.ref(fused.untyped_storage())
    del fused
    assert storage() is None
    result = attend(held, return_lse=True)
    assert_same_bits(result, expected)
    assert result[0].stride() == expected[0].stride()


def test_copies_serve_any_queries(device):
    _, k, v = gaussian(device, 1, 90, 64, dtype=torch.float32)
    options = {"attn_mask": random_mask(device, 4, 1, 90), "window_size": (20, 0)}
    held = quantize(None, k, v, **options)
    assert held.plan.backend == "sdpa"
    for queries in (0, 7, 100):
        q = gaussian(device, queries, 1, 64, heads=4, dtype=torch.float32)[0]
        assert_exact(attend(held, q, return_lse=True), exact(q, k, v, **options))


def test_no_heads(device):
    q, k, v = gaussian(device, 5, 9, heads=0)
    assert attend(quantize(None, k, v), q).shape == q.shape


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


Q, K = zeros(1, 4, 8, 64), zeros(1, 2, 9, 64)


@pytest.mark.parametrize(
    ("q", "options", "error", "message"),
    [
        (Q[0], {}, ValueError, r"q must have 4 dimensions"),
        (zeros(2, 4, 8, 64), {}, ValueError, r"one batch size"),
        (Q, {"query_sample": Q}, TypeError, r"query_sample.*give one"),
        (None, {"query_sample": Q[..., :32]}, ValueError, r"head dim"),
        (None, {"attn_mask": zeros(8, 9)}, ValueError, r"same for every query.*\(8, 9\)"),
        (None, {"attn_mask": zeros(9), "is_causal": True}, ValueError, r"must be bool"),
        (None, {"attn_mask": zeros(10)}, ValueError, r"attn_mask must broadcast"),
    ],
)
def test_bad_quantize(q, options, error, message):
    with pytest.raises(error, match=message):
        quantize(q, K, K, **options)


@pytest.mark.parametrize(
    ("q", "error", "message"),
    [
        (None, TypeError, r"q must be given once"),
        (zeros(2, 4, 8, 64), ValueError, r"one batch size"),
        (zeros(1, 4, 8, 32), ValueError, r"head dim"),
        (zeros(1, 3, 8, 64), ValueError, r"multiple"),
        (zeros(1, 2, 8, 64), ValueError, r"attn_mask must broadcast"),
        (Q.half(), TypeError, r"one dtype"),
        (Q.clone().requires_grad_(), NotImplementedError, r"forward only"),
    ],
)
def test_queries_must_fit(device, q, error, message):
    k, mask = K.to(device), zeros(4, 1, 9).to(device)
    held = quantize(None, k, k, attn_mask=mask, precision="fast")
    with pytest.raises(error, match=message):
        attend(held, None if q is None else q.to(device))


def test_misuse_of_the_object():
    mask = random_mask("cpu", 8, 9)
    held = quantize(Q, K, K, attn_mask=mask)
    with pytest.raises(TypeError, match="q must be given once"):
        attend(held, Q)
    with pytest.raises(TypeError, match="result of quantize; got a Tensor"):
        attend(Q)
    with pytest.raises(TypeError, match="not a stored format"):
        pickle.dumps(held)
    mask.fill_(True)
    with pytest.raises(RuntimeError, match="attn_mask was changed"):
        attend(held)


def test_torch_compile_steps_around_it(device):
    def attention(q, k, v):
        return attend(quantize(None, k * 2, v, precision="fast"), q) + 1

    torch.compiler.reset()
    tensors = gaussian(device, 40, 70, 64)
    compiled = torch.compile(attention, backend="aot_eager")
    assert torch.equal(compiled(*tensors), attention(*tensors))
    with pytest.raises(NotImplementedError, match="plain tensor"):
        torch.vmap(attention)(*(x[None] for x in tensors))
