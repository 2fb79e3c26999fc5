"""`sparse_sageattn` as a function: its errors, fallbacks, layouts and tracing."""

import math

import pytest
import torch

from sageattn import sageattn, sparse_sageattn
from sageattn._backends import sparse as sparse_backend
from sageattn._ops.sparse import Sparsity
from support import cases
from support.sparse_cases import clustered
from support.tracing import captured, check_op, compile_whole, without_waiting

X = torch.zeros(1, 2, 512, 64, dtype=torch.bfloat16)
BLOCKS = torch.ones(4, 8, dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"topk": 32}, ValueError, "topk must be between 0 and 1"),
        ({"cdf": math.nan}, ValueError, "cdf must be finite"),
        ({"topk": True}, TypeError, "topk must be a number"),
        ({"topk": [0.5] * 3}, ValueError, "each of 2 heads"),
        ({"cdf": [0.5, -1]}, ValueError, "between 0 and 1"),
        ({"topk": torch.ones(3)}, ValueError, "1 or 2 entries"),
        ({"topk": torch.ones(2, dtype=torch.int32)}, TypeError, "floating point"),
        ({"topk": torch.ones(2, device="meta")}, ValueError, "q's device"),
        ({"max_error": 2}, ValueError, "max_error must be between 0 and 1"),
        ({"plan": True}, TypeError, "plan must come from"),
        ({"block_mask": BLOCKS, "return_plan": True}, TypeError, "none of topk"),
        ({"regroup": 1}, TypeError, "regroup must be"),
        ({"regroup": True, "is_causal": True}, ValueError, "regrouped with is_causal"),
        ({"regroup": True, "causal": True}, ValueError, "regrouped with is_causal"),
        ({"return_order": True, "window_size": (5, 5)}, ValueError, "a window"),
        ({"regroup": True, "attn_mask": torch.ones(512, 512)}, ValueError, "between queries"),
        ({"regroup": True, "block_mask": BLOCKS}, ValueError, "a block_mask"),
        ({"return_order": True, "precision": "exact"}, ValueError, "no order to return"),
        ({"exact_keys": (0, 5)}, TypeError, "list of integer pairs"),
        ({"exact_keys": [(0, 513)]}, ValueError, "stop <= 512"),
        ({"exact_queries": [(-5, 512)]}, ValueError, "0 <= start"),
        ({"block_size": 64}, TypeError, "none was given"),
        ({"block_mask": BLOCKS, "topk": 0.5}, TypeError, "none of topk"),
        ({"block_mask": BLOCKS.float()}, TypeError, "bool or integer"),
        ({"block_mask": BLOCKS[:3]}, ValueError, r"\(4, 8\) for block_size=\(128, 64\).*\(3, 8\)"),
        ({"block_mask": BLOCKS.expand(3, 4, 8)}, ValueError, r"broadcast to \(1, 2\)"),
        ({"block_mask": BLOCKS, "block_size": (64, 128)}, ValueError, r"end in \(8, 4\)"),
        ({"block_mask": BLOCKS, "block_size": 32}, ValueError, "block_size must be one of"),
        ({"return_density": 1}, TypeError, "True or False"),
        ({"top_k": 0.5}, TypeError, "unexpected keyword"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        sparse_sageattn(X, X, X, **options)


def test_bad_tensors_and_an_order_of_another_shape():
    with pytest.raises(ValueError, match="4-D"):
        sparse_sageattn(X[0], X[0], X[0])
    with pytest.raises(NotImplementedError, match="float16 or bfloat16"):
        sparse_sageattn(X.float(), X.float(), X.float(), precision="fast")
    _, order = sparse_sageattn(X, X, X, return_order=True)
    with pytest.raises(ValueError, match=r"for k with .* \(1, 2, 512\).*got \(1, 2, 500\)"):
        sparse_sageattn(X, X[:, :, :500], X[:, :, :500], regroup=order)


def test_a_plan_refuses_other_shapes_choices_and_bands():
    _, plan = sparse_sageattn(X, X, X, return_plan=True)
    with pytest.raises(ValueError, match=r"plan is for .* \(1, 2, 512\).*\(1, 2, 500\)"):
        sparse_sageattn(X, X[:, :, :500], X[:, :, :500], plan=plan)
    for choice in ({"topk": 0.5}, {"regroup": False}, {"exact_keys": []}, {"block_mask": BLOCKS}):
        with pytest.raises(TypeError, match="keeps the choices"):
            sparse_sageattn(X, X, X, plan=plan, **choice)
    with pytest.raises(ValueError, match="regrouped with is_causal"):
        sparse_sageattn(X, X, X, plan=plan, is_causal=True)
    _, plan = sparse_sageattn(X, X, X, is_causal=True, return_plan=True)
    assert sparse_sageattn(X, X, X, plan=plan, is_causal=True, return_plan=True)[1] is plan


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"queries": 300, "keys": 300}, {}),
        ({"queries": 8, "keys": 5000, "dtype": torch.float32}, {}),
        ({"queries": 0, "keys": 300}, {"precision": "fast"}),
        ({"queries": 300, "keys": 0}, {"precision": "fast"}),
    ],
)
def test_dense_fallbacks(device, shape, options):
    q, k, v = cases.gaussian(device, **shape)
    *result, density, order = sparse_sageattn(
        q, k, v, topk=0.1, return_lse=True, return_density=True, return_order=True, **options
    )
    cases.assert_same_bits(result, sageattn(q, k, v, return_lse=True, **options))
    assert density.tolist() == [[1, 1]]
    assert torch.equal(sparse_sageattn(q, k, v, regroup=order, **options), result[0])


