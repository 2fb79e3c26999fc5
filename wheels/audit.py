"""Checks that a platform wheel is complete, small, and tied to no Python, torch or GPU toolkit."""

import json
import math
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pefile
from elftools.elf.elffile import ELFFile

from native_build.errors import BuildError
from native_build.ninja_file import code_objects
from native_build.systems import LINUX, LINUX_ARM, WINDOWS, System, system_of
from native_build.targets import TARGETS

MOST_BYTES = 25_000_000

# The processor, and its largest page in use: a GH200 may have pages of 64 KiB.
_MACHINES = {LINUX: ("EM_X86_64", 4096), LINUX_ARM: ("EM_AARCH64", 65536)}
_SHIM_SYMBOL = re.compile(r"(aoti_)?torch_\w+")
_LINUX_LIBRARY = re.compile(r"(libtorch_cpu|lib(c|m|dl|pthread|gcc_s)|ld-linux-[\w-]+)\.so(\.\d)?")
# Not msvcrt.dll: torch allocates, from the UCRT, some of the memory that the library frees.
_WINDOWS_LIBRARY = re.compile(r"(kernel32|api-ms-win-crt-[\w-]+)\.dll")


def audit(wheel: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(wheel) as archive:
        archive.extractall(scratch)
        faults = list(_faults(wheel, Path(scratch, "sageattn", "_native")))
    if faults:
        raise BuildError("\n  ".join([f"{wheel.name} fails its audit:", *faults]))
    print(f"{wheel.name} passes its audit")


def _faults(wheel: Path, native: Path) -> Iterator[str]:
    if wheel.stat().st_size > MOST_BYTES:
        yield f"it is larger than {MOST_BYTES:,} bytes"
    system = system_of(wheel.name)
    library = native / system.library
    files = [library, *code_objects(TARGETS, native)]
    if missing := [path for path in files if not path.is_file() or path.stat().st_size == 0]:
        yield from (f"it lacks {path.name}" for path in missing)
    elif system == WINDOWS:
        yield from _windows_faults(library)
    else:
        yield from _linux_faults(library, system)
        yield from _manylinux_faults(wheel, system)


def _manylinux_faults(wheel: Path, system: System) -> Iterator[str]:
    # Not `auditwheel repair`, which takes only the tags of the machine that it runs on.
    result = subprocess.run(["auditwheel", "show", "--json", wheel], capture_output=True)
    if result.returncode != 0 or (report := json.loads(result.stdout))["unsupported_isa"]:
        yield "auditwheel rejects it"
    elif _glibc_of(report["sym_tag"]) > _glibc_of(system.tag):
        yield f"its symbols need {report['sym_tag']}"


def _glibc_of(tag: str) -> float:
    found = re.match(r"manylinux_2_(\d+)", tag)
    return int(found[1]) if found else math.inf


def _linux_faults(library: Path, system: System) -> Iterator[str]:
    machine, page = _MACHINES[system]
    with ELFFile.load_from_path(library) as elf:
        if elf["e_machine"] != machine:
            yield f"it is compiled for {elf['e_machine']}"
        if any(segment["p_align"] < page for segment in elf.iter_segments("PT_LOAD")):
            yield f"it is not aligned for pages of {page:,} bytes"
        for tag in elf.get_section_by_name(".dynamic").iter_tags():
            if tag["d_tag"] == "DT_NEEDED" and not _LINUX_LIBRARY.fullmatch(tag.needed):
                yield f"it links {tag.needed}"
            if tag["d_tag"] in ("DT_RPATH", "DT_RUNPATH"):
                yield "it has a library search path"
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        versions = elf.get_section_by_name(".gnu.version").iter_symbols()
        for symbol, version in zip(symbols, versions, strict=True):
            is_import = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"].bind == "STB_GLOBAL"
            is_from_system = isinstance(version["ndx"], int)  # Only those have a version.
            if is_import and not is_from_system and not _SHIM_SYMBOL.fullmatch(symbol.name):
                yield f"it imports {symbol.name}"
    command = ["torch-abi-audit", "--verbose", "--check=torch", str(library)]
    if subprocess.run(command).returncode != 0:
        yield "torch-abi-audit rejects it"


def _windows_faults(library: Path) -> Iterator[str]:
    for entry in pefile.PE(data=library.read_bytes()).DIRECTORY_ENTRY_IMPORT:
        name = entry.dll.decode().lower()
        if name == "torch_cpu.dll":
            symbols = (symbol.name.decode() for symbol in entry.imports)
            yield from (f"it imports {s}" for s in symbols if not _SHIM_SYMBOL.fullmatch(s))
        elif not _WINDOWS_LIBRARY.fullmatch(name):
            yield f"it links {name}"
