"""The compilers of a release, pinned so that two releases of one commit have the same kernels."""

from pathlib import Path

import conda
from native_build.errors import BuildError
from native_build.systems import LINUX, WINDOWS, System
from native_build.targets import Target
from native_build.toolchain import Compiler, cxx_of, probe

_PACKAGES = [
    "cuda-nvcc-impl==12.9.86",  # The last CUDA 12: CUDA 13's kernels need driver 580.
    "gxx_impl_linux-64==13.4.0",
    "sysroot_linux-64==2.28",  # The glibc of manylinux_2_28.
    "gxx_impl_linux-aarch64==14.3.0",
    "sysroot_linux-aarch64==2.28",
    "gxx_impl_win-64==15.2.0",  # A MinGW that allocates from the UCRT, as torch does.
    "clang-22==22.1.5",
    "lld==22.1.6",
    "llvm-tools-22==22.1.6",  # The RDNA emulator's disassembler.
]


class Toolchain:
    def __init__(self, folder: Path) -> None:
        self.programs = conda.install(folder, _PACKAGES) / "bin"
        self.linux_cxx = str(self.programs / f"{LINUX.triple}-g++")

    def cxx(self, system: System) -> Compiler:
        """With a static C++ runtime: the user's is older than ours, or on Windows absent."""
        static = "-static" if system == WINDOWS else "-static-libstdc++"
        return cxx_of(str(self.programs / f"{system.triple}-g++"), static, "-s")

    def kernel_compiler(self, target: Target) -> Compiler:
        name, *options = ["clang-22"] if target.is_amd else ["nvcc", "-ccbin", self.linux_cxx]
        if compiler := probe(str(self.programs / name), *options):
            return compiler
        raise BuildError(f"{name} does not run. Delete {self.programs.parent} to fetch it again.")