def test_exact_is_dense(device):
    q, k, v = cases.gaussian(device, 300, 300)
    out, density = sparse_sageattn(q, k, v, topk=0.1, precision="exact", return_density=True)
    assert torch.equal(out, sageattn(q, k, v, precision="exact")) and (density == 1).all()


def test_gradients_are_those_of_dense_attention(device):
    q, k, v = cases.gaussian(device, 100, 300, dtype=torch.float32)
    q.requires_grad_()
    outs = sparse_sageattn(q, k, v, topk=0.1), sageattn(q, k, v)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), q) for out in outs))


@pytest.mark.emulated(count=1)
def test_views_with_tails_give_the_same_bits(device):
    inputs = clustered(device, 517, 517, 64, batch=2)
    before = [x.clone() for x in inputs]
    options = {"topk": 0.4, "regroup": True, "precision": "fast"}
    expected = sparse_sageattn(*inputs, scale=0.2, **options)
    cases.assert_same_bits(inputs, before)
    fused = torch.nn.functional.pad(torch.stack(inputs, 3).transpose(1, 2), (1, 0))[..., 1:]
    out = sparse_sageattn(*fused.unbind(3), tensor_layout="NHD", sm_scale=0.2, **options)
    assert torch.equal(out.transpose(1, 2), expected)


def test_density_counts_a_large_map():
    blocks = torch.randint(3, (2, 3, 41, 77), generator=torch.Generator().manual_seed(0)).byte()
    blocks[0, 0], blocks[0, 1] = 2, 0
    expected = ((blocks == 2).sum((2, 3)) / (blocks > 0).sum((2, 3))).nan_to_num(1)
    assert torch.equal(sparse_backend.density(blocks), expected)


def two_steps(q, k, v, mask):
    options = {"attn_mask": mask, "exact_keys": [(k.shape[2] - 9, k.shape[2])], "precision": "fast"}
    first, order = sparse_sageattn(q, k, v, topk=0.4, regroup=True, return_order=True, **options)
    second = sparse_sageattn(
        q, k, v, cdf=[0.5, 0.9], regroup=order, return_lse=True, return_density=True, **options
    )
    _, plan = sparse_sageattn(q, k, v, regroup=True, return_plan=True, **options)
    third = sparse_sageattn(q, k, -v, plan=plan, attn_mask=mask, precision="fast")
    blocks = mask[::128] | mask[::128, None]
    return first, *second, third, sparse_sageattn(q, k, v, block_mask=blocks, precision="fast")


def step_inputs(device, length, seed=0):
    return *clustered(device, length, length, 64, seed=seed), torch.arange(length).to(device) > 20


def test_compiled_whole_with_dynamic_shapes(device):
    compiled = compile_whole(two_steps, dynamic=True)
    for length in (517, 700):
        inputs = step_inputs(device, length)
        result, expected = compiled(*inputs), two_steps(*inputs)
        cases.assert_same_bits(result, expected)
        assert [x.stride() for x in result] == [x.stride() for x in expected]


def test_the_op_describes_its_results(device):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in clustered(device, 200, 300))
    rule = torch.full((2, 3), 0.5, device=device)
    sparsity = Sparsity(rule, 256, regroup=True, exact_queries=[0, 5], exact_keys=[])
    sparsity = sparsity._replace(with_density=True, with_order=True, with_ranking=True)
    op = torch.ops.sageattn._sparse_attention
    check_op(op, q, k, v, *sparsity, False, None, True, "fast")


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_values():
    static = step_inputs("cuda", 900)
    two_steps(*static)
    graph, result = captured(lambda: two_steps(*static))
    fresh = step_inputs("cuda", 900, seed=1)
    for old, new in zip(static, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    cases.assert_same_bits(result, two_steps(*fresh))


@pytest.mark.gpu
def test_a_call_never_waits_for_the_gpu_and_repeats_its_bits():
    inputs = step_inputs("cuda", 9000)
    with without_waiting():
        results = [(*two_steps(*inputs), sparse_sageattn(*inputs[:3])) for _ in range(2)]
    cases.assert_same_bits(*results)
