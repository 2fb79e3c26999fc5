"""The audit catches planted faults, and cibuildwheel accepts its settings. These take seconds."""

import os
import subprocess
import zipfile

import pytest

from audit import MOST_BYTES, audit
from installs import ARM_WHEEL, LINUX_WHEEL, ROOT, TOOLCHAIN, WINDOWS_WHEEL, released
from native_build.errors import BuildError
from native_build.ninja_file import code_objects
from native_build.systems import LINUX, LINUX_ARM, WINDOWS
from native_build.targets import TARGETS
from toolchain import Toolchain

WHEELS = {LINUX: LINUX_WHEEL, LINUX_ARM: ARM_WHEEL, WINDOWS: WINDOWS_WHEEL}
each_system = pytest.mark.parametrize("system", WHEELS, ids=lambda system: system.name)


def altered_wheel(system, folder, name, content):
    """A copy of the released wheel with one native file replaced, or with None left out."""
    original, name = released(WHEELS[system]), f"sageattn/_native/{name}"
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(folder / original.name, "w") as new:
        for entry in old.infolist():
            if entry.filename != name:
                new.writestr(entry, old.read(entry))
        if content is not None:
            new.writestr(name, content)
    return folder / original.name


def compile_library(system, path, source, *options):
    command = [*Toolchain(TOOLCHAIN).cxx(system).command, "-shared", "-fPIC", "-o", path]
    subprocess.run([*command, "-xc++", "-", "-xnone", *options], input=source.encode(), check=True)
    return path


@each_system
def test_a_missing_code_object_fails(tmp_path, system):
    name = code_objects(TARGETS)[-1].name
    with pytest.raises(BuildError, match=f"lacks {name}"):
        audit(altered_wheel(system, tmp_path, name, None))


def test_a_large_wheel_fails(tmp_path):
    with pytest.raises(BuildError, match="larger than"):
        audit(altered_wheel(LINUX, tmp_path, "padding", os.urandom(MOST_BYTES)))


@pytest.mark.parametrize(
    ("system", "dependency", "symbol", "fault"),
    [
        (LINUX, "libcuda.so.1", "cuInit", "links libcuda.so.1"),
        (LINUX, "libtorch_cpu.so", "PyErr_Clear", "imports PyErr_Clear"),
        (LINUX, "libtorch_cpu.so", "_ZN2at4initEv", "(?s)imports _ZN2at.*torch-abi-audit rejects"),
        (LINUX_ARM, "libtorch_cpu.so", "_ZN2at4initEv", "(?s)imports _ZN2at.*abi-audit rejects"),
        (WINDOWS, "amdhip64.dll", "hipInit", "links amdhip64.dll"),
        (WINDOWS, "python3.dll", "PyErr_Clear", "links python3.dll"),
        (WINDOWS, "torch_cpu.dll", "_ZN2at4initEv", "imports _ZN2at"),
    ],
)
def test_a_forbidden_import_fails(tmp_path, system, dependency, symbol, fault):
    provider = compile_library(system, tmp_path / dependency, f'extern "C" void {symbol}() {{}}')
    source = f'extern "C" void {symbol}(); void call() {{ {symbol}(); }}'
    library = compile_library(
        system, tmp_path / system.library, source, f"-L{tmp_path}", f"-l:{provider.name}"
    )
    with pytest.raises(BuildError, match=fault):
        audit(altered_wheel(system, tmp_path, library.name, library.read_bytes()))


@pytest.mark.parametrize(
    ("compiled_for", "options", "fault"),
    [
        (LINUX, [], "compiled for EM_X86_64"),
        (LINUX_ARM, ["-Wl,-z,max-page-size=4096"], "not aligned for pages of 65,536"),
    ],
)
def test_a_library_that_an_arm_machine_cannot_load_fails(tmp_path, compiled_for, options, fault):
    source = '#include <cstdio>\nvoid call() { puts(""); }'
    library = compile_library(compiled_for, tmp_path / LINUX_ARM.library, source, *options)
    with pytest.raises(BuildError, match=fault):
        audit(altered_wheel(LINUX_ARM, tmp_path, library.name, library.read_bytes()))


@pytest.mark.parametrize("system", [LINUX, LINUX_ARM], ids=lambda system: system.name)
def test_a_symbol_of_a_later_glibc_fails(tmp_path, system):
    (tmp_path / "versions").write_text("GLIBC_2.34 { later; };")
    options = ["-Wl,-soname,libdl.so.2", f"-Wl,--version-script={tmp_path}/versions"]
    glibc = compile_library(system, tmp_path / "glibc.so", 'extern "C" void later() {}', *options)
    source = 'extern "C" void later(); void call() { later(); }'
    library = compile_library(system, tmp_path / system.library, source, glibc)
    with pytest.raises(BuildError, match="need manylinux_2_34"):
        audit(altered_wheel(system, tmp_path, library.name, library.read_bytes()))


@pytest.mark.parametrize(
    ("system", "processor", "tag"),
    [
        ("linux", "x86_64", "manylinux_x86_64"),
        ("linux", "aarch64", "manylinux_aarch64"),
        ("windows", "AMD64", "win_amd64"),
    ],
)
def test_cibuildwheel_accepts_its_settings(system, processor, tag):
    options = [f"--platform={system}", f"--archs={processor}", "--print-build-identifiers"]
    builds = subprocess.check_output(["cibuildwheel", *options], cwd=ROOT, text=True).split()
    assert builds == [f"cp310-{tag}", f"cp313-{tag}"]


@pytest.mark.parametrize("wheel", [*WHEELS.values(), "sageattention-*.whl", "spas_sage_attn-*.whl"])
def test_each_wheel_holds_the_licence(wheel):
    with zipfile.ZipFile(released(wheel)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/LICENSE"))
        assert archive.read(name) == (ROOT / "LICENSE").read_bytes()
