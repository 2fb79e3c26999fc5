"""The 8-bit KV cache's tensors, and the rules of its edits. csrc/abi/byte_cache.h has the same."""

from typing import NamedTuple

from torch import Tensor

APPEND, ROLL, OVERWRITE, EVICT, DROP = range(5)  # a roll evicts what it must, and then appends
LENGTH, OLDEST, WRITTEN, HAS_REFUSED = range(4)  # the columns of an occupancy
TALLIES, FINDINGS = 3, 4  # the floats after a decoded row, and those of a head's survey


class ByteCache(NamedTuple):
    rows: Tensor  # uint8 (K or V, batch, heads, capacity, width)
    scales: Tensor  # bfloat16 (batch, heads, capacity, K or V)
    occupancy: Tensor  # int32 (batch, 4)
    sinks: int
    target: str | None  # whose kernels serve it, if not the reference

    @property
    def capacity(self) -> int:
        return self.rows.shape[3]


class Verdict(NamedTuple):
    """Where a call marks the heads that it cannot serve, and the lengths that it was set up for."""

    unserved: Tensor | None  # bool (batch, heads of q)
    least_length: int
    most_length: int


def stored_width(head_dim: int) -> int:
    """The bytes of a stored row. Each size is a Hadamard matrix's, or three times one."""
    return head_dim + -head_dim % (16 if head_dim <= 64 else 32 if head_dim <= 128 else 64)


class Change(NamedTuple):
    """What an edit does to one sample."""

    length: int  # afterwards
    written: int
    evicted: int


def change_of(cache: ByteCache, length: int, edit: int, count: int, rows: int) -> Change:
    """`rows` is the number of tokens in k and v. An edit that does not fit raises ValueError."""
    written = count if edit <= OVERWRITE else 0
    dropped = count if edit in (OVERWRITE, DROP) else 0
    excess = length + written - dropped - cache.capacity
    evicted = count if edit == EVICT else max(excess, 0) if edit == ROLL else 0
    evictable = max(length - cache.sinks, 0)
    if count < 0:
        raise ValueError(f"a count of tokens cannot be negative; got {count}")
    if written > rows:
        raise ValueError(f"a count cannot exceed the {rows} tokens of k and v; got {count}")
    if dropped > length:
        verb = "drop" if edit == DROP else "overwrite"
        raise ValueError(f"cannot {verb} {count} tokens of a sample that has {length}")
    if excess > evicted:
        raise ValueError(
            f"the cache is full: a sample with {length} of {cache.capacity} tokens has no room for "
            f"{count} more"
        )
    if evicted > evictable:
        purpose = f" to make room for {count}" if edit == ROLL else ""
        raise ValueError(
            f"cannot evict {evicted} tokens{purpose}: a sample has {evictable} besides its sinks"
        )
    return Change(length + written - dropped - evicted, written, evicted)
