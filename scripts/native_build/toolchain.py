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

OLDEST_NVCC = 12  # The first major version that knows sm_90a.
NVCC_REQUIREMENT = "cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.0.*"
PIP_CUDA_HOME = "nvidia/cu13"  # Where that requirement lands, below pip's target folder.
PRIVATE_NVCC_DIR = "build/nvcc"  # The target folder that scripts/demo and scripts/test use.

_NVCC_REMEDY = f"""\
Install the CUDA toolkit ({OLDEST_NVCC}.0 or later) and set CUDA_HOME to it, or take nvcc from PyPI:
    pip install --target "$HOME/nvcc" "{NVCC_REQUIREMENT}"
    export CUDA_HOME="$HOME/nvcc/{PIP_CUDA_HOME}"
"""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


def find_cxx() -> Compiler:
    command = tuple(shlex.split(os.environ.get("CXX") or "g++"))
    banner = _version_banner(command)
    if not banner:
        raise BuildError(
            f"cannot run the C++ compiler {shlex.join(command)!r}. "
            "Install g++, or set CXX to a C++17 compiler."
        )
    return Compiler(command, version=banner.splitlines()[0])


def find_nvcc(root: Path) -> Compiler:
    """Returns the first nvcc that runs and is new enough."""
    candidates = _nvcc_candidates(root)
    for candidate in candidates:
        version = re.search(r"\bV((\d+)\.[\d.]+)", _version_banner((candidate,)))
        if version and int(version[2]) >= OLDEST_NVCC:
            return Compiler((candidate,), version=version[1])
    raise BuildError(f"found no usable nvcc (tried {', '.join(candidates)}).\n{_NVCC_REMEDY}")


def find_ninja() -> str:
    # The interpreter's own scripts are not on PATH unless its environment was activated.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if ninja is None:
        raise BuildError("found no ninja. Install it with: pip install ninja")
    return ninja


def _nvcc_candidates(root: Path) -> list[str]:
    private = str(root / PRIVATE_NVCC_DIR / PIP_CUDA_HOME / "bin" / "nvcc")
    if cuda_home := os.environ.get("CUDA_HOME"):
        return [str(Path(cuda_home, "bin", "nvcc")), private]
    return [shutil.which("nvcc") or "nvcc", "/usr/local/cuda/bin/nvcc", private]


def _version_banner(command: tuple[str, ...]) -> str:
    """Returns what `--version` prints, or nothing if the command does not run."""
    try:
        return subprocess.check_output([*command, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
