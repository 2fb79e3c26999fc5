"""Inputs, and the two comparisons: tight with a recipe's reference, loose with exact attention."""

import math
import os
from functools import partial

import torch

from sageattn import explain, reference, sageattn, sageattn_varlen
from sageattn._backends.native import attention as native
from sageattn._backends.native import library
from sageattn._core.recipes import RECIPES
from sageattn._core.types import Options, Plan
from support.bounds import LSE_TOLERANCE, REFERENCE_L1, RELATIVE_L1
from support.oracle import exact


def gaussian(device, queries, keys, dim=128, batch=1, heads=2, kv_heads=None, dtype=None, seed=0):
    """HND q, k and v, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    kv = (batch, kv_heads or heads, keys, dim)
    return [
        torch.randn(shape, generator=generator).to(device, dtype or torch.bfloat16)
        for shape in ((batch, heads, queries, dim), kv, kv)
    ]


def random_mask(device, *shape):
    """Bool. If it has several rows, the second sees no key."""
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.6
    if len(shape) > 1 and shape[-2] > 1:
        mask[..., 1, :] = False
    return mask.to(device)


def merge_parts(device, count, shape=(2, 3, 5, 72), dtype=torch.float16):
    """Stacks in which a fifth of the rows are empty. Integers make them the same on any machine."""
    index = torch.arange(count * math.prod(shape)).view(count, *shape)
    noise = (index * index * 40503 + index * 2654435761) % 65521
    outs, lses = (noise - 32760) / 8192, (noise[..., 0] * 77 % 65521 - 32760) / 4096
    is_empty = noise[..., -1] % 5 == 0
    outs[is_empty], lses[is_empty] = torch.nan, -torch.inf
    return outs.to(device, dtype), lses.to(device)


def architecture_of(x):
    """None unless our kernels serve this tensor: on a GPU, or on the CPU while one is emulated."""
    return library.hardware_of(x.device).target


def gpu_architecture():
    return library.hardware_of(torch.device("cuda")).target if torch.cuda.is_available() else None


def recipes_of(target):
    """The labels of a target's kernels, or with None of the reference's."""
    names = (*target.family.recipes, "exact") if target else RECIPES
    return list(dict.fromkeys(each.label for each in RECIPES.values() if each.name in names))


def quantized_recipes_of(target):
    return [label for label in recipes_of(target) if label != "exact"]


def keywords_of(recipe):
    return RECIPES[recipe].keywords


def attend(q, k, v, recipe, **options):
    """(output, LSE) from a call that is known to use the recipe, and on a GPU our kernels."""
    if recipe == "exact":
        return (exact_kernel if architecture_of(q) else reference.exact)(q, k, v, **options)
    options |= keywords_of(recipe)
    plan = explain(q, k, v, **options)
    assert (plan.precision, plan.qk_dtype) == (options["precision"], options["qk_dtype"])
    assert plan.backend == (architecture_of(q).name if architecture_of(q) else "reference")
    return sageattn(q, k, v, return_lse=True, **options)


def packed_alone(q, k, v, **options):
    """`sageattn_varlen` on HND tensors of one sample."""
    offsets = [torch.tensor([0, x.shape[2]], dtype=torch.int32, device=q.device) for x in (q, k)]
    tokens = (x[0].transpose(0, 1) for x in (q, k, v))
    return sageattn_varlen(*tokens, *offsets, None, None, **options).transpose(0, 1)[None]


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
    """Where no kernel ran, the result is the reference's own, and only its form is checked.

    Kernels differ in the blocks that they redo, so heads that trip the guard have a loose bound.
    """
    out, lse = result
    assert out.shape == q.shape and out.dtype == q.dtype
    assert lse.shape == q.shape[:-1] and lse.dtype == torch.float32
    if not architecture_of(q):
        return
    tripped = q.new_zeros(q.shape[:2], dtype=torch.bool)
    name = "fast_int8" if uses_int8_values(q, recipe) else recipe
    band = Options(options.get("is_causal", False), options.get("window_size", (-1, -1)))
    call = options.get("attn_mask"), band._replace(scale=options.get("sm_scale"))
    expected = reference.run_recipe(name, q, k, v, *call, tripped=tripped)
    assert relative_l1(out[tripped], expected[0][tripped]) <= RELATIVE_L1[recipe]
    if not tripped.all():
        assert_near_reference(*([x[~tripped] for x in each] for each in (result, expected)), recipe)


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


def assert_exact(result, expected):
    """Within the rounding of unquantized attention, and exactly 0 in the rows that see no key."""
    (out, lse), (expected_out, expected_lse) = result, expected
    tolerance = max(4 * torch.finfo(out.dtype).eps, 2e-5)
    torch.testing.assert_close(out.double(), expected_out, atol=tolerance, rtol=tolerance)
    # Our kernels sum the P that they rounded.
    tolerance = 4e-3 if out.is_cuda and out.dtype == torch.bfloat16 else 1e-3
    torch.testing.assert_close(lse.double(), expected_lse.expand_as(lse), atol=tolerance, rtol=1e-6)
    assert not out[lse.isneginf()].any()


def check(q, k, v, recipe, **options):
    """Run a call, make both comparisons, and return its output."""
    result = attend(q, k, v, recipe, **options)
    assert_matches_reference(result, q, k, v, recipe, **options)
    assert_close_to_exact(result, q, k, v, recipe, **options)
    return result[0]


def assert_same_bits(result, expected, allows_nan=False):
    """Of two sequences of tensors. Unlike torch.equal, this tells the zeros apart."""
    for x, y in zip(result, expected, strict=True):
        assert x.dtype == y.dtype and (allows_nan or not x.isnan().any())
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
        assert torch.equal(x.view(integers), y.to(x.device).view(integers))
