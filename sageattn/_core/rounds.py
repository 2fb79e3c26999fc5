"""Taking a call a few heads at a time. Its tensors are HND."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Round(NamedTuple):
    samples: slice
    heads: slice
    kv_heads: slice

    def of_queries(self, x: Tensor) -> Tensor:
        """Its part of a tensor that has q's batch and heads, or a size of 1 for either."""
        samples, heads = self.samples, self.heads
        return x[samples if x.shape[0] > 1 else slice(1), heads if x.shape[1] > 1 else slice(1)]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.samples, self.kv_heads]


def rounds(q: Tensor, k: Tensor, size: int) -> Iterator[Round]:
    """Each has `size` KV heads of one sample, or as many in whole samples. The first is largest."""
    batch, kv_heads = k.shape[:2]
    group, samples = q.shape[1] // kv_heads, max(1, size // kv_heads)
    for sample in range(0, batch, samples):
        for head in range(0, kv_heads, size):
            own = slice(head * group, (head + size) * group), slice(head, head + size)
            yield Round(slice(sample, sample + samples), *own)
