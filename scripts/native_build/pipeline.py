"""The build from start to end: compile, check the kernels, copy the results into the package."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from . import clang_report, ninja_file, ptxas_report
from .errors import BuildError
from .ninja_file import Job
from .systems import LINUX
from .targets import Target, select_targets
from .toolchain import Compiler, find_cxx, find_kernel_compiler, find_ninja
from .torch_headers import find_headers


def build(root: Path, destination: Path) -> None:
    """Builds the project at `root` with this machine's compilers, as the environment asks."""
    if prebuilt := prebuilt_folder(root):
        if not (prebuilt / "build.json").is_file() or prebuilt.resolve() == destination.resolve():
            raise BuildError(f"SAGEATTN_PREBUILT is {prebuilt}, which scripts/release did not make")
        _replace_folder(destination, list(prebuilt.iterdir()))
        return
    if platform.system() != "Linux":
        raise BuildError(
            "sageattn compiles on Linux only. On Windows, install the win_amd64 wheel, "
            "which scripts/release builds on Linux or in WSL."
        )
    strict, cxx, kernels = is_strict(default=False), find_cxx(), _choose_kernels(root)
    run(Job(kernels, LINUX, cxx, find_headers(root)), root, destination, strict)


def run(job: Job, root: Path, destination: Path, strict: bool) -> None:
    """Does a job, and replaces the folder `destination` with its results."""
    host_sources = sorted(path.relative_to(root) for path in root.glob("csrc/host/**/*.cpp"))
    _run_ninja(root, job.folder, ninja_file.render(job, host_sources))

    code_objects = [root / path for path in ninja_file.code_objects(job.kernels, job.folder)]
    _check_kernels(code_objects, strict)

    _replace_folder(destination, [root / job.library, *code_objects])
    versions = {"clang" if t.is_amd else "nvcc": tool.version for t, tool in job.kernels.items()}
    names = [target.name for target in job.kernels]
    summary = {"targets": names, "nvcc": None, **versions, "cxx": job.cxx.version}
    (destination / "build.json").write_text(json.dumps(summary, indent=2) + "\n")


def prebuilt_folder(root: Path) -> Path | None:
    """The results of an earlier job, if they are to stand in for compiling."""
    value = os.environ.get("SAGEATTN_PREBUILT")
    return root / value if value else None


def _choose_kernels(root: Path) -> dict[Target, Compiler]:
    """Every target that SAGEATTN_TARGETS names; if it names none, those that have a compiler."""
    request = os.environ.get("SAGEATTN_TARGETS", "").strip()
    kernels = {}
    left_out: dict[str, list[str]] = {}
    for target in select_targets(request):
        try:
            kernels[target] = find_kernel_compiler(target, root)
        except BuildError as reason:
            left_out.setdefault(str(reason), []).append(target.name)
    if left_out:
        reasons = "\n".join(f"{', '.join(names)}: {reason}" for reason, names in left_out.items())
        if request or not kernels:
            raise BuildError(f"cannot build {reasons}")
        print(f"warning: leaving out {reasons}", file=sys.stderr)
    return kernels


def is_strict(default: bool) -> bool:
    value = os.environ.get("SAGEATTN_STRICT") or str(int(default))
    if value not in ("0", "1"):
        raise BuildError(f"SAGEATTN_STRICT must be 0 or 1, not {value!r}")
    return value == "1"


def _run_ninja(root: Path, folder: Path, ninja_text: str) -> None:
    path = root / folder / "build.ninja"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(ninja_text)
    jobs = ["-j", limit] if (limit := os.environ.get("MAX_JOBS")) else []
    if subprocess.run([find_ninja(), "-f", path, *jobs], cwd=root).returncode != 0:
        raise BuildError("compilation failed; the compiler's messages are above")


def _check_kernels(code_objects: list[Path], strict: bool) -> None:
    """Reviews every code object's report, whether or not this run compiled it."""
    defects = []
    for code_object in code_objects:
        report = ninja_file.report_of(code_object).read_text()
        reader = clang_report if code_object.suffix == ".co" else ptxas_report
        if diagnostics := reader.other_diagnostics(report):
            print(f"{code_object.name}:\n{diagnostics}", file=sys.stderr)
        for defect in reader.performance_defects(report):
            defects.append(f"{code_object.name}: {defect}")
    if not defects:
        return
    message = "\n  ".join(["these kernels would run slower than designed:", *defects])
    if strict:
        raise BuildError(f"{message}\nSet SAGEATTN_STRICT=0 to accept them.")
    print(f"warning: {message}", file=sys.stderr)


def _replace_folder(folder: Path, files: list[Path]) -> None:
    # Start empty: code objects of other targets must not linger, and overwriting a library in
    # place would crash any process that has it loaded.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in files:
        shutil.copy(file, folder)
