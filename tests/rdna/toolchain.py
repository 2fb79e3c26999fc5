"""Finding LLVM, and building device code and the mock runtime. Products are cached by content."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CACHE = ROOT / "build" / "rdna"
HIP_HEADERS = ROOT / "csrc" / "hip"

_DEVICE_FLAGS = [
    *("-x", "hip", "-std=c++17", "-O3", "-ffp-contract=off", "-Wall", "-Werror"),
    *("-nogpuinc", "-nogpulib", "--cuda-device-only", "--no-gpu-bundle-output"),
    *("-fuse-cuid=none", "-mcode-object-version=5", f"-I{HIP_HEADERS}"),
]
_PRELUDE = """
#include "wmma.h"
using namespace sageattn;
#define KERNEL(threads) \\
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
"""
# The host's vector unit executes a wave's 32 lanes, and must not fuse what the GPU would not.
_HOST_FLAGS = [
    *("-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-trapping-math", "-fPIC", "-fvisibility=hidden", "-Wall"),
]


class MissingToolError(RuntimeError):
    pass


class Llvm(NamedTuple):
    clang: Path
    objdump: Path


@functools.cache
def find_llvm() -> Llvm:
    """LLVM 22 from the folder that SAGEATTN_LLVM names, or else from PATH."""
    folder = os.environ.get("SAGEATTN_LLVM")
    search = f"{folder}{os.pathsep}{Path(folder, 'bin')}" if folder else None

    def find(tool: str) -> Path:
        if path := shutil.which(f"{tool}-22", path=search):
            return Path(path)
        raise MissingToolError(
            f"needs {tool}-22 on PATH or in SAGEATTN_LLVM; tests/rdna/README.md says how to get it"
        )

    return Llvm(find("clang"), find("llvm-objdump"))


def compile_kernels(source: str, target: str, *flags: str) -> bytes:
    """The code object of HIP source that sees csrc/hip, and starts kernels with KERNEL(threads)."""
    command = [str(find_llvm().clang), *_DEVICE_FLAGS, *flags, f"--offload-arch={target}", "-"]
    return _cached(command, sorted(HIP_HEADERS.glob("*.h")), ".co", _PRELUDE + source).read_bytes()


def compile_for_host(source: str) -> Path:
    """A shared library of freestanding C++, from the compiler that builds the kernels."""
    flags = ["-x", "c++", "-O1", "-march=native", "-ffp-contract=off", "-fPIC"]
    link = ["-shared", "-nostdlib", "-fuse-ld=lld"]
    return _cached([str(find_llvm().clang), *flags, *link, "-"], [], ".so", source)


def build_runtime() -> Path:
    """The mock runtime, whose soname is that of ROCm torch's library."""
    compiler = os.environ.get("CXX", "c++")
    headers = sorted(HERE.rglob("*.h"))

    def compile_one(source: Path) -> str:
        return str(_cached([compiler, *_HOST_FLAGS, "-c", str(source)], [source, *headers], ".o"))

    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", 0)) or os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sorted(HERE.rglob("*.cpp"))))
    return _cached([compiler, "-shared", "-Wl,-soname,libtorch_hip.so", *objects], [], ".so")


def _cached(command: Sequence[str], inputs: Iterable[Path], suffix: str, stdin: str = "") -> Path:
    """Run a compiler unless its product is there. The machine counts, for -march=native."""
    key = repr((platform.node(), command, stdin, [path.read_bytes() for path in inputs]))
    product = CACHE / (hashlib.sha256(key.encode()).hexdigest()[:20] + suffix)
    if product.exists():
        return product
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        partial = Path(folder, product.name)  # parallel test runs must not see half a file
        done = subprocess.run(
            [*command, "-o", partial], input=stdin, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
        partial.replace(product)
    return product
