"""The GPU architectures that kernels are built for."""

import re
from dataclasses import dataclass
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
        return "ptx" if self.is_ptx else "cubin"


_HEAD_DIMS = (64, 128, 256)
_NVIDIA = _HEAD_DIMS, "csrc/cuda/decode.cu"
_AMD = _HEAD_DIMS, "csrc/hip/decode.hip"
_RDNA = (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153, 1200, 1201)
TARGETS = (
    Target("sm80", "csrc/cuda/warp.cu", "80", *_NVIDIA),
    Target("sm89", "csrc/cuda/warp.cu", "89", *_NVIDIA),
    Target("sm90", "csrc/cuda/sm90/kernels.cu", "90a", *_NVIDIA),
    Target("sm100", "csrc/cuda/warp.cu", "100", *_NVIDIA),
    Target("sm120", "csrc/cuda/warp.cu", "120", *_NVIDIA),
    Target("ptx", "csrc/cuda/warp.cu", "89", *_NVIDIA, is_ptx=True),
    *(Target(f"gfx{number}", "csrc/hip/rdna.hip", str(number), *_AMD) for number in _RDNA),
)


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
