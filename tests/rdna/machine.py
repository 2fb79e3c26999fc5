"""Runs the public calls on an emulated GPU, with the library and kernels that the package ships."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from sageattn._backends.native import library
from sageattn._core.types import Hardware
from sageattn._ops import dispatch

from . import marks, runtime, torch_bridge

_LAUNCHING_OPS = (
    *("_attend", "_quantize", "_attend_quantized"),
    *("_regroup", "_attend_selected", "_attend_blocks"),
    *("_attend_pages", "_decode", "_merge", "_mend_rows"),
    *("_edit_cache", "_widen_cache", "_survey_cache", "_decode_bytes", "_vouch"),
)
_real_hardware_of = library.hardware_of


def hardware_of(target: str) -> Hardware:
    """What the package makes of this GPU under ROCm's torch."""
    facts = SimpleNamespace(gcnArchName=f"{target}:xnack-", multi_processor_count=8)
    with (
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: facts),
    ):
        return _real_hardware_of(torch.device("cuda", 0))


def require_kernels(target: str) -> None:
    if target not in library.BUILT_TARGETS:
        marks.skip_unless_required(f"this build has no kernels for {target}")


@contextmanager
def emulating(target: str, with_self_check: bool = True) -> Iterator[None]:
    """CPU tensors are planned for as this GPU's, and its code objects compute on them."""
    runtime.library()
    require_kernels(target)
    hardware = hardware_of(target)
    if not with_self_check:
        hardware = hardware._replace(target=hardware.target._replace(needs_self_check=False))
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(library, "hardware_of", lambda _: hardware))
        stack.enter_context(mock.patch.object(library, "identity_of", lambda _: (target,)))
        for name in _LAUNCHING_OPS:
            op = getattr(torch.ops.sageattn, name).default
            stack.enter_context(torch_bridge.serving_cpu_tensors(op, target))
        dispatch.forget_plans()
        stack.callback(dispatch.forget_plans)
        kernels_run()  # forget earlier ones
        yield


def kernels_run() -> set[str]:
    """The kernels that have executed instructions since the last call, without their prefix."""
    return {each.kernel.removeprefix("sageattn_") for each in runtime.take_profile()}


def kernels_in(target: str, unit: str) -> set[str]:
    """Those of a code object, such as "d64" or "decode"."""
    code = (library.NATIVE / f"{target}_{unit}.co").read_bytes()
    return {name.decode() for name in re.findall(rb"sageattn_(\w+)\.kd", code)}
