"""Every shape that SDPA takes, and the strides of the output."""

import random

import pytest
import torch

from sageattn import explain, sageattn
from sageattn._core import memory_order
from support.bounds import RELATIVE_L1
from support.cases import assert_exact, random_mask, relative_l1
from support.oracle import exact

# The dimensions before (length, head_dim): of q, k, v and the mask.
LEADING = [
    ((), (), (), ()),
    ((4,), (2,), (2,), (4,)),
    ((2, 4), (1, 4), (1, 4), (2, 1)),
    ((2, 4), (2, 1), (2, 4), ()),
    ((2, 4), (), (4,), (4,)),
    ((1, 1), (2, 4), (2, 4), (2, 4)),
    ((1, 6), (1, 2), (1, 3), ()),
    ((2, 3, 4), (2, 3, 2), (2, 3, 2), (3, 1)),
    ((2, 3, 4), (3, 4), (2, 1, 4), (2, 1, 1)),
]


@pytest.mark.parametrize("precision", ["auto", "accurate"])
@pytest.mark.parametrize("leading", LEADING, ids=str)
def test_broadcasting(device, precision, leading):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(*each, length, 64, generator=generator).to(device, torch.float16)
        for each, length in zip(leading, (40, 75, 75), strict=False)
    )
    options = {"attn_mask": random_mask(device, *leading[3], 40, 75), "return_lse": True}
    expected = exact(q, k, v, attn_mask=options["attn_mask"])
    out, lse = sageattn(q, k, v, precision=precision, **options)
    assert out.shape == expected[0].shape and lse.shape == out.shape[:-1]
    if precision == "auto":
        assert_exact((out, lse), expected)
    else:
        assert explain(q, k, v, precision=precision).precision == precision
        assert relative_l1(out, expected[0]) <= RELATIVE_L1[precision]

    def swapped(x):
        return x.transpose(-3, -2) if x.dim() > 2 else x

    in_nhd = sageattn(*map(swapped, (q, k, v)), "NHD", precision=precision, **options)
    assert torch.equal(swapped(in_nhd[0]), out) and torch.equal(in_nhd[1], lse)


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 1, 3, 2, 4), (3, 1, 2, 0, 4)], ids=str)
def test_five_dimensions_keep_their_memory_order(device, order):
    q = torch.randn(2, 3, 4, 5, 64, device=device).half().permute(order)
    out = sageattn(q, q, q, precision="fast")
    assert out.stride() == q.stride()
    assert torch.equal(out.flatten(0, 1), sageattn(*[q.flatten(0, 1)] * 3, precision="fast"))


def test_output_strides_are_those_that_torch_gives():
    rng, storage = random.Random(0), torch.empty(4096)
    for _ in range(2000):
        dims = range(rng.randint(3, 5))
        shape = tuple(rng.choice([0, 1, 1, 2, 2, 3, 3, 4]) for _ in dims)
        strides = tuple(rng.choice([0, 1, 1, 2, 3, 4, 6, 12, 24]) for _ in dims)
        expected = torch.empty_like(storage.as_strided(shape, strides)).stride()
        assert memory_order.output_strides(shape, strides, shape[-1]) == expected
