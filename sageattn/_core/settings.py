"""The SAGEATTN_* variables that are read at run time."""

import os

from . import checks
from .recipes import PRECISIONS
from .targets import TARGETS, Target

PRECISION, SPARSE, ARCH = "SAGEATTN_PRECISION", "SAGEATTN_SPARSE", "SAGEATTN_ARCH"
DENSE, DEFAULT_RULE = "0", "1"  # values of SPARSE; a fraction between them is a `topk`
_IMITATED = ("sm80", "sm89")

# os.environ.get raises and catches twice for an unset name, which every small call would feel.
_get_raw = os.environ._data.get  # type: ignore[attr-defined]
_RAW_PRECISION, _RAW_SPARSE = map(os.environ.encodekey, (PRECISION, SPARSE))


def snapshot() -> tuple[object, object]:
    """It changes whenever `precision` or `sparse` does."""
    return _get_raw(_RAW_PRECISION), _get_raw(_RAW_SPARSE)


def precision() -> str:
    return checks.choice(PRECISION, os.environ.get(PRECISION) or "auto", PRECISIONS)


def sparse() -> str:
    return os.environ.get(SPARSE) or DENSE


def sparse_level(setting: str) -> float:
    try:
        return checks.probability(SPARSE, float(setting))
    except ValueError:
        raise ValueError(
            f"{SPARSE} must be 0 for off, 1 for the default rule, or a topk between them; "
            f"got {setting!r}"
        ) from None


def imitated_target() -> Target | None:
    """An older target's recipes and cost model, with kernels that the driver compiles from PTX."""
    name = os.environ.get(ARCH)
    if name and name not in _IMITATED:
        raise ValueError(f"{ARCH} must be one of {_IMITATED} or unset; got {name!r}")
    return TARGETS[name]._replace(name="ptx") if name else None
