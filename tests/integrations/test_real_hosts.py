"""Other programs' own code on our private kernels. Each is skipped without its checkout."""

import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

import host_modes
from sageattn._cli.shapes import Shape
from support.witness import recipes_run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("sageattention", "spas_sage_attn")]


@pytest.fixture(scope="module", autouse=True)
def forget_the_mocks():
    """Other tests may import the real ComfyUI."""
    yield
    for name in [name for name, module in sys.modules.items() if isinstance(module, MagicMock)]:
        del sys.modules[name]


def checkout_of(host):
    variable = f"{host.upper()}_PATH"
    return Path(os.environ.get(variable) or pytest.skip(f"needs a checkout in {variable}"))


@pytest.mark.parametrize("architecture", ["sm80", "sm86", "sm89", "sm90", "sm120"])
@pytest.mark.parametrize("name", host_modes.MODES)
@torch.inference_mode()
def test_each_branch_of_a_mode(name, architecture):
    """A host picks its kernels by the GPU, and ours run anywhere, so one GPU tries them all."""
    mode = host_modes.MODES[name]
    tokens = 16300 + -16300 % mode.multiple
    q, k, v = (x.transpose(1, 2) for x in Shape(1, 12, tokens, tokens, 128).inputs("cuda"))
    call = mode.prepare(checkout_of(mode.host), architecture, q, k)
    with recipes_run("cuda") as recipes:
        call.run([q.clone(), k.clone(), v.clone()])
    has_fp16_values = architecture in ("sm80", "sm86") and name not in ("radial", "subblock")
    assert set(recipes) == {"accurate" if has_fp16_values else "fast"}
    error, public_error = host_modes.errors(call, q, k, v)
    assert error <= 1.5 * public_error
