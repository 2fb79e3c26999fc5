"""Prints the registers, spills, shared memory and hot-loop instructions of every built kernel.

Usage: python scripts/kernel_report.py [TARGET...]
"""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from native_build import clang_report, ninja_file
from native_build.targets import Target, select_targets

ROOT = Path(__file__).resolve().parents[1]
RELEASE = ROOT / "build/release/objects"
MATRIX, BRANCH = r"\b[IHQ]G?MMA\.", r"BRA\S* .*?0x(\w+)"


class Instruction(NamedTuple):
    address: int
    text: str


def resources(report: str) -> dict[str, tuple[int, int, int]]:
    """Each kernel's registers, spilled bytes and static shared bytes, from ptxas's report."""

    def number(pattern: str, entry: str) -> int:
        found = re.search(pattern, entry)
        return int(found[1]) if found else 0

    return {
        entry.split("'")[0]: (
            number(r"Used (\d+) registers", entry),
            number(r"(\d+) bytes spill stores", entry),
            number(r"(\d+) bytes smem", entry),
        )
        for entry in report.split("Compiling entry function '")[1:]
    }


def count(pattern: str, code: list[Instruction]) -> int:
    return sum(bool(re.search(pattern, each.text)) for each in code)


def common_path(body: list[Instruction]) -> list[Instruction]:
    """Takes each forward branch that skips no product, few exponentials, and no step's own copy."""
    path, resume = [], 0
    for each in body:
        if each.address < resume:
            continue
        path.append(each)
        if target := re.search(BRANCH, each.text):
            end = int(target[1], 16)
            skipped = [other for other in body if each.address < other.address < end]
            is_copy = count("LDGSTS", skipped) and not count("BAR", skipped)
            if not (count(MATRIX, skipped) or is_copy) and count("EX2", skipped) < 12:
                resume = end if end <= body[-1].address else resume
    return path


def hot_loop(listing: str) -> tuple[int, int]:
    """The instructions, and the matrix ones among them, in the innermost loop with most of those.

    The count leaves out the loop's rare branches, such as masking and rescaling.
    """
    code = [
        Instruction(int(address, 16), text)
        for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", listing)
    ]
    end = max((each.address for each in code if "EXIT" in each.text), default=0)
    loops: list[list[Instruction]] = []
    for branch in code:
        # What follows the last exit is out-of-line waiting, whose jumps back are not loops.
        if branch.address < end and (target := re.search(BRANCH, branch.text)):
            body = [each for each in code if int(target[1], 16) <= each.address <= branch.address]
            if count(MATRIX, body) and not any(inner[0] >= body[0] for inner in loops):
                loops.append(body)
    hottest = max(loops, key=lambda body: count(MATRIX, body), default=[])
    return len(common_path(hottest)), count(MATRIX, hottest)


def report_nvidia(targets: list[Target]) -> None:
    cuobjdump = shutil.which("cuobjdump")
    row = "{:17}{:30}{:>10}{:>8}{:>8}{:>10}{:>8}".format
    print(row("code object", "kernel", "registers", "spills", "shared", "hot loop", "matrix"))
    for path in built(targets):
        for kernel, used in sorted(resources(ninja_file.report_of(path).read_text()).items()):
            counts: tuple[object, object] = ("-", "-")
            if cuobjdump and ("attend" in kernel or "decode" in kernel):
                command = [cuobjdump, "-sass", "-fun", kernel, str(path)]
                counts = hot_loop(subprocess.check_output(command, text=True))
            print(row(path.stem, kernel, *used, *counts))


def report_amd(targets: list[Target]) -> None:
    """The hot loops are counted in the emulator, so that rare branches are left out."""
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    emulated = importlib.import_module("rdna.hot_loop")
    row = "{:16}{:32}{:>10}{:>8}{:>7}{:>11}{:>6}{:>7}{:>22}".format
    resources = ("registers", "scratch", "LDS", "waves/SIMD")
    print(row("code object", "kernel", *resources, "WMMA", "others", "estimated WMMA share"))
    for path in built(targets):
        target, unit = path.stem.split("_")
        report = ninja_file.report_of(path).read_text()
        for kernel, used in sorted(clang_report.resources(report).items()):
            counts = ("-", "-", "-")
            if recipe := kernel.partition("_attend_")[2]:
                loop = emulated.measure(target, recipe, int(unit.removeprefix("d")))
                counts = f"{loop.products:.0f}", f"{loop.others:.0f}", f"{loop.wmma_share:.0%}"
            print(row(path.stem, kernel, *used, *counts), flush=True)


def built(targets: list[Target]) -> list[Path]:
    """Each code object of a build in place or of a release, whichever is newer."""
    copies = (
        [each for each in (ROOT / path, RELEASE / path.name) if each.exists()]
        for path in ninja_file.code_objects(targets)
    )
    return [max(paths, key=lambda each: each.stat().st_mtime) for paths in copies if paths]


def main() -> None:
    targets = select_targets(" ".join(sys.argv[1:]))
    if not built(targets):
        sys.exit("none of these targets has been built")
    for report, is_amd in ((report_nvidia, False), (report_amd, True)):
        if built(of_vendor := [target for target in targets if target.is_amd == is_amd]):
            report(of_vendor)


if __name__ == "__main__":
    main()
