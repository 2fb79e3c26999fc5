"""Lets CPU tensors reach an op that is registered for GPU tensors only, with any build of torch."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor

from . import runtime
from .runtime import Use

_DLPACK_CUDA = 2
_GPU_ALIGNMENT = 256  # of an allocation; on the CPU torch promises 64
# A schema cannot tell these from outputs.
_CHANGED_IN_PLACE = {
    *("query_order", "key_order", "tiers", "head_plans"),
    *("merged_out", "merged_lse", "mended_out", "mended_lse"),
    *("rows", "scales", "occupancy", "vouched_out", "vouched_lse", "unserved"),
}


class _DlpackHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int), ("index", ctypes.c_int))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_gpu_tensor(tensor: Tensor, index: int) -> Tensor:
    """The same host memory under the device "cuda:index". No op of torch's own can use it."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    head = _DlpackHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.type, head.index = _DLPACK_CUDA, index
    with nullcontext() if torch.cuda.is_available() else mock.patch("torch.cuda._lazy_init"):
        return torch.from_dlpack(capsule)


def _aligned_copy(tensor: Tensor) -> Tensor:
    """The same view of a copy of its storage, which starts where a GPU's allocation could."""
    storage = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    room = storage.new_empty(len(storage) + _GPU_ALIGNMENT)
    first = -room.data_ptr() % _GPU_ALIGNMENT
    room[first : first + len(storage)] = storage
    offset = first // tensor.element_size() + tensor.storage_offset()
    return tensor.new_empty(0).set_(room.untyped_storage(), offset, tensor.shape, tensor.stride())


@contextmanager
def _on_device(tensor: Tensor, index: int, use: Use) -> Iterator[Tensor]:
    copy = _aligned_copy(tensor)
    with runtime.mapped(copy, use):
        yield as_gpu_tensor(copy, index)
    if use != Use.INPUT:
        tensor.copy_(copy)


def _use_of(formal: torch.Argument) -> Use:
    if not formal.is_write:
        return Use.INPUT
    return Use.INPUT_AND_OUTPUT if formal.name in _CHANGED_IN_PLACE else Use.OUTPUT


@contextmanager
def serving_cpu_tensors(op: torch._ops.OpOverload, target: str) -> Iterator[None]:
    """Give `op` a CPU kernel that calls its GPU kernel, on the mock device of `target`.

    Its outputs start as poison, and tensors that the schema does not let it write are read-only.
    """
    index = runtime.TARGETS.index(target)

    def forward(*arguments: object) -> object:
        with ExitStack() as stack:
            moved = [
                stack.enter_context(_on_device(x, index, _use_of(formal)))
                if isinstance(x, Tensor)
                else x
                for x, formal in zip(arguments, op._schema.arguments, strict=False)
            ]
            return op(*moved)

    with torch.library._scoped_library(op.namespace, "IMPL") as library:
        library.impl(op, forward, "CPU")
        yield
