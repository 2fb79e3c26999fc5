"""Inputs, and the two comparisons: tight with a recipe's reference, loose with exact attention."""

import os
from functools import partial

import torch

from sageattn import explain, reference, sageattn
from sageattn._backends.native import attention as native
from sageattn._backends.native import library
from sageattn._core.recipes import RECIPES
from sageattn._core.types import Options, Plan

# Against exact attention on Gaussians: the lowest cosine and the highest relative L1.
COSINE = {"fast": 0.999, "accurate": 0.9999, "fp8": 0.999, "exact": 0.99999}
RELATIVE_L1 = {"fast": 0.045, "accurate": 0.014, "fp8": 0.045, "exact": 0.004}
LSE_TOLERANCE = {"fast": 0.1, "accurate": 0.1, "fp8": 0.25, "exact": 0.008}

# Against the reference, which a kernel leaves only where a value lies on a rounding boundary.
# Hopper's FP8 products also truncate their sums, and the reference of "exact" does not round P.
REFERENCE_L1 = {"fast": 0.002, "accurate": 0.0005, "fp8": 0.004, "exact": 0.003}


def gaussian(device, queries, keys, dim=128, batch=1, heads=2, kv_heads=None, dtype=None, seed=0):
    """HND q, k and v, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    kv = (batch, kv_heads or heads, keys, dim)
    return [
        torch.randn(shape, generator=generator).to(device, dtype or torch.bfloat16)
        for shape in ((batch, heads, queries, dim), kv, kv)
    ]


def architecture_of(x):
    """None unless our kernels serve this tensor: on a GPU, or on the CPU while one is emulated."""
    return library.hardware_of(x.device).target


def gpu_architecture():
    return library.hardware_of(torch.device("cuda")).target if torch.cuda.is_available() else None


def has_fp8():
    return gpu_architecture() is None or "fp8" in gpu_architecture().family.recipes


def keywords_of(recipe):
    return (
        {"precision": "accurate", "qk_dtype": "fp8"} if recipe == "fp8" else {"precision": recipe}
    )


def attend(q, k, v, recipe, **options):
    """(output, LSE) from a call that is known to use the recipe, and on a GPU our kernels."""
    if recipe == "exact":
        return (exact_kernel if architecture_of(q) else reference.exact)(q, k, v, **options)
    options |= keywords_of(recipe)
    plan = explain(q, k, v, **options)
    assert (plan.precision, plan.qk_dtype) == (
        options["precision"],
        options.get("qk_dtype", "int8"),
    )
    assert plan.backend == (architecture_of(q).name if architecture_of(q) else "reference")
    return sageattn(q, k, v, return_lse=True, **options)


def exact_kernel(q, k, v, is_causal=False, sm_scale=None, attn_mask=None, window_size=(-1, -1)):
    options = Options(is_causal, window_size, sm_scale, True)
    return native.launch(plan_of(q, "exact"), q, k, v, attn_mask, options)


def plan_of(q, recipe):
    return Plan(RECIPES[recipe], architecture_of(q).name)


def uses_int8_values(q, precision):
    """Whether this is the `fast` of the warp-level loop, which SAGEATTN_ARCH selects anywhere."""
    if precision != "fast":
        return False
    if architecture_of(q):
        return explain(q, q, q, precision="fast").backend != "sm90"
    return bool(os.environ.get("SAGEATTN_ARCH"))


def reference_of(q, recipe):
    if recipe == "fp8":
        return partial(reference.accurate, qk_dtype="fp8")
    return getattr(reference, "fast_int8" if uses_int8_values(q, recipe) else recipe)


def exact(q, k, v, is_causal=False, sm_scale=None, attn_mask=None, window_size=(-1, -1)):
    """(output, LSE) in float64, written apart from the package."""
    group = q.shape[-3] // k.shape[-3]
    k, v = (x.double().repeat_interleave(group, -3) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)
    visible = torch.ones_like(scores, dtype=torch.bool)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible &= attn_mask
    elif attn_mask is not None:
        scores, visible = scores + attn_mask.double(), visible & ~attn_mask.double().isneginf()
    (left, right), shift = window_size, k.shape[-2] - q.shape[-2]
    visible = visible.tril() if is_causal else visible
    visible = visible.triu(shift - left) if left >= 0 else visible
    visible = visible.tril(shift + right) if right >= 0 else visible
    scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).where(visible.any(-1, True), 0) @ v, scores.logsumexp(-1)


def relative_l1(out, expected, dim=None):
    difference = (out.double() - expected.double()).abs()
    return difference.sum(dim) / expected.double().abs().sum(dim).clamp_min(1e-300)


def cosine(out, expected):
    return torch.cosine_similarity(out.double().flatten(), expected.double().flatten(), 0, 1e-300)


def lse_error(lse, expected):
    """0 where both are -inf, and relative past 1000, where float32 itself is too coarse."""
    error = (lse - expected).abs() / (expected.abs() / 1000).clamp(1, 1e300)
    return error.masked_fill(lse == expected, 0)


def assert_matches_reference(result, q, k, v, recipe, **options):
    out, lse = result
    assert out.shape == q.shape and out.dtype == q.dtype
    assert lse.shape == q.shape[:-1] and lse.dtype == torch.float32
    assert_near_reference(result, reference_of(q, recipe)(q, k, v, **options), recipe)


def assert_near_reference(result, of_reference, recipe):
    (out, lse), (expected, expected_lse) = result, of_reference
    assert relative_l1(out, expected) <= REFERENCE_L1[recipe]
    assert relative_l1(out, expected, -1).max() <= 2 * RELATIVE_L1[recipe]
    error = ((lse - expected_lse).abs() / expected_lse.abs().clamp_min(1))[lse != expected_lse]
    assert error.sum() <= (1e-3 if recipe == "exact" else 3e-4) * lse.numel()
    assert (error <= LSE_TOLERANCE[recipe] / 2).all()


def assert_close_to_exact(result, q, k, v, recipe, **options):
    """Within the recipe's error of exact attention, with no row beyond six times that."""
    (out, lse), (expected, expected_lse) = result, exact(q, k, v, **options)
    assert relative_l1(out, expected) <= RELATIVE_L1[recipe]
    assert relative_l1(out, expected, -1).max() <= 6 * RELATIVE_L1[recipe]
    assert lse_error(lse.double(), expected_lse).max() <= LSE_TOLERANCE[recipe]


def check(q, k, v, recipe, **options):
    """Run a call, make both comparisons, and return its output."""
    result = attend(q, k, v, recipe, **options)
    if architecture_of(q):
        assert_matches_reference(result, q, k, v, recipe, **options)
    assert_close_to_exact(result, q, k, v, recipe, **options)
    return result[0]


def assert_same_bits(result, expected):
    for x, y in zip(result, expected, strict=True):
        assert x.dtype == y.dtype and torch.equal(x, y)
