"""Seeded random shapes, memory orders and options."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import assert_matches_reference, attend, exact, gaussian

LENGTHS = st.integers(1, 400) | st.sampled_from([63, 64, 65, 127, 128, 129, 191, 192, 193, 256])

# Per row, as a share of V's largest entry.
WORST_ERROR = {"fast": 0.08, "accurate": 0.02}


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    queries=LENGTHS,
    keys=LENGTHS,
    dim=st.sampled_from([64, 128]) | st.integers(1, 128),
    batch=st.integers(1, 3),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    orders=st.tuples(*[st.permutations(range(4)) | st.just([0, 2, 1, 3])] * 3),
    is_causal=st.booleans(),
    sharpness=st.floats(-1, 1),
)
def test_any_call(
    device,
    precision,
    queries,
    keys,
    dim,
    batch,
    kv_heads,
    group,
    dtype,
    orders,
    is_causal,
    sharpness,
):
    tensors = gaussian(device, queries, keys, dim, batch, kv_heads * group, kv_heads, dtype)
    q, k, v = (
        torch.empty_permuted(x.shape, order, dtype=dtype, device=device).copy_(x)
        for x, order in zip(tensors, orders, strict=True)
    )
    options = {"is_causal": is_causal, "sm_scale": sharpness * dim**-0.5}
    out, lse = attend(q, k, v, precision, **options)
    if device == "cuda" and dim >= 8:  # in a narrower row, one rounding step is a large share
        assert_matches_reference((out, lse), q, k, v, precision, **options)
    expected, expected_lse = exact(q, k, v, **options)
    assert (out - expected).abs().max() <= WORST_ERROR[precision] * v.abs().max()
    assert (lse - expected_lse).abs().max() <= 0.15
