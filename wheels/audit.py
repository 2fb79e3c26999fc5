"""Checks that a platform wheel is complete, small, and tied to no Python, torch or GPU toolkit."""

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
from native_build.systems import LINUX, WINDOWS
from native_build.targets import TARGETS

MANYLINUX = "manylinux_2_28_x86_64"
MOST_BYTES = 25_000_000

_SHIM_SYMBOL = re.compile(r"(aoti_)?torch_\w+")
_LINUX_LIBRARY = re.compile(r"(libtorch_cpu|lib(c|m|dl|pthread|gcc_s)|ld-linux-x86-64)\.so(\.\d)?")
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
    system = WINDOWS if wheel.stem.endswith("win_amd64") else LINUX
    library = native / system.library
    for path in [library, *code_objects(TARGETS, native)]:
        if not path.is_file() or path.stat().st_size == 0:
            yield f"it lacks {path.name}"
    if library.is_file():
        yield from _windows_faults(library) if system == WINDOWS else _linux_faults(library)


def _linux_faults(library: Path) -> Iterator[str]:
    with ELFFile.load_from_path(library) as elf:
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
