"""The arguments of sageattn_varlen, its unquantized paths, and tracing it."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from sageattn import sageattn_varlen
from support.cases import assert_exact, assert_same_bits, gaussian, relative_l1
from support.oracle import exact
from support.tracing import check_op, compile_whole

# Offsets of 60 queries and 90 keys as given, then as they count.
OFFSETS = {
    "whole": ([0, 25, 60], [0, 50, 90]) * 2,
    "empty segments": ([0, 25, 25, 40, 60], [0, 10, 50, 50, 90]) * 2,
    "margins": ([7, 30, 50], [3, 40, 80]) * 2,
    "no segment": ([0], [0]) * 2,
    "malformed": ([-5, 30, 10, 2**32 + 1], [0, 2**32, 5, 7], [0, 30, 30, 60], [0, 90, 90, 90]),
}
BANDS = [{}, {"is_causal": True}, {"window_size": (6, 2)}]


def packed(device, dtype=None, queries=60):
    tensors = gaussian(device, queries, 90, 64, heads=4, kv_heads=2, dtype=dtype)
    return [x[0].transpose(0, 1).contiguous() for x in tensors]


def call(q, k, v, q_offsets, k_offsets, **options):
    offsets = (torch.as_tensor(each, device=q.device) for each in (q_offsets, k_offsets))
    return sageattn_varlen(q, k, v, *offsets, 1, 1, return_lse=True, **options)


def by_segment(q, k, v, q_offsets, k_offsets, **options):
    """(output, LSE), both with tokens first."""
    out = torch.zeros_like(q, dtype=torch.float64)
    lse = out.new_full(q.shape[:2], -torch.inf)
    for rows, keys in zip(*map(itertools.pairwise, (q_offsets, k_offsets)), strict=True):
        parts = q[slice(*rows)], k[slice(*keys)], v[slice(*keys)]
        results = exact(*(x.transpose(0, 1) for x in parts), **options)
        out[slice(*rows)], lse[slice(*rows)] = (x.transpose(0, 1) for x in results)
    return out, lse


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("options", BANDS, ids=str)
@pytest.mark.parametrize("name", OFFSETS)
def test_each_segment_is_attention(device, dtype, options, name):
    tensors = packed(device, dtype)
    out, lse = call(*tensors, *OFFSETS[name][:2], **options)
    assert out.is_contiguous() and lse.is_contiguous()
    assert_exact((out, lse.T), by_segment(*tensors, *OFFSETS[name][2:], **options))


def test_other_spellings(device):
    tensors, offsets = packed(device), [torch.tensor(each) for each in OFFSETS["whole"][:2]]
    expected = call(*tensors, *offsets, sm_scale=0.3, window_size=(9, 0))[0]
    keywords = {"softmax_scale": 0.3, "causal": True, "window_size": (9, 5), "dropout_p": 0.0}
    strided = (each.int().to(device).repeat_interleave(2)[::2] for each in offsets)
    for given in (offsets, strided):
        out = sageattn_varlen(*tensors, *given, torch.tensor(1), None, **keywords)
        assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 60, 4, 64)}, ValueError, r"\(tokens, heads, head_dim\)"),
        ({"q": torch.zeros(60, 1, 64)}, ValueError, r"heads, at most q's"),
        ({"v": torch.zeros(80, 2, 64)}, ValueError, r"same length"),
        ({"cu_seqlens_q": [0, 60]}, TypeError, r"cu_seqlens_q.*Tensor.*list"),
        ({"cu_seqlens_k": torch.zeros(2)}, TypeError, r"cu_seqlens_k.*int32.*float32"),
        ({"cu_seqlens_k": torch.tensor([[0, 90]])}, ValueError, r"cu_seqlens_k.*1-D"),
        ({"cu_seqlens_k": torch.tensor([0, 9, 90])}, ValueError, r"same length; got 2 and 3"),
        ({"max_seqlen_k": True}, TypeError, r"max_seqlen_k.*integer.*bool"),
        ({"attn_mask": torch.ones(90)}, NotImplementedError, r"attn_mask"),
        ({"precision": "fast"}, NotImplementedError, r"float16 or bfloat16"),
    ],
)
def test_bad_call(change, error, message):
    good = dict(zip("qkv", packed("cpu", torch.float32), strict=True))
    good |= {"cu_seqlens_q": torch.tensor([0, 60]), "cu_seqlens_k": torch.tensor([0, 90])}
    with pytest.raises(error, match=message):
        sageattn_varlen(**good | {"max_seqlen_q": 60, "max_seqlen_k": 90} | change)


@pytest.mark.parametrize("options", BANDS, ids=str)
@pytest.mark.parametrize("name", ["empty segments", "margins", "malformed"])
def test_gradients_eager_and_traced(device, options, name):
    q, k, v = packed(device, torch.float32)

    def loss(function, offsets, k):
        out, lse = function(q, k, v, *offsets, **options)
        return out.square().sum() + lse.masked_fill(lse.isneginf(), 0).square().sum()

    expected = torch.func.grad(loss, 2)(by_segment, OFFSETS[name][2:], k)
    assert relative_l1(torch.func.grad(loss, 2)(call, OFFSETS[name][:2], k), expected) < 1e-3
    loss(call, OFFSETS[name][:2], k.requires_grad_()).backward()
    assert relative_l1(k.grad, expected) < 1e-3


@pytest.mark.parametrize("precision", ["auto", "fast"])
def test_one_graph_for_any_batch(device, precision):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = compile_whole(call, backend=counter, dynamic=True)
    for queries, name in ((60, "empty segments"), (71, "whole")):
        offsets = [torch.tensor(each, device=device) for each in OFFSETS[name][:2]]
        arguments, options = (*packed(device, queries=queries), *offsets), {"precision": precision}
        assert_same_bits(compiled(*arguments, **options), call(*arguments, **options))
    assert counter.frame_count == 1
    op = torch.ops.sageattn._packed_attention
    check_op(op, *arguments, True, None, True, precision)


def test_vmap(device):
    (q, k, v), offsets = packed(device), OFFSETS["whole"][:2]
    results = torch.vmap(lambda x: call(x, k, v, *offsets))(torch.stack([q, -q]))
    assert_same_bits([x[1] for x in results], call(-q, k, v, *offsets))


def test_a_paged_cache_is_refused_as_a_missing_feature_and_not_for_its_shape():
    q, pages = torch.zeros(5, 2, 64), torch.zeros(3, 16, 2, 64)
    offsets, table = torch.tensor([0, 5]), torch.zeros(1, 1, dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="block_table"):
        sageattn_varlen(q, pages, pages, offsets, offsets, 5, 5, block_table=table)
