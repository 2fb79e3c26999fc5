"""The code objects to build for each GPU target."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .errors import BuildError


class Unit(NamedTuple):
    """What one code object is compiled from."""

    name: str
    source: str
    flags: str = ""


@dataclass(frozen=True)
class Target:
    name: str
    source: str  # Gives a code object for each head dim.
    architecture: str  # What follows "sm_" in nvcc's name for it, or "gfx" in clang's.
    head_dims: tuple[int, ...]
    decode_source: str | None = None  # Gives one more.
    is_ptx: bool = False  # The driver compiles it, for GPUs that no cubin serves.

    @property
    def units(self) -> list[Unit]:
        units = [Unit(f"d{d}", self.source, f"-DSAGEATTN_HEAD_DIM={d}") for d in self.head_dims]
        return [*units, Unit("decode", self.decode_source)] if self.decode_source else units

    def code_object_name(self, unit: Unit) -> str:
        return f"{self.name}_{unit.name}.{self.kind}"

    @property
    def is_amd(self) -> bool:
        return self.source.endswith(".hip")

    @property
    def kind(self) -> str:
        if self.is_amd:
            return "co"
        return "fatbin" if self.is_ptx else "cubin"


def _read_table() -> tuple[Target, ...]:
    """The package's own, by its path: importing the package would need what is being built."""
    rows = runpy.run_path(str(Path(__file__).parents[2] / "sageattn/_core/targets.py"))["TARGETS"]
    return tuple(
        Target(
            row.name,
            f"csrc/{row.family.source}",
            row.compiled_as or str(row.number),
            (64, 128, 256),
            "csrc/hip/decode.hip" if row.is_amd else "csrc/cuda/decode.cu",
            is_ptx=row.name == "ptx",
        )
        for row in rows.values()
    )


TARGETS = _read_table()


def select_targets(request: str) -> list[Target]:
    """Returns the targets named in a value of SAGEATTN_TARGETS; all of them if it names none."""
    names = re.findall(r"[^,;\s]+", request)
    known = [target.name for target in TARGETS]
    for name in names:
        if name not in known:
            raise BuildError(
                f"SAGEATTN_TARGETS names the unknown target {name!r}; "
                f"the targets are: {', '.join(known)}"
            )
    return [target for target in TARGETS if not names or target.name in names]
