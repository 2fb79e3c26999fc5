"""Runs the installed sageattn on emulated Radeons, under Wine, and prints what happened as JSON.

Usage: python calls.py TESTS_FOLDER DLL_FOLDER OBJDUMP
"""

import ctypes
import json
import sys
from pathlib import Path

import sageattn
from sageattn._backends.native import attention as native
from sageattn._core.recipes import RECIPES
from sageattn._core.types import Options, Plan

TESTS, DLLS, OBJDUMP = sys.argv[1:]
sys.path.append(TESTS)
from rdna import machine, runtime  # noqa: E402
from support.cases import cosine, gaussian  # noqa: E402
from support.oracle import exact  # noqa: E402

hip = runtime.with_devices(ctypes.CDLL(str(Path(DLLS, "amdhip64_7.dll"))), OBJDUMP)
runtime.library = lambda: hip
q, k, v = gaussian("cpu", 70, 300, 64)


def error_of(target):
    try:
        plan = Plan(RECIPES["fast_int8"], target)
        native.launch(plan, q, k, v, None, Options())
    except RuntimeError as error:
        return str(error)


def call(target, precision):
    """The first call also runs the self-check: masks, packed batches, two calls and sparse."""
    with machine.emulating(target), runtime.on_stream(target, 2**40):
        out = sageattn.sageattn(q, k, v, precision=precision)
    return {
        "cosine": float(cosine(out, exact(q, k, v)[0])),
        "kernels": sorted(machine.kernels_run()),
        "stream": runtime.last_stream(target),
    }


report = {"package": sageattn.__file__}
with machine.emulating("gfx1201"):
    report["no ROCm torch"] = error_of("gfx1201")
    ctypes.CDLL(str(Path(DLLS, "torch_hip.dll")))
    report["another target"] = error_of("gfx1100")
report |= {"gfx1100": call("gfx1100", "accurate"), "gfx1201": call("gfx1201", "fast")}
print(json.dumps(report))
