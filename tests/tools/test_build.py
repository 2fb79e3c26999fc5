"""The build's own logic, on a miniature project compiled with the real toolchain."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from native_build import ptxas_report, targets, toolchain
from native_build.errors import BuildError
from native_build.ninja_file import code_objects
from native_build.pipeline import build
from native_build.targets import TARGETS, Target, select_targets
from native_build.torch_headers import DOWNLOAD_DIR, find_headers, find_installed_torch
from support import ROOT

SM90 = select_targets("sm90")
PRODUCTS = {"build.json", "libsageattn.so", *(path.name for path in code_objects(SM90))}
FUTURE_GPU = Target("sm990", "csrc/cuda/sm90/kernels.cu", "990", (64,))
AMD_GPU = Target("gfx1100", "csrc/hip/kernel.hip", "1100", (64,))

# With 2048 threads on a multiprocessor, each gets 32 registers to hold its live values.
KERNEL = """
#include "live_values.h"
extern "C" __global__ void __launch_bounds__(1024, 2) hold(volatile int* data) {
  int values[kLiveValues];
#pragma unroll
  for (int i = 0; i < kLiveValues; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < kLiveValues; ++i) data[i] = values[kLiveValues - 1 - i];
}
"""
AMD_KERNEL = """
#include "live_values.h"
__attribute__((global)) void store(int* data) { *data = kLiveValues; }
"""
AMD_KERNEL_WITH_SCRATCH = """
extern "C" __attribute__((global)) void pick(int* data) {
  volatile int values[999];
  values[data[0]] = 1, *data = values[data[1]];
}
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def set_live_values(project, count):
    write(project / "csrc/live_values.h", f"constexpr int kLiveValues = {count};\n")


def modification_times(project):
    return {path: path.stat().st_mtime_ns for path in project.glob("build/native/*.cubin")}


def built_targets(folder):
    return json.loads((folder / "build.json").read_text())["targets"]


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    monkeypatch.delenv("SAGEATTN_PREBUILT", raising=False)
    monkeypatch.delenv("SAGEATTN_TARGETS", raising=False)


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "a project"
    write(root / "csrc/host/ops.cpp", "int answer() { return 42; }\n")
    for unit in SM90[0].units:
        write(root / unit.source, KERNEL)
    set_live_values(root, 4)
    (root / "build").mkdir()
    (root / toolchain.PRIVATE_NVCC_DIR).symlink_to(ROOT / toolchain.PRIVATE_NVCC_DIR)
    monkeypatch.setenv("SAGEATTN_TARGETS", "sm90")
    monkeypatch.setenv("SAGEATTN_STRICT", "1")
    return root


def test_a_rebuild_compiles_only_what_changed(project):
    build(project, project / "out")
    first = modification_times(project)
    build(project, project / "out")
    assert modification_times(project) == first

    set_live_values(project, 5)
    build(project, project / "out")
    assert all(time > first[path] for path, time in modification_times(project).items())


def test_a_spill_warns_and_fails_a_strict_build_that_compiles_nothing(project, monkeypatch, capfd):
    set_live_values(project, 64)
    monkeypatch.delenv("SAGEATTN_STRICT")
    build(project, project / "lenient")
    assert "sm90_d64.cubin: hold spills registers" in capfd.readouterr().err
    assert {path.name for path in (project / "lenient").iterdir()} == PRODUCTS

    monkeypatch.setenv("SAGEATTN_STRICT", "1")
    with pytest.raises(BuildError, match="hold spills registers"):
        build(project, project / "strict")
    assert "no work to do" in capfd.readouterr().out
    assert not (project / "strict").exists()


def test_a_compile_error_is_shown(project, capfd):
    set_live_values(project, "undeclared_name")
    with pytest.raises(BuildError, match="compilation failed"):
        build(project, project / "out")
    assert "undeclared_name" in capfd.readouterr().out


def test_a_target_with_no_compiler_is_left_out_unless_asked_for(project, monkeypatch, capfd):
    monkeypatch.setattr(targets, "TARGETS", (*SM90, FUTURE_GPU))
    monkeypatch.delenv("SAGEATTN_TARGETS")
    build(project, project / "out")
    assert "leaving out sm990: nvcc" in capfd.readouterr().err
    assert built_targets(project / "out") == ["sm90"]

    monkeypatch.setenv("SAGEATTN_TARGETS", "sm90,sm990")
    with pytest.raises(BuildError, match=r"cannot build sm990: nvcc \S+ is too old"):
        build(project, project / "out")


@pytest.fixture
def for_amd(project, monkeypatch):
    try:
        toolchain.find_kernel_compiler(AMD_GPU, project)
    except BuildError as reason:
        pytest.skip(str(reason))
    monkeypatch.setattr(targets, "TARGETS", (AMD_GPU,))
    monkeypatch.setenv("SAGEATTN_TARGETS", "gfx1100")


