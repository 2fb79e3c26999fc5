"""Every compiler command of the build, as a ninja file that runs from the project's root."""

import shlex
from pathlib import Path

from .targets import Target
from .toolchain import Compiler

BUILD_DIR = Path("build/native")
HOST_LIBRARY = BUILD_DIR / "libsageattn.so"
_TORCH_STUB = BUILD_DIR / "stub" / "libtorch_cpu.so"

_HOST_FLAGS = (
    "-std=c++17 -O2 -fPIC -fvisibility=hidden -Wall -Wextra -Icsrc"
    " -DTORCH_TARGET_VERSION=0x020a000000000000"  # Load on torch 2.10, whatever the headers' age.
)
_KERNEL_FLAGS = (
    "-std=c++17 -O3 --expt-relaxed-constexpr -Icsrc -Icsrc/cuda -Xptxas -v"
    " -fmad=false"  # Round as the source says: kernels spell out the fused operations they want.
)

# A command that ends in its compiler's version reruns when that compiler is upgraded in place.
_RULES = """\
ninja_required_version = 1.10
builddir = {build_dir}

rule compile_host
  command = {cxx} {host_flags} -isystem {torch_headers} -MD -MF $out.d -c $in -o $out $
    # {cxx_version}
  description = Compiling $in
  depfile = $out.d
  deps = gcc

# The library must name libtorch_cpu.so as a dependency, but an empty one will do for linking.
rule stub_torch
  command = {cxx} -shared -xc++ /dev/null -Wl,-soname,libtorch_cpu.so -o $out
  description = Linking a stub of libtorch_cpu.so

rule link_host
  command = {cxx} -shared -Wl,--no-as-needed $in -ldl -o $out
  description = Linking $out

rule compile_kernels
  command = {nvcc} {kernel_flags} -$kind -gencode=arch=compute_$arch,code=$code $
    -DSAGEATTN_HEAD_DIM=$head_dim -MD -MF $out.d $in -o $out > $report 2>&1 $
    || (cat $report; exit 1) # {nvcc_version}
  description = Compiling $in for $code, head dim $head_dim
  depfile = $out.d
  deps = gcc
"""


def code_objects(targets: list[Target]) -> list[Path]:
    return [
        BUILD_DIR / target.code_object_name(head_dim)
        for target in targets
        for head_dim in target.head_dims
    ]


def report_of(code_object: Path) -> Path:
    """Where nvcc's output is kept, so that later builds can check it without compiling again."""
    return code_object.with_suffix(".log")


def render(
    *,
    host_sources: list[Path],
    targets: list[Target],
    cxx: Compiler,
    nvcc: Compiler,
    torch_headers: Path,
) -> str:
    rules = _RULES.format(
        build_dir=BUILD_DIR,
        cxx=_quote(*cxx.command),
        cxx_version=_quote(cxx.version),
        host_flags=_HOST_FLAGS,
        torch_headers=_quote(str(torch_headers)),
        nvcc=_quote(*nvcc.command),
        nvcc_version=_quote(nvcc.version),
        kernel_flags=_KERNEL_FLAGS,
    )
    kernel_steps = [
        _kernel_step(target, head_dim) for target in targets for head_dim in target.head_dims
    ]
    return "\n".join([rules, *kernel_steps, *_host_steps(host_sources), ""])


def _kernel_step(target: Target, head_dim: int) -> str:
    code_object = BUILD_DIR / target.code_object_name(head_dim)
    report = report_of(code_object)
    return (
        f"build {code_object} | {report}: compile_kernels {target.source}\n"
        f"  arch = {target.architecture}\n"
        f"  kind = {target.kind}\n"
        f"  code = {'compute' if target.is_ptx else 'sm'}_{target.architecture}\n"
        f"  head_dim = {head_dim}\n"
        f"  report = {report}"
    )


def _host_steps(sources: list[Path]) -> list[str]:
    objects = {source: f"{BUILD_DIR}/host/{source.stem}.o" for source in sources}
    return [
        *(f"build {objects[source]}: compile_host {source}" for source in sources),
        f"build {_TORCH_STUB}: stub_torch",
        f"build {HOST_LIBRARY}: link_host {' '.join(objects.values())} {_TORCH_STUB}",
    ]


def _quote(*words: str) -> str:
    """Quotes for the shell, then for ninja."""
    return shlex.join(words).replace("$", "$$")
