"""Every compiler command of the build, as a ninja file that runs from the project's root."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .systems import WINDOWS, System
from .targets import Target, Unit
from .toolchain import Compiler

BUILD_DIR = Path("build/native")

_HOST_FLAGS = (
    "-std=c++17 -O2 -fPIC -fvisibility=hidden -Wall -Wextra -Icsrc"
    " -DTORCH_TARGET_VERSION=0x0209000000000000"  # Load on torch 2.9, whatever the headers' age.
)
# Neither compiler may contract: kernels spell out the fused operations that they want.
_NVCC_FLAGS = "-std=c++17 -O3 --expt-relaxed-constexpr -Icsrc -Icsrc/cuda -fmad=false"
_CLANG_FLAGS = (
    "-x hip -std=c++17 -O3 -Icsrc -Icsrc/hip -ffp-contract=off -mcode-object-version=5"
    " -nogpuinc -nogpulib --cuda-device-only --no-gpu-bundle-output"
    " -fuse-cuid=none"  # Or two builds would differ.
    " -Rpass-analysis=kernel-resource-usage -fno-caret-diagnostics"
)

# A command that ends in its compiler's version reruns when that compiler is upgraded in place.
_RULES = """\
ninja_required_version = 1.10
builddir = {folder}

rule compile_kernels
  command = $compiler $in -o $out > $report 2>&1 || (cat $report; exit 1) # $version
  description = Compiling $out
  depfile = $out.d
  deps = gcc

rule compile_host
  command = {cxx} {host_flags} -isystem {torch}/include -MD -MF $out.d -c $in -o $out # {version}
  description = Compiling $out
  depfile = $out.d
  deps = gcc

# The library must name libtorch_cpu.so as a dependency, but an empty one will do for linking.
rule stub_torch
  command = {cxx} -shared -xc++ /dev/null -Wl,-soname,libtorch_cpu.so -o $out
  description = Linking a stub of libtorch_cpu.so

# It exports nothing, so a static C++ runtime inside it cannot mix with torch's.
rule link_linux
  command = echo '{{ local: *; }};' > $out.exports && $
    {cxx} -shared -Wl,--version-script=$out.exports -Wl,--no-as-needed $in -ldl -o $out
  description = Linking $out

rule link_windows
  command = {cxx} -shared -Wl,--no-insert-timestamp $in {torch}/lib/torch_cpu.lib -o $out
  description = Linking $out
"""


@dataclass(frozen=True)
class Job:
    """What to compile, and with what."""

    kernels: dict[Target, Compiler]
    system: System
    cxx: Compiler
    torch: Path  # Holds include/, and for Windows lib/.
    folder: Path = BUILD_DIR  # Below the root. Jobs that share it share their code objects.

    @property
    def library(self) -> Path:
        return self.folder / self.system.name / self.system.library


def code_objects(targets: Iterable[Target], folder: Path = BUILD_DIR) -> list[Path]:
    return [folder / target.code_object_name(unit) for target in targets for unit in target.units]


def report_of(code_object: Path) -> Path:
    """Where the compiler's output is kept, so that later builds can check it without compiling."""
    return code_object.with_suffix(".log")


def render(job: Job, host_sources: list[Path]) -> str:
    rules = _RULES.format(
        folder=job.folder,
        cxx=_quote(*job.cxx.command),
        version=_quote(job.cxx.version),
        host_flags=_HOST_FLAGS,
        torch=_quote(str(job.torch)),
    )
    kernel_steps = [
        _kernel_step(job, target, unit) for target in job.kernels for unit in target.units
    ]
    return "\n".join([rules, *kernel_steps, *_host_steps(job, host_sources), ""])


def _kernel_flags(target: Target, version: str, out: Path) -> str:
    if target.is_amd:
        # clang's driver ignores -MD for device code.
        depfile = f"-Xclang -dependency-file -Xclang {out}.d -Xclang -MT -Xclang {out}"
        return f"{_CLANG_FLAGS} --offload-arch=gfx{target.architecture} {depfile}"
    code = f"{'compute' if target.is_ptx else 'sm'}_{target.architecture}"
    gencode = f"-gencode=arch=compute_{target.architecture},code={code}"
    flags = f"{_NVCC_FLAGS} -{target.kind} {gencode} -MD -MF {out}.d"
    if not target.is_ptx:
        return f"{flags} -Xptxas -v"
    # It leaves half of what the wheel's own compression would.
    return flags + " --compress-mode=size" * (tuple(map(int, version.split("."))) >= (12, 8))


def _kernel_step(job: Job, target: Target, unit: Unit) -> str:
    compiler = job.kernels[target]
    code_object = job.folder / target.code_object_name(unit)
    report = report_of(code_object)
    flags = f"{_kernel_flags(target, compiler.version, code_object)} {unit.flags}"
    return (
        f"build {code_object} | {report}: compile_kernels {unit.source}\n"
        f"  compiler = {_quote(*compiler.command)} {flags}\n"
        f"  version = {compiler.version}\n"
        f"  report = {report}"
    )


def _host_steps(job: Job, sources: list[Path]) -> list[str]:
    objects = {source: f"{job.library.parent}/{source.stem}.o" for source in sources}
    steps = [f"build {objects[source]}: compile_host {source}" for source in sources]
    inputs = " ".join(objects.values())
    if job.system == WINDOWS:
        return [*steps, f"build {job.library}: link_windows {inputs}"]
    stub = job.library.with_name("libtorch_cpu.so")
    return [*steps, f"build {stub}: stub_torch", f"build {job.library}: link_linux {inputs} {stub}"]


def _quote(*words: str) -> str:
    """Quotes for the shell, then for ninja."""
    return shlex.join(words).replace("$", "$$")
