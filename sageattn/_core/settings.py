"""The SAGEATTN_* variables that are read at run time, and the patch's values in their place."""

import os
from pathlib import Path

from . import checks
from .recipes import PRECISIONS
from .targets import TARGETS, Target

PRECISION, SPARSE, ARCH = "SAGEATTN_PRECISION", "SAGEATTN_SPARSE", "SAGEATTN_ARCH"
REPORT, TRIAL, CACHE = "SAGEATTN_REPORT", "SAGEATTN_TRIAL", "SAGEATTN_CACHE"
DENSE, DEFAULT_RULE = "0", "1"  # values of SPARSE; a fraction between them is a `topk`
_IMITATED = ("sm80", "sm89")

# os.environ.get raises and catches twice for an unset name, which every small call would feel.
_get_raw = os.environ._data.get  # type: ignore[attr-defined]
_RAW_PRECISION, _RAW_SPARSE = map(os.environ.encodekey, (PRECISION, SPARSE))
_patched: tuple[str | None, str | None] = (None, None)


def patch(precision: str | None, sparse: str | None) -> None:
    """Put these in place of the two variables. None gives a variable its place back."""
    global _patched
    _patched = precision, sparse


def snapshot() -> tuple[object, ...]:
    """It changes whenever `precision` or `sparse` does."""
    return _get_raw(_RAW_PRECISION), _get_raw(_RAW_SPARSE), _patched


def precision() -> str:
    return checks.choice(PRECISION, unchecked_precision(), PRECISIONS)


def unchecked_precision() -> str:
    return _patched[0] or os.environ.get(PRECISION) or "auto"


def sparse() -> str:
    return _patched[1] or os.environ.get(SPARSE) or DENSE


def spelled(sparse: object) -> str | None:
    """A `sparse` argument as SAGEATTN_SPARSE would spell it."""
    if sparse is None:
        return None
    if isinstance(sparse, bool):
        return DEFAULT_RULE if sparse else DENSE
    topk = checks.finite_number("sparse", sparse)
    if not 0 < topk < 1:
        raise ValueError(f"sparse must be True, False or a topk above 0 and below 1; got {sparse}")
    return repr(topk)


def sparse_level(setting: str) -> float:
    try:
        return checks.probability(SPARSE, float(setting))
    except ValueError:
        raise ValueError(
            f"{SPARSE} must be 0 for off, 1 for the default budget, or a topk between them; "
            f"got {setting!r}"
        ) from None


def report_folder() -> str | None:
    return os.environ.get(REPORT)


def runs_trials() -> bool:
    return checks.choice(TRIAL, os.environ.get(TRIAL) or "1", ("0", "1")) == "1"


def cache_folder() -> Path:
    of_user = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return Path(os.environ.get(CACHE) or Path(of_user, "sageattn"))


def imitated_target() -> Target | None:
    """An older target's recipes and trial, with kernels that the driver compiles from PTX."""
    name = os.environ.get(ARCH)
    if name and name not in _IMITATED:
        raise ValueError(f"{ARCH} must be one of {_IMITATED} or unset; got {name!r}")
    return TARGETS[name]._replace(name="ptx") if name else None
