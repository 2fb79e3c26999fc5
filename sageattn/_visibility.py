"""Which keys each query sees, and with what bias: causal masks, windows and attn_mask together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._options import NO_WINDOW

# An additive entry this far below its row's largest is hidden, so -10000 spells padding too.
HIDING_DEPTH = 8192


class Visibility(NamedTuple):
    queries: int
    keys: int
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    mask: Tensor | None = None  # bool or additive; it broadcasts to (..., queries, keys)

    def band(self, rows: slice, device: torch.device) -> Tensor:
        """(rows, keys). A causal mask starts at the top left, a window at the bottom right."""
        query = torch.arange(self.queries, device=device)[rows, None]
        key = torch.arange(self.keys, device=device)
        left, right = self.window
        diagonal = query + (self.keys - self.queries)
        inside = key <= (query if self.is_causal else query + self.keys)
        if left >= 0:
            inside = inside & (key >= diagonal - min(left, self.keys))
        if right >= 0:
            inside = inside & (key <= diagonal + min(right, self.queries))
        return inside

    def bias(self, rows: slice, device: torch.device, dtype: torch.dtype) -> Tensor:
        """What SDPA adds to these rows' scores: (..., rows, keys), with -inf where hidden."""
        visible, bias = self.band(rows, device), torch.zeros((), device=device, dtype=dtype)
        if self.mask is not None:
            mask = self.mask.expand(*self.mask.shape[:-2], self.queries, self.keys)[..., rows, :]
            if mask.dtype == torch.bool:
                visible = visible & mask
            else:
                bias = narrowed(mask, dtype)
        return bias.where(visible, -math.inf)


def narrowed(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """`bias` in `dtype`. Finite entries stay finite: a row of them is not an empty row."""
    largest = torch.finfo(dtype).max
    if torch.finfo(bias.dtype).max > largest:
        bias = bias.where(bias.isinf(), bias.double().clamp(-largest, largest))
    return bias.to(dtype)
