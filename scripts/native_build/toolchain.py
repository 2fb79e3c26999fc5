"""Finds the compilers and ninja."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError
from .targets import Target

OLDEST_NVCC = 12  # The first major version that knows sm_90a.
NVCC_REQUIREMENT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.0.*"
PIP_CUDA_HOME = "nvidia/cu13"  # Where that requirement lands, below pip's target folder.
PRIVATE_NVCC_DIR = "build/nvcc"  # The target folder that scripts/demo and scripts/test use.

_NVCC_REMEDY = f"""\
Install the CUDA toolkit ({OLDEST_NVCC}.0 or later) and set CUDA_HOME to it, or take nvcc from PyPI:
    pip install --target "$HOME/nvcc" "{NVCC_REQUIREMENT}"
    export CUDA_HOME="$HOME/nvcc/{PIP_CUDA_HOME}"\
"""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


def find_cxx() -> Compiler:
    return cxx_of(*shlex.split(os.environ.get("CXX") or "g++"))


def cxx_of(*command: str) -> Compiler:
    banner = _output_of(*command, "--version")
    if not banner:
        raise BuildError(
            f"cannot run the C++ compiler {shlex.join(command)!r}. "
            "Install g++, or set CXX to a C++17 compiler."
        )
    return Compiler(command, version=banner.splitlines()[0])


def find_kernel_compiler(target: Target, root: Path) -> Compiler:
    if target.is_amd:
        return _find_clang(f"gfx{target.architecture}")
    nvcc = find_nvcc(root)
    known = _output_of(*nvcc.command, "--list-gpu-arch").split()
    if f"compute_{target.architecture.rstrip('af')}" not in known:
        raise BuildError(f"nvcc {nvcc.version} is too old. Set CUDA_HOME to a newer CUDA toolkit.")
    return nvcc


def find_nvcc(root: Path) -> Compiler:
    """Returns the first nvcc that runs and is new enough."""
    candidates = _nvcc_candidates(root)
    for candidate in candidates:
        if (nvcc := probe(candidate)) and int(nvcc.version.split(".")[0]) >= OLDEST_NVCC:
            return nvcc
    raise BuildError(f"found no usable nvcc (tried {', '.join(candidates)}).\n{_NVCC_REMEDY}")


def find_ninja() -> str:
    # The interpreter's own scripts are not on PATH unless its environment was activated.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if ninja is None:
        raise BuildError("found no ninja. Install it with: pip install ninja")
    return ninja


def probe(*command: str) -> Compiler | None:
    """Returns an nvcc or a clang with its version number, or None if it does not run."""
    version = re.search(r"(?:, V|clang version )(\d[\d.]+)", _output_of(*command, "--version"))
    return Compiler(command, version[1]) if version else None


def _find_clang(processor: str) -> Compiler:
    rocm = os.environ.get("ROCM_PATH") or "/opt/rocm"
    candidates = ["clang-22", f"{rocm}/llvm/bin/clang", "clang"]
    if llvm := os.environ.get("SAGEATTN_LLVM"):
        candidates = [f"{llvm}/clang-22", f"{llvm}/bin/clang-22"]
    for candidate in candidates:
        known = _output_of(candidate, "--target=amdgcn-amd-amdhsa", "--print-supported-cpus")
        if processor in known.split() and (clang := probe(candidate)):
            return clang
    raise BuildError("found no clang for this AMD GPU. Install clang 22 and lld, or set ROCM_PATH.")


def _nvcc_candidates(root: Path) -> list[str]:
    private = str(root / PRIVATE_NVCC_DIR / PIP_CUDA_HOME / "bin" / "nvcc")
    if cuda_home := os.environ.get("CUDA_HOME"):
        return [str(Path(cuda_home, "bin", "nvcc")), private]
    return [shutil.which("nvcc") or "nvcc", "/usr/local/cuda/bin/nvcc", private]


def _output_of(*command: str) -> str:
    """Returns what a command prints, or nothing if it does not run."""
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
