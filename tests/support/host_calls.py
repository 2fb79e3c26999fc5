"""Tensors as hosts lay them out, and the check that a host's call must pass."""

import torch

from support.bounds import RELATIVE_L1
from support.cases import relative_l1
from support.oracle import exact_output
from support.witness import recipes_run

DENSE_NAMES = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
]
# By recipe, where None is SDPA. A fifth above the usual error, since these samples are small.
TOLERANCE = {None: 0.005} | {recipe: 1.2 * error for recipe, error in RELATIVE_L1.items()}


def recipe_of(name):
    return "accurate" if "fp16" in name else "fast"


def nhd(tensors):
    return [x.transpose(1, 2).contiguous() for x in tensors]


def fused_qkv(tensors):
    """The same HND values, as views of one (batch, length, 3, heads, head_dim) buffer."""
    return torch.stack(nhd(tensors), 2).permute(2, 0, 3, 1, 4).unbind()


def key_padding(device, keys, lengths, dtype=torch.bool, hidden=None):
    """A (batch, 1, 1, keys) mask. A float one hides with `hidden`, or else its lowest number."""
    visible = (torch.arange(keys) < torch.tensor(lengths)[:, None]).to(device)[:, None, None]
    if dtype == torch.bool:
        return visible
    bias = torch.zeros_like(visible, dtype=dtype)
    return bias.masked_fill(~visible, hidden or torch.finfo(dtype).min)


def assert_like_sdpa(out, expected, recipe):
    assert out.shape == expected.shape
    assert relative_l1(out, expected) <= TOLERANCE[recipe]
    assert relative_l1(out, expected, -1).max() <= 6 * TOLERANCE[recipe]


def check_dense(call, tensors, layout, recipe="fast", rounds=1, **meaning):
    """Check that `call` runs `recipe` in so many rounds, or SDPA if it is None. Return its output.

    `meaning` is the mask, is_causal and scale that the host intends.
    """
    clean = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
    from_clean = call(*(x.clone() for x in clean))
    with recipes_run(tensors[0].device.type) as recipes:
        out = call(*tensors)
    assert recipes == ([recipe] * rounds if recipe else [])
    assert all(map(torch.equal, tensors, clean)), "an input was written"
    assert out.dtype == tensors[0].dtype
    if recipe:  # torch may pick another kernel for other strides
        assert torch.equal(out, from_clean)

    result, *inputs = (x.transpose(1, 2) if layout == "NHD" else x for x in (out, *clean))
    assert_like_sdpa(result, exact_output(*inputs, **meaning), recipe)
    return out
