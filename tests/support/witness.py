"""What a call should have given, and which recipes really ran."""

import contextlib
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from sageattn import reference
from sageattn._core.recipes import RECIPES

ATTENTION_KERNEL = "sageattn_attend_"


def float_sdpa(q, k, v, mask=None, is_causal=False, scale=None):
    """torch's own attention on float32 copies of HND tensors, whatever has been patched."""
    group = q.shape[-3] // k.shape[-3]
    k, v = (x.repeat_interleave(group, -3) for x in (k, v))
    q, k, v = (x.to(torch.float32, memory_format=torch.contiguous_format) for x in (q, k, v))
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    # The fused kernel has limits of its own, but long sequences need it.
    is_long = q.shape[:-1].numel() * k.shape[-2] > 2**27
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if is_long and q.is_cuda else SDPBackend.MATH):
        return torch._C._nn.scaled_dot_product_attention(q, k, v, mask, 0.0, is_causal, scale=scale)


def recipes_run(device):
    """A context whose list gains "fast" or "accurate" for each quantized attention inside it.

    On a GPU these are our kernels as the profiler saw them. On the CPU they are the reference.
    """
    return _kernels_run() if device == "cuda" else _references_run()


@contextlib.contextmanager
def _kernels_run():
    recipes = []
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        yield recipes
        torch.cuda.synchronize()
    for event in trace.events():
        if event.device_type.name == "CUDA" and event.name.startswith(ATTENTION_KERNEL):
            known = (name for name in ("fast", "accurate") if name in event.name)
            recipes.append(next(known, event.name))


@contextlib.contextmanager
def _references_run():
    recipes, quantized = [], reference.run_recipe

    def record(recipe, *arguments):
        if recipe != "exact":
            recipes.append(RECIPES[recipe].label)
        return quantized(recipe, *arguments)

    with mock.patch.object(reference, "run_recipe", record):
        yield recipes
