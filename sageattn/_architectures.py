"""What each architecture runs, and when and how `auto` quantizes on it."""

import os
from collections.abc import Callable
from typing import NamedTuple

from . import _cost


class Architecture(NamedTuple):
    target: str  # the code objects that serve it
    pays: Callable[[_cost.Workload, int], bool] | None  # None: only if a recipe is named
    has_fp8: bool = True
    cheapest: str = "fast"  # the precision that `auto` quantizes to
    needs_self_check: bool = False
    tile: tuple[int, int] = (128, 64)  # its queries and keys a step, at head dim 128
    why_it_pays: str = "expected to be faster than SDPA"  # as `explain` puts it


# By compute capability. A code object serves later minor versions of its own major one.
_TABLE = {
    (8, 0): Architecture("sm80", _cost.pays_untimed, has_fp8=False),  # A100, RTX 30
    (8, 9): Architecture("sm89", _cost.pays_untimed),  # RTX 40, L40
    (9, 0): Architecture("sm90", _cost.pays_on_hopper, tile=(128, 128)),  # H100, H200
    (10, 0): Architecture("sm100", None),  # B200: SDPA uses instructions that our loop does not
    (12, 0): Architecture("sm120", _cost.pays_untimed),  # RTX 50
}
_UNKNOWN = Architecture("ptx", None)
_STAND_INS = {"sm80": (8, 0), "sm89": (8, 9)}

# By gcnArchName. None has been run on hardware; docs/amd.md gives the counts behind `auto`.
_RDNA3 = Architecture("", None, has_fp8=False, cheapest="accurate", needs_self_check=True)
_RDNA4 = Architecture(
    "",
    _cost.pays_untimed,
    needs_self_check=True,
    why_it_pays="chosen from instruction counts, and not timed; see `python -m sageattn bench`",
)
AMD = {
    f"gfx{number}": family._replace(target=f"gfx{number}")
    for family, numbers in (
        (_RDNA3, (1100, 1101, 1102, 1103, 1150, 1151, 1152, 1153)),
        (_RDNA4, (1200, 1201)),
    )
    for number in numbers
}


def of(capability: tuple[int, int]) -> Architecture | None:
    """The row for a compute capability, or None below sm80."""
    if capability < (8, 0):
        return None
    family = [known for known in _TABLE if known[0] == capability[0] and known <= capability]
    return _TABLE[max(family)] if family else _UNKNOWN


def stand_in() -> Architecture | None:
    """What SAGEATTN_ARCH asks for: an older architecture's kernels, compiled here from PTX."""
    name = os.environ.get("SAGEATTN_ARCH")
    if not name:
        return None
    if name not in _STAND_INS:
        raise ValueError(f"SAGEATTN_ARCH must be one of {tuple(_STAND_INS)} or unset; got {name!r}")
    return _TABLE[_STAND_INS[name]]._replace(target="ptx")
