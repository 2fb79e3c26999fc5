"""`out=`: the caller's tensor receives the output, whatever it shares with the inputs."""

import random

import pytest
import torch

from sageattn import explain, sageattn
from sageattn._core import aliasing
from support import cases
from support.tracing import compile_whole

TARGETS = {
    "its own": lambda qkv: torch.empty_like(qkv[0]),
    "odd strides": lambda qkv: qkv.new_empty(2, 3, 150, 129)[..., 1::2],
    "q": lambda qkv: qkv[0],
    "k": lambda qkv: qkv[1],
    "v": lambda qkv: qkv[2],
    "q's heads in another order": lambda qkv: qkv[0].as_strided((2, 3, 150, 64), (64, 128, 576, 1)),
}


def fused(device):
    """q, k and v as views of one projection. One head trips the guard, which reads q again."""
    qkv = torch.stack(cases.gaussian(device, 150, 150, 64, batch=2, heads=3))
    qkv[1, 1, 2, 7] *= 100
    return qkv.permute(1, 3, 0, 2, 4).contiguous().permute(2, 0, 3, 1, 4)


@pytest.mark.emulated(ids=[f"{x}-q-fast" for x in ("gfx1100", "gfx1201")])
@pytest.mark.parametrize("precision", ["auto", "fast"])
@pytest.mark.parametrize("target", TARGETS)
def test_it_gets_the_bits_of_a_plain_call(device, target, precision):
    qkv = fused(device)
    expected = sageattn(*qkv, return_lse=True, precision=precision)
    out = TARGETS[target](qkv)
    writes = out._version
    result = sageattn(*qkv, return_lse=True, precision=precision, out=out)
    assert result[0] is out and out._version > writes
    cases.assert_same_bits([x.contiguous() for x in result], [x.contiguous() for x in expected])


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("pick", [(), (0,), (0, 0)], ids=["4-D", "3-D", "2-D"])
def test_over_q_in_any_shape(device, pick, layout, is_compiled):
    q, k, v = (x[pick].clone() for x in cases.gaussian(device, 40, 40, 64, heads=3))
    expected = sageattn(q, k, v, layout, precision="fast")

    def in_place(q, k, v):
        return sageattn(q, k, v, layout, precision="fast", out=q)

    result = (compile_whole(in_place) if is_compiled else in_place)(q, k, v)
    cases.assert_same_bits([result, q], [expected, expected])


@pytest.mark.parametrize("function", [sageattn, explain])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda q: q[:, :, 1:], ValueError, "shape"),
        (lambda q: q.float(), TypeError, "dtype"),
        (lambda q: q.to("meta"), ValueError, "device"),
        (lambda q: q[:, :1].expand_as(q), ValueError, "share memory"),
        (lambda q: q.clone().requires_grad_(), ValueError, "gradients"),
        (lambda q: [q], TypeError, "torch.Tensor"),
    ],
)
def test_a_bad_one_is_refused_and_harms_nothing(function, spoil, error, message):
    q, k, v = cases.gaussian("cpu", 40, 40, 64)
    before = q.clone()
    with pytest.raises(error, match=message):
        function(q, k, v, out=spoil(q))
    assert torch.equal(q, before)


def test_overlap_is_never_missed_and_slices_are_told_apart():
    draw, memory, apart = random.Random(0), torch.arange(400), 0
    for _ in range(3000):
        strides = [draw.choice((0, 1, 2, 3, 8, 24, 50)) for _ in range(3)]
        a, b = (
            memory.as_strided([draw.randint(1, 3) for _ in strides], strides, draw.randint(0, 30))
            for _ in range(2)
        )
        assert aliasing.may_overlap(a, b) or not torch.isin(a.flatten(), b.flatten()).any()
        assert aliasing.overlaps_itself(a) or len(a.unique()) == a.numel()
        apart += not aliasing.may_overlap(a, b)
    q, k, v = torch.empty(2, 50, 12, 64).transpose(1, 2).split([8, 2, 2], 1)
    assert apart > 1000 and not (aliasing.may_overlap(q, k) or aliasing.may_overlap(q, v))
