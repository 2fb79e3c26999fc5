"""Whether precision="fast" beats SDPA on a call. docs/performance.md says how that is checked."""

from collections.abc import Callable
from typing import NamedTuple

from .._core.recipes import TILE
from .._core.types import NO_WINDOW, Shape

_MARGIN = 1.04  # covers the model's usual error, and leaves a tie to the exact result
_MASKED_SDPA, _BIASED_SDPA = 1.4, 1.6  # times as long, under the cheapest mask of each kind
_MASK_SCAN = 10  # microseconds
_HOST = 40  # microseconds: about the host time of our call, which bounds it from below


class Workload(NamedTuple):
    """What a call's time depends on. A packed batch counts as sequences of its mean lengths."""

    q: Shape  # (batch, heads, length, head_dim)
    k: Shape
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    is_masked: bool = False
    has_mask_rows: bool = False
    # Its mask is additive, and SDPA would take it. It may only spell padding, but its entries are
    # on the GPU, so it is priced as a real bias.
    is_biased: bool = False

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
    per_wave_and_biased_tile: float = 0  # more, under a bias for each key


# The largest head dim of a row, then our kernels and cuDNN's.
_KERNELS = (
    (64, _Kernel(192, 18, 3.3, 0.79, 0.032, 2.3), _Kernel(128, 1, 1.0, 1.26)),
    (128, _Kernel(128, 19, 4.6, 0.74, 0.066, 1.73), _Kernel(128, 11, 1.15, 1.67)),
    (256, _Kernel(128, 47, 7.1, 1.4, 0.184, 2.4), _Kernel(128, 14, 2.9, 2.92)),
)
_FEW_KEYS_KERNEL = _Kernel(192, 29, 4.8, 1.13, 0.059, 2.4)
_FEW_KEYS = 1024


def is_long(work: Workload, multiprocessors: int) -> bool:
    """About where Hopper starts to gain."""
    batch, heads, queries, _ = work.q
    return min(queries, work.mean_keys) >= 2048 and batch * heads * queries >= 192 * multiprocessors


def pays_untimed(work: Workload, multiprocessors: int) -> bool:
    return is_long(work, multiprocessors) and not (work.is_biased and work.has_mask_rows)


def pays_on_hopper(work: Workload, multiprocessors: int) -> bool:
    """Models of both kernels, fitted on an H100. Each multiprocessor takes one block of queries at
    a time, so time goes in waves."""
    batch, heads, queries, head_dim = work.q
    _, kv_heads, keys, _ = work.k
    if queries < 512:  # SDPA may split the keys of so few queries over idle multiprocessors
        return False
    if head_dim % 8 and min(queries, keys) < 8192:  # such rows are read one element at a time
        return False
    if work.is_biased and work.has_mask_rows:  # our loop reads each score's bias from global memory
        return False

    def microseconds(kernel: _Kernel) -> float:
        waves = _ceil_div(batch * heads * _ceil_div(queries, kernel.block_queries), multiprocessors)
        per_tile = kernel.per_wave_and_tile + work.is_biased * kernel.per_wave_and_biased_tile
        wave = kernel.per_wave + _ceil_div(work.mean_keys, TILE) * per_tile
        packing = batch * kv_heads * _ceil_div(keys, TILE) * kernel.per_packed_tile
        return kernel.per_call + packing + waves * wave

    ours, sdpa = next(kernels for widest, *kernels in _KERNELS if head_dim <= widest)
    if 64 < head_dim <= 128 and not work.has_mask_rows:
        ours = _FEW_KEYS_KERNEL if suits_few_keys(work.q, work.k, None, multiprocessors) else ours
    our_time, sdpa_time = microseconds(ours), microseconds(sdpa)
    if work.is_masked:
        our_time += _MASK_SCAN
        sdpa_time *= _BIASED_SDPA if work.is_biased else _MASKED_SDPA
    return max(our_time, _HOST) * _MARGIN < sdpa_time


def suits_few_keys(q: Shape, k: Shape, sequences: int | None, multiprocessors: int) -> bool:
    """That kernel has larger blocks of queries, and a wave of them takes up to 4/3 as long."""

    def waves(rows: int) -> int:
        # A packed batch has a spare block for each sequence, and for the tokens at either end.
        blocks = _ceil_div(q[2], rows) if sequences is None else q[2] // rows + sequences + 2
        return _ceil_div(q[0] * q[1] * blocks, multiprocessors)

    is_short = k[2] // (sequences or 1) <= _FEW_KEYS
    return is_short and 4 * waves(_FEW_KEYS_KERNEL.block_queries) < 3 * waves(128)


class Model(NamedTuple):
    pays: Callable[[Workload, int], bool]  # given the GPU's multiprocessors
    reason: str  # as `explain` puts it


MODELS = {  # by a target's `cost_model`
    "hopper": Model(pays_on_hopper, "expected to be faster than SDPA"),
    "untimed": Model(
        pays_untimed, "long, and not timed on this GPU; see `python -m sageattn bench`"
    ),
    None: Model(is_long, "long, and a recipe was named for 'auto'"),
}


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)
