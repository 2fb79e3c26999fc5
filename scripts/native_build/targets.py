"""The GPU architectures that kernels are built for."""

import re
from dataclasses import dataclass

from .errors import BuildError


@dataclass(frozen=True)
class Target:
    """One source file, compiled to one code object per head dim."""

    name: str
    source: str
    architecture: str  # What follows "sm_" in nvcc's name for it, or "gfx" in clang's.
    head_dims: tuple[int, ...]
    is_ptx: bool = False  # The driver compiles it, for GPUs that no cubin serves.

    def code_object_name(self, head_dim: int) -> str:
        return f"{self.name}_d{head_dim}.{self.kind}"

    @property
    def is_amd(self) -> bool:
        return self.source.endswith(".hip")

    @property
    def kind(self) -> str:
        if self.is_amd:
            return "co"
        return "ptx" if self.is_ptx else "cubin"


_HEAD_DIMS = (64, 128, 256)
_RDNA = (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153, 1200, 1201)
TARGETS = (
    Target("sm80", "csrc/cuda/warp.cu", "80", _HEAD_DIMS),
    Target("sm89", "csrc/cuda/warp.cu", "89", _HEAD_DIMS),
    Target("sm90", "csrc/cuda/sm90.cu", "90a", _HEAD_DIMS),
    Target("sm100", "csrc/cuda/warp.cu", "100", _HEAD_DIMS),
    Target("sm120", "csrc/cuda/warp.cu", "120", _HEAD_DIMS),
    Target("ptx", "csrc/cuda/warp.cu", "89", _HEAD_DIMS, is_ptx=True),
    *(Target(f"gfx{number}", "csrc/hip/rdna.hip", str(number), _HEAD_DIMS) for number in _RDNA),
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
