"""The release's files, and fresh Pythons outside the checkout to install them into."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import conda
from native_build.systems import LINUX_ARM

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAIN = ROOT / "build/release/toolchain"
LINUX_WHEEL = "sageattn-*-py3-none-manylinux_2_28_x86_64.whl"
ARM_WHEEL = "sageattn-*-py3-none-manylinux_2_28_aarch64.whl"
WINDOWS_WHEEL = "sageattn-*-py3-none-win_amd64.whl"
SDIST = "sageattn-*.tar.gz"
OLDEST, NEWEST = ("3.10", "torch==2.9.1"), ("3.13", "torch")

_OURS = ("SAGEATTN_", "PYTHON", "CUDA_HOME")
_WINE_OVERRIDES = (
    "vcruntime140,vcruntime140_1,msvcp140=n",  # Torch's errors crash with Wine's C++ runtime.
    "wbemprox=d",  # Python 3.12 and later crash in Wine's WMI, and can do without.
    "winedbg.exe,mscoree,mshtml=d",  # These would wait for a person.
)
_COUNT_CUDA_OPS = """
import torch, sageattn
ops = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
print(sum(op.startswith("sageattn::") for op in ops))
"""


def released(pattern):
    files = list((ROOT / "dist").glob(pattern))
    assert len(files) == 1, f"dist/ must hold one {pattern}; run scripts/release"
    return files[0]


@dataclass
class Python:
    folder: Path
    command: list
    variables: dict

    def run(self, *arguments, succeeds=True, **variables):
        """Returns all that it prints."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_OURS)}
        result = subprocess.run(
            [*self.command, *arguments],
            cwd=self.folder,
            env=inherited | self.variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3600,
        )
        print(result.stdout)
        assert (result.returncode == 0) == succeeds
        return result.stdout

    def pip(self, *arguments, **options):
        return self.run("-m", "pip", *arguments, **options)

    def assert_runs_sageattn(self):
        assert "site-packages" in self.run("-m", "sageattn", "info")
        assert self.run("-c", _COUNT_CUDA_OPS).split()[-1] != "0"
        assert "fast on " in self.run("-m", "sageattn")


def linux_python(folder, version, *requirements):
    """With no program but its own on PATH."""
    python = conda.install(folder, [f"python={version}"]) / "bin/python"
    _uv_install("--python", python, "pip", *requirements)
    return Python(folder, [python], {"PATH": str(python.parent)})


def arm_python(folder, version, *requirements):
    """Under qemu, on the release's sysroot, whose glibc is the oldest that the wheel allows."""
    qemu = conda.install(folder / "qemu", ["qemu-execve-aarch64"]) / "bin/qemu-execve-aarch64"
    packages = [f"python={version}", "libstdcxx"]  # torch expects the system to have the second.
    prefix = conda.install(folder / "python", packages, platform="linux-aarch64")
    target = ["--python-platform=aarch64-manylinux_2_28", f"--python-version={version}"]
    site = prefix / f"lib/python{version}/site-packages"
    _uv_install(*target, "--only-binary=:all:", "--target", site, "pip", *requirements)
    sysroot = TOOLCHAIN / LINUX_ARM.triple / "sysroot"
    options = ["-L", sysroot, "-E", f"LD_LIBRARY_PATH={prefix}/lib", "-cpu", "neoverse-n1"]
    return Python(folder, [qemu, *options, prefix / "bin/python"], {})


def windows_python(folder, version, *requirements):
    conda.install(folder, [f"python={version}"], platform="win-64")
    target = ["--python-platform=windows", f"--python-version={version}", "--only-binary=:all:"]
    _uv_install(*target, "--target", folder / "Lib/site-packages", "pip", *requirements)
    variables = {
        "WINEPREFIX": str(folder.parent / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": ";".join(_WINE_OVERRIDES),
        "KMP_AFFINITY": "disabled",  # Or OpenMP aborts under Wine.
        "LC_ALL": "C.UTF-8",
        "PYTHONIOENCODING": "utf-8",
    }
    return Python(folder, ["wine", folder / "python.exe"], variables)


def _uv_install(*arguments):
    # uv links packages from its cache, where pip would unpack gigabytes for each environment.
    subprocess.run(["uv", "pip", "install", "--quiet", *arguments], check=True)
