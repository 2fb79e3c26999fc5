"""The scalar arguments that decide a result, in the form that every path takes them."""

import math
from typing import NamedTuple

from torch import Tensor

NO_WINDOW = (-1, -1)


class Options(NamedTuple):
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW  # keys before and after the diagonal; -1 is no limit
    scale: float | None = None


def scale_of(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale
