"""The build from start to end: compile, check the kernels, copy the results into the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from . import ninja_file, ptxas_report
from .errors import BuildError
from .targets import select_targets
from .toolchain import find_cxx, find_ninja, find_nvcc
from .torch_headers import find_torch_headers


def build(root: Path, destination: Path) -> None:
    """Builds the project at `root`, and replaces the folder `destination` with the results."""
    targets = select_targets(os.environ.get("SAGEATTN_TARGETS", ""))
    strict = _is_strict()
    cxx, nvcc = find_cxx(), find_nvcc(root)

    ninja_text = ninja_file.render(
        host_sources=sorted(path.relative_to(root) for path in root.glob("csrc/host/*.cpp")),
        targets=targets,
        cxx=cxx,
        nvcc=nvcc,
        torch_headers=find_torch_headers(download_dir=root / "build" / "torch_headers"),
    )
    _run_ninja(root, ninja_text)

    code_objects = [root / path for path in ninja_file.code_objects(targets)]
    _check_kernels(code_objects, strict)

    _replace_folder(destination, [root / ninja_file.HOST_LIBRARY, *code_objects])
    names = [target.name for target in targets]
    summary = {"targets": names, "nvcc": nvcc.version, "cxx": cxx.version}
    (destination / "build.json").write_text(json.dumps(summary, indent=2) + "\n")


def _is_strict() -> bool:
    value = os.environ.get("SAGEATTN_STRICT") or "0"
    if value not in ("0", "1"):
        raise BuildError(f"SAGEATTN_STRICT must be 0 or 1, not {value!r}")
    return value == "1"


def _run_ninja(root: Path, ninja_text: str) -> None:
    path = root / ninja_file.BUILD_DIR / "build.ninja"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(ninja_text)
    if subprocess.run([find_ninja(), "-f", path], cwd=root).returncode != 0:
        raise BuildError("compilation failed; the compiler's messages are above")


def _check_kernels(code_objects: list[Path], strict: bool) -> None:
    """Reviews every code object's report, whether or not this run compiled it."""
    defects = []
    for code_object in code_objects:
        report = ninja_file.report_of(code_object).read_text()
        if diagnostics := ptxas_report.other_diagnostics(report):
            print(f"{code_object.name}:\n{diagnostics}", file=sys.stderr)
        for defect in ptxas_report.performance_defects(report):
            defects.append(f"  {code_object.name}: {defect}")
    if not defects:
        return
    message = "\n".join(["these kernels would run slower than designed:", *defects])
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
