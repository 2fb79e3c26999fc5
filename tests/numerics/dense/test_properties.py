"""Seeded random shapes, memory orders, masks and options, against the oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.bounds import WORST_ERROR, WORST_LSE_ERROR
from support.cases import assert_matches_reference, attend, gaussian, lse_error
from support.oracle import exact

LENGTHS = st.integers(1, 400) | st.sampled_from([63, 64, 65, 127, 128, 129, 191, 192, 193, 256])
REACHES = st.just(-1) | st.integers(0, 300)
ORDERS = st.permutations(range(4)) | st.just([0, 2, 1, 3])

EXAMPLES = {"cpu": 40, "cuda": 350}  # for each recipe


@st.composite
def masks(draw, shape):
    shape = [draw(st.sampled_from([size, 1])) for size in shape[:3]] + shape[3:]
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    first, end = sorted(draw(st.integers(0, shape[3])) for _ in range(2))
    visible = noise <= draw(st.sampled_from([1, 0.5, 0.02]))
    visible[..., first:end] = False
    dtype = draw(st.sampled_from([torch.bool, torch.float16, torch.bfloat16, torch.float32]))
    if dtype == torch.bool:
        return visible
    bias = noise * draw(st.sampled_from([0, 3, -30]))
    hidden = draw(st.sampled_from([-torch.inf, -10000, torch.finfo(dtype).min]))
    return bias.where(visible, hidden).to(dtype)


@st.composite
def calls(draw, device):
    queries, keys = draw(LENGTHS), draw(LENGTHS)
    dim = draw(st.sampled_from([64, 128, 256]) | st.integers(1, 256))
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16]))
    tensors = [
        torch.empty_permuted(x.shape, draw(ORDERS), dtype=dtype, device=device).copy_(x)
        for x in gaussian(device, queries, keys, dim, batch, kv_heads * group, kv_heads, dtype)
    ]
    mask = draw(st.none() | masks([batch, kv_heads * group, queries, keys]))
    return tensors, {
        "is_causal": draw(st.booleans()),
        "sm_scale": draw(st.floats(-1, 1)) * dim**-0.5,
        "window_size": draw(st.just((-1, -1)) | st.tuples(REACHES, REACHES)),
        "attn_mask": None if mask is None else mask.to(device),
    }


@pytest.mark.emulated(ids=["gfx1100-accurate", "gfx1201-fast"])  # what `auto` takes on each
def test_any_call(device, recipe):
    @settings(max_examples=EXAMPLES[device], derandomize=True, deadline=None, database=None)
    @given(calls(device))
    def matches(call):
        (q, k, v), options = call
        out, lse = attend(q, k, v, recipe, **options)
        # In a narrow row one rounding step is a large share, and a plain tile beside a biased one
        # may be rounded as either.
        mask = options["attn_mask"]
        if q.shape[3] >= 8 and (mask is None or mask.dtype == torch.bool):
            assert_matches_reference((out, lse), q, k, v, recipe, **options)
        expected, expected_lse = exact(q, k, v, **options)
        assert (out - expected).abs().max() <= WORST_ERROR[recipe] * v.abs().max()
        assert lse_error(lse.double(), expected_lse).max() <= WORST_LSE_ERROR[recipe]

    matches()
