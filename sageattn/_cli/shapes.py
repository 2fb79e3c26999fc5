"""The shapes of attention calls, and Gaussian inputs for them."""

import argparse
import re
from typing import NamedTuple

import torch
from torch import Tensor

SYNTAX = "BATCH,HEADS,QUERIES,KEYS,HEAD_DIM[,causal]"


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    head_dim: int
    is_causal: bool = False

    def __str__(self) -> str:
        return ",".join(map(str, self[:5])) + (",causal" if self.is_causal else "")

    @property
    def name(self) -> str:
        return next((name for name, shape in NAMED.items() if shape == self), str(self))

    @property
    def operations(self) -> int:
        diagonal = min(self.queries, self.keys) if self.is_causal else 0
        scores = self.queries * (diagonal or self.keys) - diagonal**2 // 2
        return 4 * self.batch * self.heads * scores * self.head_dim

    def inputs(
        self, device: str, dtype: torch.dtype = torch.bfloat16
    ) -> tuple[Tensor, Tensor, Tensor]:
        """HND views of NHD memory, as a model's projections leave them."""
        generator = torch.Generator(device).manual_seed(0)

        def gaussian(length: int) -> Tensor:
            size = (self.batch, length, self.heads, self.head_dim)
            x = torch.randn(size, generator=generator, device=device, dtype=dtype)
            return x.transpose(1, 2)

        return gaussian(self.queries), gaussian(self.keys), gaussian(self.keys)


NAMED = {
    "wan1.3b": Shape(1, 12, 32760, 32760, 128),
    "wan14b": Shape(1, 40, 75600, 75600, 128),
    "cogvideox": Shape(2, 30, 17776, 17776, 64),
    "causal16k": Shape(1, 32, 16384, 16384, 128, is_causal=True),
    "flux": Shape(1, 24, 4608, 4608, 128),
    "wan-cross": Shape(1, 12, 32760, 512, 128),
    "d256": Shape(1, 16, 8192, 8192, 256),
    "sdxl": Shape(2, 20, 1024, 1024, 64),
}
SMALL = Shape(1, 2, 1000, 1000, 128)  # what a CPU finishes at once


def parse(text: str) -> Shape:
    if text in NAMED:
        return NAMED[text]
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*){4}(,causal)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a named shape nor {SYNTAX}")
    batch, heads, queries, keys, head_dim = map(int, text.split(",")[:5])
    return Shape(batch, heads, queries, keys, head_dim, text.endswith("causal"))
