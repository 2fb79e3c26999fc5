"""Inputs, and the two comparisons: tight with a recipe's reference, loose with exact attention."""

import os

import torch

from sageattn import explain, reference, sageattn

# Against exact attention on Gaussians: the lowest cosine and the highest relative L1.
COSINE = {"fast": 0.999, "accurate": 0.9999}
RELATIVE_L1 = {"fast": 0.045, "accurate": 0.014}
LSE_TOLERANCE = 0.1

# Against the reference, which a kernel leaves only where a value lies on a rounding boundary.
REFERENCE_L1 = {"fast": 0.002, "accurate": 0.0005}


def gaussian(device, queries, keys, dim=128, batch=1, heads=2, kv_heads=None, dtype=None, seed=0):
    """HND q, k and v, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    kv = (batch, kv_heads or heads, keys, dim)
    return [
        torch.randn(shape, generator=generator).to(device, dtype or torch.bfloat16)
        for shape in ((batch, heads, queries, dim), kv, kv)
    ]


def attend(q, k, v, precision, **options):
    """(output, LSE) from a call that is known to quantize, and on a GPU to run our kernels."""
    plan = explain(q, k, v, precision=precision, **options)
    assert plan.precision == precision
    assert plan.backend.startswith(("sm", "ptx")) if q.is_cuda else plan.backend == "reference"
    return sageattn(q, k, v, return_lse=True, precision=precision, **options)


def uses_int8_values(q, precision):
    """Whether this is the `fast` of the warp-level loop, which SAGEATTN_ARCH selects anywhere."""
    if precision != "fast":
        return False
    if q.is_cuda:
        return explain(q, q, q, precision="fast").backend != "sm90"
    return bool(os.environ.get("SAGEATTN_ARCH"))


def reference_of(q, precision):
    return getattr(reference, "fast_int8" if uses_int8_values(q, precision) else precision)


def exact(q, k, v, is_causal=False, sm_scale=None):
    """(output, LSE) in float64, written apart from the package."""
    group = q.shape[-3] // k.shape[-3]
    k, v = (x.double().repeat_interleave(group, -3) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def relative_l1(out, expected, dim=None):
    difference = (out.double() - expected.double()).abs()
    return difference.sum(dim) / expected.double().abs().sum(dim).clamp_min(1e-300)


def cosine(out, expected):
    return torch.cosine_similarity(out.double().flatten(), expected.double().flatten(), 0, 1e-300)


def assert_matches_reference(result, q, k, v, precision, **options):
    (out, lse), (expected, expected_lse) = result, reference_of(q, precision)(q, k, v, **options)
    assert out.shape == q.shape and out.dtype == q.dtype
    assert lse.shape == q.shape[:-1] and lse.dtype == torch.float32
    assert relative_l1(out, expected) <= REFERENCE_L1[precision]
    assert relative_l1(out, expected, -1).max() <= 2 * RELATIVE_L1[precision]
    lse_error = (lse - expected_lse).abs() / expected_lse.abs().clamp_min(1)
    assert lse_error.mean() <= 3e-4
    assert lse_error.max() <= LSE_TOLERANCE / 2


def assert_close_to_exact(result, q, k, v, precision, **options):
    """Within the recipe's error of exact attention, with no row beyond six times that."""
    (out, lse), (expected, expected_lse) = result, exact(q, k, v, **options)
    assert relative_l1(out, expected) <= RELATIVE_L1[precision]
    assert relative_l1(out, expected, -1).max() <= 6 * RELATIVE_L1[precision]
    assert (lse - expected_lse).abs().max() <= LSE_TOLERANCE


def check(q, k, v, precision, **options):
    """Run a call, make both comparisons, and return its output."""
    result = attend(q, k, v, precision, **options)
    if q.is_cuda:
        assert_matches_reference(result, q, k, v, precision, **options)
    assert_close_to_exact(result, q, k, v, precision, **options)
    return result[0]


def assert_same_bits(result, expected):
    for x, y in zip(result, expected, strict=True):
        assert x.dtype == y.dtype and torch.equal(x, y)
