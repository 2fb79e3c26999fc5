"""Which keys each query sees, and with what bias: causal masks, windows and attn_mask together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .types import NO_WINDOW, Options, Shape

# An additive entry this far below its row's largest is hidden, so -10000 spells padding too.
HIDING_DEPTH = 8192
_ALL = slice(None)


class Visibility(NamedTuple):
    queries: int
    keys: int
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    mask: Tensor | None = None  # bool or additive; it broadcasts to (..., queries, keys)

    def band(self, rows: slice, device: torch.device, columns: slice = _ALL) -> Tensor:
        """(rows, keys). A causal mask starts at the top left, a window at the bottom right."""
        query = torch.arange(self.queries, device=device)[rows, None]
        key = torch.arange(self.keys, device=device)[columns]
        left, right = self.window
        diagonal = query + (self.keys - self.queries)
        inside = key <= (query if self.is_causal else query + self.keys)
        if left >= 0:
            inside = inside & (key >= diagonal - min(left, self.keys))
        if right >= 0:
            inside = inside & (key <= diagonal + min(right, self.queries))
        return inside

    def columns(self, rows: slice) -> slice:
        """The keys that the band reaches in these rows, or one key if it reaches none."""
        left, right = self.window
        offset = self.keys - self.queries
        first = max(0, rows.start + offset - left) if left >= 0 else 0
        stop = rows.stop + offset + right if right >= 0 else self.keys
        return slice(first, max(first + 1, min(stop, rows.stop) if self.is_causal else stop))

    def bias(
        self, rows: slice, device: torch.device, dtype: torch.dtype, columns: slice = _ALL
    ) -> Tensor:
        """What SDPA adds to these rows' scores: (..., rows, keys), with -inf where hidden."""
        visible = self.band(rows, device, columns)
        bias = torch.zeros((), device=device, dtype=dtype)
        if self.mask is not None:
            mask = self.mask.expand(*self.mask.shape[:-2], self.queries, self.keys)
            mask = mask[..., rows, columns]
            if mask.dtype == torch.bool:
                visible = visible & mask
            else:
                bias = narrowed(mask, dtype)
        return bias.where(visible, -math.inf)


def simplified(options: Options, queries: int, keys: int) -> Options:
    """The same band, with no limit that hides nothing, and causal if its right edge is that."""
    is_causal, (left, right) = options.is_causal, options.window
    if left >= keys - 1:
        left = -1
    if right >= queries - 1 or (is_causal and right >= queries - keys):
        right = -1
    if 0 <= right == queries - keys:
        is_causal, right = True, -1
    return options._replace(is_causal=is_causal, window=(left, right))


def in_window(mask: Tensor, key: Tensor, diagonal: Tensor, window: tuple[int, int]) -> Tensor:
    """Bool `mask` cut to a window, for sequences whose diagonals only the device knows."""
    left, right = window
    if left >= 0:
        mask = mask & (key >= diagonal - left)
    if right >= 0:
        mask = mask & (key <= diagonal + right)
    return mask


def count_planes(shape: Shape, strides: Shape) -> int:
    """Its samples and heads that are no repeats."""
    return math.prod(n for n, stride in zip(shape[:-2], strides, strict=False) if stride)


def has_rows(shape: Shape, strides: Shape) -> bool:
    """Whether such a mask can differ between queries."""
    return len(shape) > 1 and shape[-2] != 1 and strides[-2] != 0


def without_repeats(mask: Tensor) -> Tensor:
    """A view that has size 1 wherever `mask` is expanded."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def narrowed(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """`bias` in `dtype`. Finite entries stay finite: a row of them is not an empty row."""
    largest = torch.finfo(dtype).max
    if torch.finfo(bias.dtype).max > largest:
        bias = bias.where(bias.isinf(), bias.double().clamp(-largest, largest))
    return bias.to(dtype)
