"""Reads what clang printed while compiling with `-Rpass-analysis=kernel-resource-usage`."""

import re
from typing import NamedTuple

_REMARK = re.compile(r"(In file included .*\n)*.*remark: .*=kernel-resource-usage\]\n?")


class Resources(NamedTuple):
    registers: int
    scratch_bytes: int  # of a lane
    lds_bytes: int
    waves_per_simd: int


_LABELS = ("VGPRs", "ScratchSize [bytes/lane]", "LDS Size [bytes/block]", "Occupancy [waves/SIMD]")


def resources(report: str) -> dict[str, Resources]:
    """By kernel. A report in another format raises, so that no scratch goes unseen."""
    return {
        entry.split()[0]: Resources(*(int(entry.split(f" {x}: ")[1].split()[0]) for x in _LABELS))
        for entry in report.split("Function Name: ")[1:]
    }


def performance_defects(report: str) -> list[str]:
    """Returns a line for each finding that leaves a kernel correct but slow."""
    if not (kernels := resources(report)):
        return ["clang did not say whether its kernels use scratch memory"]
    return [
        f"{kernel} uses scratch memory: {used.scratch_bytes} bytes a lane"
        for kernel, used in kernels.items()
        if used.scratch_bytes
    ]


def other_diagnostics(report: str) -> str:
    """Returns the rest of what deserves a look: the compiler's ordinary warnings."""
    return _REMARK.sub("", report).strip()
