"""The GPU targets. This file imports nothing of the package, so that the build can read it."""

from typing import NamedTuple


class Family(NamedTuple):
    """GPUs that run the same instructions."""

    source: str  # under csrc/; it gives a code object for each head dim
    recipes: tuple[str, ...]  # the quantized ones, with the likely fastest first


_MMA = Family("cuda/warp.cu", ("fast_int8", "accurate"))
_MMA_FP8 = Family("cuda/warp.cu", (*_MMA.recipes, "fp8"))
_GEFORCE = Family("cuda/warp.cu", (*_MMA.recipes, "accurate_fp16_sums"))
_GEFORCE_FP8 = Family("cuda/warp.cu", (*_GEFORCE.recipes, "fp8"))
_HOPPER = Family("cuda/sm90/kernels.cu", ("fast", "accurate", "fp8"))
_RDNA3 = Family("hip/rdna.hip", ("accurate", "fast_int8"))
_RDNA4 = Family("hip/rdna.hip", ("fast_int8", "accurate", "fp8"))


class Target(NamedTuple):
    name: str  # of its code objects; for AMD also torch's gcnArchName
    family: Family
    cost_model: str | None = None  # in _plan/cost.py. With none, `auto` runs a trial.
    needs_self_check: bool = True  # unless we have run its code objects on such a GPU
    compiled_as: str = ""  # if nvcc's name for it is not the number in ours

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def number(self) -> int:
        """What the native ops call it. For NVIDIA that is its compute capability, as in 89."""
        return int(self.name.lstrip("gfsmptx") or 0)


TARGETS = {
    target.name: target
    for target in (
        Target("sm80", _MMA),  # A100
        Target("sm86", _GEFORCE),  # RTX 30
        Target("sm89", _GEFORCE_FP8),  # RTX 40, L40
        Target("sm90", _HOPPER, "hopper", needs_self_check=False, compiled_as="90a"),  # H100, H200
        Target("sm100", _MMA_FP8),  # B200
        Target("sm120", _GEFORCE_FP8, compiled_as="120f"),  # RTX 50, DGX Spark
        Target("ptx", _GEFORCE_FP8, compiled_as="89"),  # the driver compiles it, for any other
        *(Target(f"gfx{n}", _RDNA3) for n in (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153)),
        *(Target(f"gfx{n}", _RDNA4) for n in (1200, 1201)),
    )
}


# These Jetsons load no code object of another version, and Orin is older than our PTX.
_JETSONS = {(8, 7): None, (10, 1): TARGETS["ptx"]}


def of_capability(major: int, minor: int) -> Target | None:
    """An NVIDIA GPU's target. A code object serves later minor versions of its own major one."""
    names = (f"sm{major}{each}" for each in range(minor, -1, -1))
    known = (TARGETS[name] for name in names if name in TARGETS)
    return _JETSONS.get((major, minor), next(known, TARGETS["ptx"] if major >= 8 else None))
