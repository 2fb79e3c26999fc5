"""How a dense call's work is divided: into rounds of heads, and among multiprocessors.

Time is counted in steps. One is a tile of keys against a block of queries, on one multiprocessor.
"""

import functools
from typing import NamedTuple

from .._core.types import KeySplit

_ITEM_STEPS = 6  # around an item's loop
_ROUND_STEPS = 35  # from the last item of one round to the first of the next
_MERGE_STEPS = 10  # and one more for each part
_LEAST_GAIN = 0.02  # of a call's time, by a split
_MOST_LOSS = 0.05  # by rounds, against a call whose multiprocessors are never idle
_MOST_PARTS = 16
_SMALL_SCRATCH = 32 * 2**20


class Grid(NamedTuple):
    """The work of one KV head."""

    items: int  # blocks of queries, over all of its query heads
    tiles: int  # that an item visits
    multiprocessors: int

    def steps(self, heads: int, split: KeySplit | None = None) -> int:
        """Each multiprocessor takes one item at a time, so time goes in waves."""
        items, parts = split or (0, 1)
        whole = self._waves(heads * self.items - items) * (self.tiles + _ITEM_STEPS)
        in_parts = self._waves(items * parts) * (ceil_div(self.tiles, parts) + _ITEM_STEPS)
        return whole + in_parts + bool(split) * (_MERGE_STEPS + parts)

    def _waves(self, items: int) -> int:
        return ceil_div(items, self.multiprocessors)


@functools.lru_cache(maxsize=1024)  # a prefill asks on each call
def key_split(grid: Grid, heads: int) -> KeySplit | None:
    """The parts take one wave, which bounds their memory, or two if the call has no full wave."""
    full_waves, items = divmod(heads * grid.items, grid.multiprocessors)
    room = grid.multiprocessors * (1 if full_waves else 2)
    most_parts = min(_MOST_PARTS, room // items) if items else 0
    splits = (KeySplit(items, parts) for parts in range(2, most_parts + 1))
    best = min(splits, key=lambda split: grid.steps(heads, split), default=None)
    return best if grid.steps(heads, best) < (1 - _LEAST_GAIN) * grid.steps(heads) else None


def round_heads(grid: Grid, batch: int, kv_heads: int, head_bytes: int) -> int | None:
    """The fewest KV heads at a time that cost almost no speed, or None for all at once.

    A round is some heads of one sample, or some whole samples.
    """
    if batch * kv_heads * head_bytes <= _SMALL_SCRATCH:
        return None

    def steps(count: int, size: int, heads: int) -> int:
        """Of `count` things, `size` in a round, that each have so many heads."""
        last = count % size and grid.steps(count % size * heads) + _ROUND_STEPS
        return count // size * (grid.steps(size * heads) + _ROUND_STEPS) + last

    ideal = batch * kv_heads * grid.items * (grid.tiles + _ITEM_STEPS) / grid.multiprocessors
    limit = (1 + _MOST_LOSS) * ideal
    for heads in range(1, kv_heads):
        if batch * steps(kv_heads, heads, 1) <= limit:
            return heads
    samples = (n for n in range(1, batch) if steps(batch, n, kv_heads) <= limit)
    return next(samples, 0) * kv_heads or None


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
