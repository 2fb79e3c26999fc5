"""Which kernels really ran."""

import contextlib
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from rdna import machine
from sageattn import reference
from sageattn._backends.native import library
from sageattn._core.recipes import RECIPES

_emulated = []  # The emulator tells of a kernel only once, and these contexts nest.


@contextlib.contextmanager
def kernels_run(device, prefix="sageattn_"):
    """A list that, on leaving, gains the kernels that ran inside, without their prefix.

    A GPU lists every launch in order, and with no prefix torch's too. The emulator lists no
    repeats. On the CPU itself a quantized call of the reference counts, as in "attend_fast".
    """
    names, device = [], torch.device(device)
    if device.type == "cuda":
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            yield names
            torch.cuda.synchronize()
        ran = (event.name for event in trace.events() if event.device_type.name == "CUDA")
        names += (name.removeprefix(prefix) for name in ran if name.startswith(prefix))
    elif (target := library.hardware_of(device).target) and target.is_amd:
        _emulated.extend(machine.kernels_run())
        start = len(_emulated)
        yield names
        _emulated.extend(machine.kernels_run())
        names += dict.fromkeys(_emulated[start:])
    else:
        run, ran = reference.run_recipe, []

        def record(recipe, *arguments, **keywords):
            ran.append(RECIPES[recipe].label)
            return run(recipe, *arguments, **keywords)

        with mock.patch.object(reference, "run_recipe", record):
            yield names
        names += (f"attend_{label}" for label in ran if label != "exact")


@contextlib.contextmanager
def recipes_run(device):
    """Only the attention kernels, each by the word after "attend_", such as "fast".

    It leaves out the exact kernel that follows each quantized one, for the guard.
    """
    recipes = []
    with kernels_run(device) as names:
        yield recipes
    recipes += (name.split("_")[1] for name in names if name.startswith("attend_"))
    for _ in range(min(recipes.count("exact"), len(recipes) - recipes.count("exact"))):
        recipes.remove("exact")
