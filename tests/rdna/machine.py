"""Runs the public calls on an emulated GPU, with the library and kernels that the package ships."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from sageattn import _dispatch, _ops

from . import runtime, torch_bridge

_native = torch.ops.sageattn


def hardware_of(target: str):
    """What the package makes of this GPU under ROCm's torch."""
    facts = SimpleNamespace(gcnArchName=f"{target}:xnack-", multi_processor_count=8)
    with (
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.object(torch.cuda, "get_device_properties", lambda _: facts),
    ):
        return _ops.hardware_of(torch.device("cuda", 0))


@contextmanager
def emulating(target: str) -> Iterator[None]:
    """CPU tensors are planned for as this GPU's, and its code objects compute on them."""
    runtime.library()
    hardware = hardware_of(target)
    assert hardware.architecture, f"this build has no kernels for {target}"
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(_ops, "hardware_of", lambda _: hardware))
        for op in (_native._attend, _native._quantize, _native._attend_quantized):
            stack.enter_context(torch_bridge.serving_cpu_tensors(op.default, target))
        _dispatch._route.cache_clear()
        stack.callback(_dispatch._route.cache_clear)
        yield


def kernels_run() -> set[str]:
    """The kernels that have executed instructions since the last call, without their prefix."""
    return {each.kernel.removeprefix("sageattn_") for each in runtime.take_profile()}
