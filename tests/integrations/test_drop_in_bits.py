"""Every call that the stand-in leaves to torch has torch's bits, forward and backward."""

import contextlib
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from sageattn import explain, patch_sdpa
from support.cases import assert_same_bits
from support.tracing import compile_whole

KINDS = 60  # cuDNN builds a plan for each, which takes far longer than a case


class Kind(NamedTuple):
    """With at most 64 keys, torch's backward kernels add in one order."""

    dtype: torch.dtype
    q: tuple[int, ...]
    kv_heads: int
    keys: int
    is_nhd: bool
    mask_shape: tuple[int, ...] | None
    is_bool: bool
    options: dict
    has_gradients: bool


def draw_kind(draw):
    q = batch, heads, queries, _ = (
        draw.choice([1, 2]), 4, draw.choice([1, 40, 200]), draw.choice([40, 64, 128]),
    )  # fmt: skip
    keys, kv_heads = draw.choice([50, 64]), draw.choice([4, 4, 4, 2, 1])
    masks = [(queries, keys), (batch, 1, 1, keys), (1, heads, queries, keys), None]
    mask_shape = draw.choice(masks)
    options = {
        "is_causal": mask_shape is None and draw.random() < 0.5,
        "enable_gqa": kv_heads == 2 or draw.random() < 0.5,
        "scale": draw.choice([None, 0.2, -0.1]),
        "dropout_p": draw.choice([0.0, 0.0, 0.0, 0.25]),
    }
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    is_nhd, is_bool, has_gradients = (draw.random() < 0.5 for _ in range(3))
    return Kind(dtype, q, kv_heads, keys, is_nhd, mask_shape, is_bool, options, has_gradients)


def tensors_of(kind, device, draw):
    """q, k, v, the mask and the output's gradient. A mask with rows has one that sees no key."""

    def gaussian(heads, length):
        x = torch.randn(kind.q[0], length, heads, kind.q[3], device=device, dtype=kind.dtype)
        return x.transpose(1, 2) if kind.is_nhd else x.transpose(1, 2).contiguous()

    q, gradient = gaussian(*kind.q[1:3]), gaussian(*kind.q[1:3])
    k, v = gaussian(kind.kv_heads, kind.keys), gaussian(kind.kv_heads, kind.keys)
    mask = None
    if kind.mask_shape:
        mask = torch.rand(kind.mask_shape, device=device) < 0.6
        mask[..., 1:2, :] = False
        if not kind.is_bool:
            hidden = draw.choice([-torch.inf, -10000, torch.finfo(kind.dtype).min])
            mask = torch.randn_like(mask, dtype=kind.dtype).masked_fill(~mask, hidden)
    return *(x.requires_grad_(kind.has_gradients) for x in (q, k, v)), mask, gradient


def results_of(function, kind, q, k, v, mask, gradient):
    torch.manual_seed(0)
    out = function(q, k, v, mask, **kind.options)
    return [out, *(torch.autograd.grad(out, (q, k, v), gradient) if kind.has_gradients else ())]


def attention(*arguments, **options):
    return F.scaled_dot_product_attention(*arguments, **options)


@pytest.mark.filterwarnings("ignore:sageattn leaves")
def test_patched_and_unpatched_calls_in_one_process(device):
    draw, compared = random.Random(0), 0
    kinds = [draw_kind(draw) for _ in range(KINDS)]
    for seed in range(1200):
        kind = draw.choice(kinds)
        torch.manual_seed(seed)
        tensors = tensors_of(kind, device, draw)
        options = {**kind.options, "enable_gqa": True, "attn_mask": tensors[3]}
        if explain(*tensors[:3], **options).backend != "sdpa":
            continue  # torch has no fused kernel for it
        results = []
        for scope in draw.sample([patch_sdpa, contextlib.nullcontext], 2):
            with scope():
                results.append(results_of(attention, kind, *tensors))
        for first, second in zip(*results, strict=True):
            assert first.stride() == second.stride(), (seed, kind)
        print(seed, kind)  # pytest shows it if the next line fails
        assert_same_bits(*results, allows_nan=True)
        compared += 1
    assert compared >= 1000


@pytest.mark.parametrize("is_bool", [False, True])
def test_a_compiled_call_has_torch_s_bits_too(device, is_bool):
    shape = 2, 4, 40, 64
    kind = Kind(torch.bfloat16, shape, 4, 50, True, (40, 50), is_bool, {"scale": -0.1}, False)
    tensors = tensors_of(kind, device, random.Random(5))
    (expected,) = results_of(attention, kind, *tensors)
    with patch_sdpa():
        (out,) = results_of(compile_whole(attention), kind, *tensors)
    assert_same_bits([out], [expected], allows_nan=True)
