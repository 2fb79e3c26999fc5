"""The recipes: each is one way to round Q, K, P and V. docs/recipes.md explains them."""

from typing import NamedTuple

import torch
from torch import Tensor

TILE = 128  # keys that share one scale
SAMPLE = 256  # rows that centres and typical sizes are taken from


class Recipe(NamedTuple):
    name: str  # also that of its arithmetic in `reference`
    precision: str  # with qk_dtype, how a caller asks for it
    qk_dtype: str | None
    number: int  # in csrc/abi/variants.h. That of "exact" is for float16, and the next bfloat16.
    lowest_cosine: float  # with exact attention, on Gaussians
    lse_tolerance: float  # of any row, likewise

    @property
    def keywords(self) -> dict[str, str]:
        """Those that ask for it."""
        return {"precision": self.precision, "qk_dtype": self.qk_dtype or "int8"}

    @property
    def label(self) -> str:
        """What the command line calls it. Recipes of one label keep to the same bounds."""
        return self.precision if self.qk_dtype in ("int8", None) else self.name


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("fast", "fast", "int8", 0, 0.999, 0.1),  # E4M3 P and V
        Recipe("fast_int8", "fast", "int8", 0, 0.999, 0.1),  # 8-bit integers for P and V
        Recipe("accurate", "accurate", "int8", 1, 0.9999, 0.1),  # float16 P and V
        Recipe("accurate_fp16_sums", "accurate", "int8", 5, 0.9999, 0.1),  # summed in float16
        Recipe("fp8", "accurate", "fp8", 2, 0.999, 0.25),  # the same, with E4M3 Q and K
        Recipe("exact", "exact", None, 3, 0.99999, 0.008),
    )
}
EXACT = RECIPES["exact"]
PRECISIONS = ("auto", *dict.fromkeys(recipe.precision for recipe in RECIPES.values()))
QK_DTYPES = tuple(dict.fromkeys(each.qk_dtype for each in RECIPES.values() if each.qk_dtype))


def in_whole_steps(keys: int) -> int:
    """As many keys as most kernels compute for these, torch's too."""
    return keys + -keys % 64


def padded_dim(head_dim: int) -> int:
    """The head dim of the kernels that serve this one: 64, 128 or 256."""
    return max(64, 1 << (head_dim - 1).bit_length())


def sampled_ranks(count: Tensor | int, device: torch.device) -> Tensor:
    """One from each 256th of `count`, at a jittered place."""
    index = torch.arange(SAMPLE, device=device)
    return (index * 256 + (index * 157 + 128) % 256) * count >> 16
