"""Gradients beside torch's own, and activation checkpointing."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from sageattn import patch_sdpa, sageattn, scaled_dot_product_attention, sparse_sageattn
from sageattn._core import torch_private
from support.cases import gaussian, packed_alone, random_mask, relative_l1
from support.oracle import exact
from support.witness import recipes_run

pytestmark = pytest.mark.filterwarnings("ignore:sageattn leaves")

TORCH_SDPA = F.scaled_dot_product_attention
MASKED = {
    "torch": TORCH_SDPA,
    "stand-in": scaled_dot_product_attention,
    "sageattn": lambda q, k, v, mask: sageattn(q, k, v, attn_mask=mask),
}
ORDERS = list(itertools.permutations(MASKED, 2))


def nhd_leaves(device, queries, keys):
    """As a model's projections leave them, and a gradient for the output in the same order."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in gaussian(device, queries, keys, heads=4))
    leaves = [x.transpose(1, 2).requires_grad_() for x in (q, k, v)]
    return leaves, torch.randn_like(leaves[0])


@pytest.mark.parametrize("order", ORDERS, ids=" then ".join)
def test_masked_gradients_are_right_in_either_order(device, order):
    """Each order has a length of its own, so that it starts with no plan in cuDNN's cache."""
    length = 256 + 64 * ORDERS.index(order)
    leaves, gradient = nhd_leaves(device, length, length)
    mask = (torch.arange(length, device=device) < length - 50)[None, None, None]
    expected = torch.autograd.grad(exact(*leaves, attn_mask=mask)[0], leaves, gradient.double())
    for name in order:
        got = torch.autograd.grad(MASKED[name](*leaves, mask), leaves, gradient)
        assert max(map(relative_l1, got, expected)) < 0.01, name


def test_gradients_of_the_output_and_the_lse_together(device):
    """The LSE's gradient takes a second call, whose tensors have the strides of the first."""
    leaves, gradient = nhd_leaves(device, 192, 192)
    gradients = gradient.contiguous(), torch.randn(gradient.shape[:3], device=device)
    got = torch.autograd.grad(sageattn(*leaves, return_lse=True), leaves, gradients)
    expected = torch.autograd.grad(exact(*leaves), leaves, [x.double() for x in gradients])
    assert max(map(relative_l1, got, expected)) < 0.01


@pytest.mark.parametrize("is_bool", [False, True])
def test_sdpa_gets_the_gradient_at_the_caller_s_strides(device, monkeypatch, is_bool):
    def watched(*arguments, **options):
        out = TORCH_SDPA(*arguments, **options)
        out.register_hook(lambda x: strides.append(x.stride()))
        return out

    monkeypatch.setattr(torch_private, "sdpa", watched)
    strides, (leaves, gradient) = [], nhd_leaves(device, 40, 75)
    seen = random_mask(device, 40, 75)
    mask = seen if is_bool else seen.bfloat16().log()
    out = sageattn(*leaves, attn_mask=mask)
    got = torch.autograd.grad(out, leaves, gradient)
    assert strides == [gradient.stride()]
    assert not out[:, :, 1].any() and not got[0][:, :, 1].any()
    expected = torch.autograd.grad(exact(*leaves, attn_mask=mask)[0], leaves, gradient.double())
    assert max(map(relative_l1, got, expected)) < 0.01


def test_a_checkpoint_may_be_recomputed_after_the_patch_has_ended(device):
    def attention(*leaves):
        return F.scaled_dot_product_attention(*leaves, mask)

    leaves, gradient = nhd_leaves(device, 40, 75)
    mask = random_mask(device, 1, 1, 1, 75)
    with patch_sdpa():
        out = checkpoint(attention, *leaves, use_reentrant=False)
    got = torch.autograd.grad(out, leaves, gradient)
    expected = torch.autograd.grad(attention(*leaves), leaves, gradient)
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def compiled(*tensors):
    return torch.compile(sageattn, backend="aot_eager", fullgraph=True)(*tensors)


def sparse(q, k, v):
    return sparse_sageattn(q, *(x.repeat(1, 1, 64, 1) for x in (k, v)), topk=0.5)


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(
    "attention", [scaled_dot_product_attention, sageattn, compiled, packed_alone, sparse]
)
def test_both_passes_of_a_reentrant_checkpoint_agree(device, attention, is_frozen):
    def block(weight):
        outs.append(attention(*(x if is_frozen else x * weight for x in tensors)))
        return outs[-1] * weight

    outs, tensors = [], gaussian(device, 64, 64, 64)
    weight = torch.ones((), device=device, dtype=torch.bfloat16, requires_grad=True)
    with recipes_run(device) as recipes:
        checkpoint(block, weight, use_reentrant=True).sum().backward()
    assert not recipes and len(outs) == 2 and relative_l1(*outs) < 0.001


@pytest.mark.usefixtures("auto_quantizes")
@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
def test_a_checkpoint_that_will_not_be_recomputed_is_quantized(device, scope):
    q, k, v = gaussian(device, 64, 64, 64)
    q.requires_grad_()
    with scope(), recipes_run(device) as recipes:
        checkpoint(scaled_dot_product_attention, q, k, v, use_reentrant=True)
    assert recipes == ["fast"]