def test_scratch_memory_fails_a_strict_amd_build(project, for_amd, monkeypatch):
    monkeypatch.setenv("SAGEATTN_STRICT", "1")
    write(project / AMD_GPU.source, AMD_KERNEL_WITH_SCRATCH)
    with pytest.raises(BuildError, match=r"gfx1100_d64\.co: pick uses scratch memory: [1-9]"):
        build(project, project / "out")


def test_an_amd_target_is_built_by_clang(project, for_amd, capsys):
    write(project / AMD_GPU.source, AMD_KERNEL)
    build(project, project / "out")
    assert not capsys.readouterr().err
    first = (project / "out/gfx1100_d64.co").read_bytes()
    assert b"amdgcn-amd-amdhsa--gfx1100" in first

    set_live_values(project, 5)
    build(project, project / "out")
    assert (project / "out/gfx1100_d64.co").read_bytes() != first


def test_a_prebuilt_folder_needs_no_compiler(project, monkeypatch):
    build(project, project / "first")
    monkeypatch.setenv("SAGEATTN_PREBUILT", "first")
    monkeypatch.setenv("CXX", os.devnull)
    build(project, project / "second")
    assert {path.name for path in (project / "second").iterdir()} == PRODUCTS


def test_a_wheel_serves_every_python_and_holds_nothing_stale(project):
    shutil.copytree(ROOT / "scripts", project / "scripts")
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in"):
        shutil.copy(ROOT / name, project)
    write(project / "README.md", "")
    write(project / "sageattn/__init__.py", "")
    write(project / "sageattn/_core/version.py", 'VERSION = "1.2.3"\n')
    table = "sageattn/_core/targets.py"  # the build reads it
    write(project / table, (ROOT / table).read_text())
    write(project / "sageattn/_native/sm1_d64.cubin", "left by an in-place build")
    write(project / "sageattn/deleted.py", "")
    build_wheel = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build_wheel], cwd=project, check=True)
    (project / "sageattn/deleted.py").unlink()
    subprocess.run([sys.executable, "-c", build_wheel], cwd=project, check=True)

    (path,) = project.glob("dist/sageattn-1.2.3-py3-none-linux_*.whl")
    with zipfile.ZipFile(path) as wheel:
        packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
        summary = json.loads(wheel.read("sageattn/_native/build.json"))
    assert packaged == {"sageattn/__init__.py", *(f"sageattn/_native/{name}" for name in PRODUCTS)}
    assert summary.keys() == {"targets", "nvcc", "cxx"}
    assert summary["targets"] == ["sm90"]


@pytest.mark.parametrize(
    "line",
    [
        "ptxas info    : (C7508) 'setmaxnreg' ignored; unable to determine register count at entry",
        "ptxas info    : (C7510) wgmma.mma_async instructions are serialized",
        "ptxas info    : (C7511) wgmma.mma_async instructions are serialized",
        "ptxas warning : (C7512) wgmma.mma_async instructions are serialized",
        "ptxas info    : (C7514) Potential Performance Loss: for a reason with another number",
    ],
)
def test_lost_performance_is_a_defect(line):
    assert ptxas_report.performance_defects(f"ptxas info    : 0 bytes gmem\n{line}\n") == [line]


def test_a_stack_frame_and_an_ordinary_warning_are_no_defects():
    warning = 'sm90.cu(5): warning #177-D: variable "x" was declared but never referenced'
    report = (
        f"{warning}\n"
        "ptxas info    : Function properties for kernel\n"
        "    40 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
    )
    assert ptxas_report.performance_defects(report) == []
    assert ptxas_report.other_diagnostics(report) == warning


def test_all_targets_are_built_unless_narrowed():
    assert select_targets("") == list(TARGETS)
    assert [target.name for target in select_targets(" sm90, sm90")] == ["sm90"]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("SAGEATTN_TARGETS", "sm90,sm9", "unknown target 'sm9'; the targets are: .*sm90"),
        ("SAGEATTN_STRICT", "yes", "SAGEATTN_STRICT must be 0 or 1"),
        ("SAGEATTN_PREBUILT", "nowhere", "nowhere, which scripts/release did not make"),
        ("CXX", os.devnull, r"Install g\+\+"),
        ("CUDA_HOME", os.devnull, "(?s)no usable nvcc.*pip install"),
    ],
)
def test_a_bad_setting_names_its_remedy(tmp_path, monkeypatch, variable, value, message):
    monkeypatch.setattr(targets, "TARGETS", SM90)
    monkeypatch.setenv(variable, value)
    with pytest.raises(BuildError, match=message):
        build(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(("version", "folder"), [("2.9.1", DOWNLOAD_DIR), ("2.10.0", "torch")])
def test_the_oldest_torch_builds_with_newer_headers(tmp_path, monkeypatch, version, folder):
    write(tmp_path / "torch/version.py", f"__version__ = '{version}'\n")
    (tmp_path / DOWNLOAD_DIR).mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert find_headers(tmp_path) == tmp_path / folder


def test_an_old_torch_is_refused(tmp_path, monkeypatch):
    write(tmp_path / "torch/version.py", "__version__ = '2.8.0+cu128'\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BuildError, match=r"needs torch 2\.9 or later.* is torch 2\.8"):
        find_installed_torch()
