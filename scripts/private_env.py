"""Prepares a private virtual environment under build/, and prints a PATH that selects it.

Usage: python scripts/private_env.py [REQUIREMENT...]

The environment sees the packages of the Python that runs this script, torch above all, and never
changes them. It gains only what that Python lacks, so a complete machine needs no network.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from native_build import toolchain
from native_build.errors import BuildError
from native_build.torch_headers import OLDEST_TORCH_NAME, find_installed_torch

ROOT = Path(__file__).resolve().parents[1]
SETUPTOOLS = "setuptools>=70.1"  # As in pyproject.toml; needs no separate `wheel` package.
CPU_TORCH = "torch==2.13.0+cpu"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
# Without its version check, pip stays off the network when the requirements are already met.
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")


class PrivateEnvironment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "bin" / "python"

    def create(self) -> None:
        if not self.python.exists():
            venv.create(self.folder, symlinks=True)
        self._link_user_packages()
        if not self.succeeds("-c", "import pip") and not self.succeeds("-m", "ensurepip"):
            raise BuildError(f"{sys.executable} has neither pip nor ensurepip. Install pip.")

    def succeeds(self, *arguments: str) -> bool:
        return subprocess.run([self.python, *arguments], capture_output=True).returncode == 0

    def install(self, *arguments: str) -> None:
        print("Installing if missing:", *arguments, file=sys.stderr)
        command = [str(self.python), *PIP_INSTALL, *arguments]
        if subprocess.run(command, stdout=sys.stderr).returncode != 0:
            raise BuildError(f"pip could not install {' '.join(arguments)}")

    def _link_user_packages(self) -> None:
        # venv's own system_site_packages would skip the user's packages if they are in a venv too.
        sites = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        lines = [f"import site; site.addsitedir({path!r})\n" for path in sites]
        (own_site,) = self.folder.glob("lib/*/site-packages")
        (own_site / "user_packages.pth").write_text("".join(lines))


def environment_folder(user_torch: Path | None) -> Path:
    """One per interpreter and torch, so that a torch we installed never hides a user's own."""
    identity = repr((sys.prefix, sys.version, user_torch))
    return ROOT / "build" / "env" / hashlib.sha256(identity.encode()).hexdigest()[:8]


def has_nvidia_gpu() -> bool:
    if shutil.which("nvidia-smi") is None:
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).stdout


def install_torch(environment: PrivateEnvironment) -> None:
    if has_nvidia_gpu():
        environment.install(f"torch>={OLDEST_TORCH_NAME}")
    else:
        # PyPI's Linux torch brings gigabytes of CUDA. A mirror or a local wheel may have the CPU
        # build, so ask pip's own sources before PyTorch's index.
        print("Found no torch and no GPU: using", CPU_TORCH, file=sys.stderr)
        if not environment.succeeds(*PIP_INSTALL, CPU_TORCH):
            environment.install(CPU_TORCH, "--index-url", CPU_TORCH_INDEX)
    environment.install("numpy")  # torch warns on import without it.


def install_missing_build_tools(environment: PrivateEnvironment) -> None:
    try:
        toolchain.find_ninja()
    except BuildError:
        environment.install("ninja")
    try:
        toolchain.find_nvcc(ROOT)
    except BuildError:
        # In a folder of its own: a CUDA torch owns other parts of the same `nvidia` package.
        folder = ROOT / toolchain.PRIVATE_NVCC_DIR
        environment.install("--target", str(folder), toolchain.NVCC_REQUIREMENT)


def main(requirements: list[str]) -> None:
    user_torch = find_installed_torch()
    environment = PrivateEnvironment(environment_folder(user_torch))
    print(f"Preparing {environment.folder}", file=sys.stderr)
    environment.create()
    if user_torch is None:
        install_torch(environment)
    environment.install(SETUPTOOLS, *requirements)
    install_missing_build_tools(environment)

    # The programs of the user's packages stay in the user's scripts folder.
    programs = [str(environment.python.parent), sysconfig.get_path("scripts"), os.environ["PATH"]]
    print(os.pathsep.join(programs))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BuildError as error:
        sys.exit(f"error: {error}")
