"""The mock HIP runtime, seen from Python: its devices, the memory it may touch, and launches."""

import ctypes
import enum
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from typing import NamedTuple

from torch import Tensor

from sageattn._core import targets

from . import toolchain

# One device for each, so a device's index is its target's here.
TARGETS = tuple(name for name, target in targets.TARGETS.items() if target.is_amd)
GENERATIONS = ("gfx1100", "gfx1151", "gfx1201")  # one target of each instruction set


class HipError(RuntimeError):
    pass


class Use(enum.IntEnum):
    """GlobalMemory::Use in interpreter/memory.h."""

    INPUT = 0
    OUTPUT = 1  # poison until it is written
    INPUT_AND_OUTPUT = 2


class Buffer(NamedTuple):
    tensor: Tensor
    use: Use


def reads(tensor: Tensor) -> Buffer:
    return Buffer(tensor, Use.INPUT)


def writes(tensor: Tensor) -> Buffer:
    return Buffer(tensor, Use.OUTPUT)


class Executed(NamedTuple):
    kernel: str
    times: int  # summed over waves
    text: str


@functools.cache
def library() -> ctypes.CDLL:
    """Load the runtime. From then on, dlopen("libtorch_hip.so", RTLD_NOLOAD) finds it."""
    objdump = toolchain.find_llvm().objdump
    return with_devices(ctypes.CDLL(str(toolchain.build_runtime())), str(objdump))


def with_devices(hip: ctypes.CDLL, objdump: str) -> ctypes.CDLL:
    hip.hipGetErrorString.restype = c_char_p
    hip.rdna_set_disassembler(objdump.encode())
    for target in TARGETS:
        hip.rdna_add_device(target.encode())
    return hip


def call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        raise HipError(library().hipGetErrorString(status).decode())


@contextmanager
def mapped(tensor: Tensor, use: Use) -> Iterator[None]:
    """Let kernels touch a CPU tensor, from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    data = c_void_p(tensor.data_ptr())
    call("rdna_map", data, c_uint64(elements * tensor.element_size()), use)
    try:
        yield
    finally:
        call("rdna_unmap", data)


@contextmanager
def on_stream(target: str, handle: int) -> Iterator[None]:
    """As `torch.cuda.stream`. This thread's launches on any other stream are then refused."""
    call("rdna_set_stream", TARGETS.index(target), c_void_p(handle))
    try:
        yield
    finally:
        call("rdna_set_stream", TARGETS.index(target), None)


def last_stream(target: str) -> int | None:
    stream = c_void_p()
    call("rdna_last_stream", TARGETS.index(target), byref(stream))
    return stream.value


def take_profile() -> list[Executed]:
    """The instructions that were executed since the last call, in program order."""
    text = c_char_p()
    call("rdna_take_profile", byref(text))
    rows = (line.split("\t") for line in (text.value or b"").decode().splitlines())
    return [Executed(kernel, int(times), instruction) for kernel, times, instruction in rows]


class Module:
    """A code object on the device of its target."""

    def __init__(self, code: bytes, target: str) -> None:
        self.device, self.handle = TARGETS.index(target), c_void_p()
        call("hipSetDevice", self.device)
        call("hipModuleLoadData", byref(self.handle), code)

    @classmethod
    def from_source(cls, source: str, target: str) -> "Module":
        return cls(toolchain.compile_kernels(source, target), target)

    def function(self, name: str) -> c_void_p:
        function = c_void_p()
        call("hipModuleGetFunction", byref(function), self.handle, name.encode())
        return function

    def launch(self, name: str, *arguments: object, blocks: int = 1, lds_bytes: int = 0) -> None:
        """Run a kernel at its launch bound. An argument is a Buffer or a ctypes value."""
        function, threads, stream = self.function(name), c_int(), c_void_p()
        call("hipSetDevice", self.device)
        call("hipFuncGetAttribute", byref(threads), 0, function)
        call("aoti_torch_get_current_cuda_stream", self.device, byref(stream))
        values = [c_void_p(x.tensor.data_ptr()) if isinstance(x, Buffer) else x for x in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        with ExitStack() as stack:
            for argument in arguments:
                if isinstance(argument, Buffer):
                    stack.enter_context(mapped(*argument))
            shape = (blocks, 1, 1, threads, 1, 1)
            call("hipModuleLaunchKernel", function, *shape, lds_bytes, stream, pointers, None)
