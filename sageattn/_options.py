"""The scalar arguments that decide a result, in the form that every path takes them."""

import math
from typing import NamedTuple

from torch import Tensor

MAX_COUNT = 2**30  # of anything that the kernels count; kMaxCount in csrc/host/scratch.h
NO_WINDOW = (-1, -1)


class Options(NamedTuple):
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW  # keys before and after the diagonal; -1 is no limit
    scale: float | None = None


class Request(NamedTuple):
    """All that a caller asks for besides tensors, checked."""

    is_causal: bool = False
    scale: float | None = None
    with_lse: bool = False
    precision: str = "auto"
    window: tuple[int, int] = NO_WINDOW
    qk_dtype: str = "int8"
    dropout_p: float = 0.0
    auto_precision: str | None = None  # what "auto" takes, if not SAGEATTN_PRECISION
    auto_sparse: str | None = None  # likewise for SAGEATTN_SPARSE
    is_stand_in: bool = False  # what goes to SDPA then has torch's meaning, and not `sageattn`'s
    lacks_memory: bool = False  # our kernels were tried, and their scratch could not be allocated

    def options(self) -> Options:  # not a property, which torch 2.10 cannot trace
        return Options(self.is_causal, self.window, self.scale)


def scale_of(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale
