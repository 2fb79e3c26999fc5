"""The heads that `quantize` keeps in 16 bits, because it cannot go back to its inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.native import attention as native
from .._core import masks
from .._core.recipes import EXACT
from .._core.types import Options, Plan, Result


class KeptHeads(NamedTuple):
    """Some KV heads of one sample, with their queries if those are known."""

    sample: int
    heads: Tensor  # their numbers
    kv_heads: int  # of the whole call
    q: Tensor
    k: Tensor
    v: Tensor

    def attend_into(
        self, results: Result, backend: str, q: Tensor | None, mask: Tensor | None, options: Options
    ) -> None:
        """Overwrites these heads' part of the whole call's results."""
        mask = None if mask is None else masks.without_repeats(mask[(None,) * (4 - mask.dim())])
        q, mask = (None if x is None else _part(x, *self[:3]) for x in (q, mask))
        own = native.launch(
            Plan(EXACT, backend), self.q if q is None else q, self.k, self.v, mask, options
        )
        for whole, part in zip(results, own, strict=True):
            if whole is not None and part is not None:
                by_head = _by_kv_head(whole[self.sample], self.kv_heads)
                by_head[self.heads] = _by_kv_head(part[0], len(self.heads))

    def mark(self, marks: Tensor | None, value: bool) -> None:
        """`marks` is (batch, heads of q)."""
        if marks is not None:
            _by_kv_head(marks[self.sample], self.kv_heads).index_fill_(0, self.heads, value)


def copied(is_kept: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[KeptHeads]:
    """`is_kept` is (batch, KV heads), on the CPU."""
    kept = []
    for sample in is_kept.any(1).nonzero().flatten().tolist():
        which = sample, is_kept[sample].nonzero().flatten().to(k.device), k.shape[1]
        kept.append(KeptHeads(*which, _part(q, *which), _part(k, *which), _part(v, *which)))
    return kept


def _part(x: Tensor, sample: int, heads: Tensor, kv_heads: int) -> Tensor:
    """What goes with these KV heads in a 4-D tensor. A mask may have one for all."""
    x = x[min(sample, len(x) - 1)]
    is_shared = len(x) < kv_heads
    return (x if is_shared else _by_kv_head(x, kv_heads)[heads].flatten(0, 1))[None]


def _by_kv_head(of_sample: Tensor, kv_heads: int) -> Tensor:
    return torch.unflatten(of_sample, 0, (kv_heads, -1))
