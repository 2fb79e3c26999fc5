"""Whether precision="fast" beats SDPA on a call. docs/performance.md says how that is checked."""

from typing import Literal, NamedTuple

from ._options import NO_WINDOW
from ._recipes import TILE

_MARGIN = 1.04  # covers the model's usual error, and leaves a tie to the exact result
_MASKED_SDPA = 1.4  # times as long, under the cheapest of masks
_MASK_SCAN = 10  # microseconds
_KEY_BIAS = 1.2  # microseconds more for each wave and tile
_HOST = 40  # microseconds: about the host time of our call, which bounds it from below


class Workload(NamedTuple):
    """What a call's time depends on. A packed batch counts as sequences of its mean lengths."""

    q: tuple[int, ...]  # (batch, heads, length, head_dim)
    k: tuple[int, ...]
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    is_masked: bool = False
    # An additive mask that SDPA would take. It may only spell padding, but its entries are on the
    # GPU, so it is priced as a real bias.
    bias: Literal["of keys", "of scores"] | None = None

    @property
    def mean_keys(self) -> int:
        """That a query sees, but for a mask, whose entries are on the GPU."""
        queries, keys = self.q[2], self.k[2]
        diagonal = min(queries, keys)
        seen = diagonal - diagonal**2 // max(1, 2 * queries) if self.is_causal else keys
        left, right = self.window[0], 0 if self.is_causal else self.window[1]
        return min(seen, left + right + 1) if min(left, right) >= 0 else seen


class _Kernel(NamedTuple):
    """Microseconds, but for the queries of a block."""

    block_queries: int
    per_call: float
    per_wave: float
    per_wave_and_tile: float
    per_packed_tile: float = 0


# The largest head dim of a row, then our kernels and cuDNN's.
_KERNELS = (
    (64, _Kernel(192, 18, 3.3, 0.79, 0.032), _Kernel(128, 1, 1.0, 1.26)),
    (128, _Kernel(128, 19, 4.6, 0.74, 0.066), _Kernel(128, 11, 1.15, 1.67)),
    (256, _Kernel(128, 47, 7.1, 1.4, 0.184), _Kernel(128, 14, 2.9, 2.92)),
)
_FEW_KEYS_KERNEL = _Kernel(192, 29, 4.8, 1.13, 0.059)  # for head dims 65 to 128, up to 1024 keys


def is_long(work: Workload, multiprocessors: int) -> bool:
    """About where Hopper starts to gain."""
    batch, heads, queries, _ = work.q
    return min(queries, work.mean_keys) >= 2048 and batch * heads * queries >= 192 * multiprocessors


def pays_untimed(work: Workload, multiprocessors: int) -> bool:
    return is_long(work, multiprocessors) and work.bias != "of scores"


def pays_on_hopper(work: Workload, multiprocessors: int) -> bool:
    """Models of both kernels, fitted on an H100. Each multiprocessor takes one block of queries at
    a time, so time goes in waves."""
    batch, heads, queries, head_dim = work.q
    _, kv_heads, keys, _ = work.k
    if queries < 512:  # SDPA may split the keys of so few queries over idle multiprocessors
        return False
    if head_dim % 8 and min(queries, keys) < 8192:  # such rows are read one element at a time
        return False
    if work.bias == "of scores":  # our loop reads each from global memory, and loses at any size
        return False

    def microseconds(kernel: _Kernel, per_tile_more: float = 0) -> float:
        waves = _ceil_div(batch * heads * _ceil_div(queries, kernel.block_queries), multiprocessors)
        per_tile = kernel.per_wave_and_tile + per_tile_more
        wave = kernel.per_wave + _ceil_div(work.mean_keys, TILE) * per_tile
        packing = batch * kv_heads * _ceil_div(keys, TILE) * kernel.per_packed_tile
        return kernel.per_call + packing + waves * wave

    ours, sdpa = next(kernels for widest, *kernels in _KERNELS if head_dim <= widest)
    our_time, sdpa_time = microseconds(ours, _KEY_BIAS if work.bias else 0), microseconds(sdpa)
    if work.is_masked:  # a mask with rows keeps a call off the kernel for few keys
        our_time, sdpa_time = our_time + _MASK_SCAN, sdpa_time * _MASKED_SDPA
    elif 64 < head_dim <= 128 and keys <= 1024:
        our_time = min(our_time, microseconds(_FEW_KEYS_KERNEL))
    return max(our_time, _HOST) * _MARGIN < sdpa_time


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)
