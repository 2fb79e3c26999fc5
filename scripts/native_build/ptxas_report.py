"""Reads what nvcc printed while compiling a code object with `-Xptxas -v`."""

import re

_FUNCTION = re.compile(r"Function properties for (\S+)")
_SPILL = re.compile(r"\b[1-9]\d* bytes spill (stores|loads)")
# C7508: setmaxnreg ignored. C7510 to C7512: wgmma serialized. C7517: a wait for it was added.
_LOST_PERFORMANCE = re.compile(r"\bC75(08|10|11|12|17)\b|Potential Performance Loss")
_STATISTICS = re.compile(r"^ptxas info|bytes stack frame")


def performance_defects(report: str) -> list[str]:
    """Returns a line for each finding that leaves a kernel correct but slow."""
    defects = []
    function = "an unnamed function"
    for line in report.splitlines():
        if heading := _FUNCTION.search(line):
            function = heading[1]
        elif _SPILL.search(line):
            defects.append(f"{function} spills registers: {line.strip()}")
        elif _LOST_PERFORMANCE.search(line):
            defects.append(line.strip())
    return defects


def other_diagnostics(report: str) -> str:
    """Returns the rest of what deserves a look: the compiler's ordinary warnings."""
    return "\n".join(
        line
        for line in report.splitlines()
        if not _STATISTICS.search(line) and not _LOST_PERFORMANCE.search(line)
    ).strip()
