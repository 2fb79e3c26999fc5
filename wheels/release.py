"""Builds and audits everything that a release consists of, into dist/. Run by scripts/release."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from audit import audit
from native_build import pipeline
from native_build.errors import BuildError
from native_build.ninja_file import Job
from native_build.systems import SYSTEMS, WINDOWS, System
from native_build.targets import TARGETS
from native_build.torch_headers import fetch_oldest_headers
from node_pack import pack_nodes
from toolchain import Toolchain

ROOT = Path(__file__).resolve().parents[1]
STATE = Path("build/release")


def run(*command: str | Path, **variables: str) -> None:
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode != 0:
        raise BuildError(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")


def compile_for(system: System, toolchain: Toolchain) -> Path:
    """Returns a folder that holds the system's library and every code object."""
    kernels = {target: toolchain.kernel_compiler(target) for target in TARGETS}
    cxx, torch = toolchain.cxx(system), fetch_oldest_headers(ROOT)
    job = Job(kernels, system, cxx, torch, STATE / "objects")
    folder = ROOT / STATE / system.name
    pipeline.run(job, ROOT, folder, pipeline.is_strict(default=True))
    if system != WINDOWS:  # conda's g++ points whatever it links at its own folder.
        run("patchelf", "--remove-rpath", folder / system.library)
    return folder


def package(project: Path, scratch: Path, **variables: str) -> tuple[Path, Path]:
    """Returns an sdist and the wheel made from it, which shows that the sdist is complete."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, project, **variables)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def release(scratch: Path) -> Path:
    """Returns a new folder with the release's files."""
    toolchain = Toolchain(ROOT / STATE / "toolchain")
    files = scratch / "dist"
    files.mkdir()

    for system in SYSTEMS:
        native = compile_for(system, toolchain)
        # The second variable is how a cross build names its wheel's platform to setuptools.
        variables = {"SAGEATTN_PREBUILT": str(native), "_PYTHON_HOST_PLATFORM": system.tag}
        sdist, wheel = package(ROOT, scratch, **variables)
        audit(wheel)
        shutil.copy(wheel, files)
        pack_nodes(wheel, files)
    shutil.copy(sdist, files)

    for recipe in ROOT.glob("wheels/*/pyproject.toml"):
        shutil.copy(package(recipe.parent, scratch)[1], files)
    return files


def main() -> None:
    dist = ROOT / "dist"
    shutil.rmtree(dist, ignore_errors=True)  # A release that fails leaves nothing to publish.
    with tempfile.TemporaryDirectory() as scratch:
        shutil.move(release(Path(scratch)), dist)
    for file in sorted(dist.iterdir()):
        print(f"{file.stat().st_size / 1e6:6.2f} MB  {file.relative_to(ROOT)}")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(f"error: {error}")
