"""What a wave executes for 64 unmasked keys, and an estimate of the share that is WMMA."""

import re
from collections import Counter
from typing import NamedTuple

import torch

from sageattn._backends.native import attention as native
from sageattn._core.recipes import RECIPES
from sageattn._core.types import Options, Plan

from . import machine, runtime

_STEP_KEYS = 64  # the unit of the counts; a step of `fast` is two
_MORE_STEPS = 16  # a whole period of the work that `fast` does only now and then
_WAITS_AND_HINTS = re.compile(r"s_(wait|delay_alu|clause|nop)")


class HotLoop(NamedTuple):
    products: float  # WMMA instructions
    product_cycles: float
    others: float  # every other instruction but waits and hints

    @property
    def wmma_share(self) -> float:
        """As if the others took one cycle each, overlapped nothing and never stalled."""
        return self.product_cycles / (self.product_cycles + self.others)


def measure(target: str, kernel: str, head_dim: int) -> HotLoop:
    """The difference between two emulated calls. `kernel` is a name such as "exact_float16"."""
    plan = Plan(RECIPES[kernel.split("_")[0]], target)
    dtype = torch.bfloat16 if kernel == "exact_bfloat16" else torch.float16
    with machine.emulating(target):
        short, long = (_executed(plan, dtype, head_dim, steps) for steps in (2, 2 + _MORE_STEPS))
    scale = 1 / (long["s_endpgm"] * _MORE_STEPS)  # each wave ends once
    step = {opcode: (long[opcode] - short[opcode]) * scale for opcode in long | short}
    products = {opcode: step.pop(opcode) for opcode in list(step) if opcode.startswith("v_wmma")}
    return HotLoop(
        sum(products.values()),
        sum(times * _cycles(target, opcode) for opcode, times in products.items()),
        sum(times for opcode, times in step.items() if not _WAITS_AND_HINTS.match(opcode)),
    )


def _executed(plan: Plan, dtype: torch.dtype, head_dim: int, steps: int) -> Counter[str]:
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, 1, rows, head_dim, generator=generator, dtype=dtype)
        for rows in (64, steps * _STEP_KEYS, steps * _STEP_KEYS)
    )
    runtime.take_profile()
    native.launch(plan, q, k, v, None, Options())
    opcodes: Counter[str] = Counter()
    for kernel, times, text in runtime.take_profile():
        if kernel.startswith(f"sageattn_attend_{plan.recipe.label}"):
            opcodes[text.split()[0]] += times
    return opcodes


def _cycles(target: str, opcode: str) -> int:
    """As AMD's matrix instruction calculator gives them."""
    if target.startswith("gfx11"):
        return 32
    return 8 if opcode.endswith(("iu8", "fp8")) else 16
