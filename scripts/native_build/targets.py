"""The GPU architectures that kernels are built for."""

import re
from dataclasses import dataclass

from .errors import BuildError


@dataclass(frozen=True)
class Target:
    """One source file, compiled to one code object per head dim."""

    name: str
    source: str
    architecture: str  # What follows "sm_" in nvcc's name for it.
    head_dims: tuple[int, ...]

    def code_object_name(self, head_dim: int) -> str:
        return f"{self.name}_d{head_dim}.cubin"


TARGETS = (Target("sm90", source="csrc/cuda/sm90.cu", architecture="90a", head_dims=(64, 128)),)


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
