"""`merge_attention_states` as a function: its errors, and tracing."""

import pytest
import torch

from sageattn import merge_attention_states
from support.cases import assert_same_bits, merge_parts
from support.tracing import check_op, compile_whole

OUT, LSE = torch.zeros(2, 3, 4, 8), torch.zeros(2, 3, 4)


@pytest.mark.parametrize(
    ("outputs", "lses", "options", "error", "message"),
    [
        ([], [], {}, ValueError, "at least one"),
        ([OUT], None, {}, TypeError, "lses must be a list"),
        ([OUT, None], [LSE, LSE], {}, TypeError, "must be a torch.Tensor"),
        ([OUT], [LSE, LSE], {}, ValueError, "1 outputs and 2 lses"),
        ([OUT], [LSE.half()], {}, TypeError, "float32"),
        ([OUT.double()], [LSE], {}, TypeError, "got torch.float64"),
        ([OUT], [LSE[..., None]], {}, ValueError, "heads, length"),
        ([OUT], [LSE], {"tensor_layout": "NHD"}, ValueError, r"must be \(2, 4, 3, 8\)"),
        ([OUT], [LSE], {"tensor_layout": "BHD"}, ValueError, "tensor_layout"),
        ([OUT, OUT[..., :4]], [LSE, LSE], {}, ValueError, r"must be \(2, 3, 4, 8\)"),
        ([OUT.to("meta")], [LSE], {}, ValueError, "on cpu"),
        (None, [LSE, LSE[:1]], {}, ValueError, "later lses"),
        (None, [LSE, LSE], {"second_half": True}, ValueError, r"must be \(2, 3, 2\)"),
        (None, [LSE[..., :3], LSE[..., :1]], {"second_half": True}, ValueError, "even"),
        (None, [LSE[:1].expand_as(LSE), LSE], {"inplace": True}, ValueError, "expanded"),
        (
            None,
            [LSE.as_strided(LSE.shape, (12, 2, 1)), LSE],
            {"inplace": True},
            ValueError,
            "overl",
        ),
        (None, [LSE], {"inplace": 1}, TypeError, "True or False"),
        ([OUT.clone().requires_grad_()], [LSE], {}, NotImplementedError, "forward only"),
    ],
)
def test_bad_arguments(outputs, lses, options, error, message):
    with pytest.raises(error, match=message):
        merge_attention_states(outputs, lses, **options)


@pytest.mark.parametrize("shape", [(0, 3, 4, 8), (2, 3, 0, 8), (2, 3, 4, 0)])
def test_empty_tensors(device, shape):
    outs, lses = torch.zeros(2, *shape, device=device), torch.zeros(2, *shape[:3], device=device)
    out, lse = merge_attention_states(outs, lses)
    assert out.shape == shape
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_autograd_learns_of_a_merge_in_place(device):
    (out, other), lses = merge_parts(device, 2, dtype=torch.float32)
    product = (out * torch.ones_like(out, requires_grad=True)).sum()
    merge_attention_states([out, other], lses, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def every_form(outs, lses):
    out, lse = merge_attention_states(outs, lses)
    halves = [out, outs[1][:, :, :2]], [lse, lses[1][:, :, :2]]
    later = merge_attention_states(*halves, second_half=True)
    merge_attention_states([out, outs[2]], [lse, lses[2]], inplace=True)
    return out, lse, *later, merge_attention_states(None, lses)[1]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiling_keeps_the_bits(device, backend):
    compiled = compile_whole(every_form, backend=backend, dynamic=True)
    for shape in ((2, 3, 4, 72), (5, 2, 4, 16)):
        inputs = merge_parts(device, 3, shape)
        assert_same_bits(compiled(*inputs), every_form(*inputs))


def test_the_op_describes_its_results(device):
    outs, lses = (x.nan_to_num().transpose(2, 3) for x in merge_parts(device, 2))
    op = torch.ops.sageattn._merge_states
    check_op(op, list(outs), list(lses), "HND")
