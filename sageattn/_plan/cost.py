"""How long a call takes: by a model of Hopper, or by a trial. docs/performance.md checks both."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .._core.recipes import RECIPES, TILE, in_whole_steps, padded_dim
from .._core.types import NO_WINDOW, SDPA, KeySplit, Shape, Timing
from . import schedule
from .schedule import Grid, ceil_div

_MARGIN = 1.04  # covers the model's usual error, and leaves a tie to the exact result
_EXACT_TIE, _QUANTIZED_TIE = 1.03, 1.01  # by a trial, so much slower than the fastest still wins
_MASKED_SDPA, _BIASED_SDPA = 1.4, 1.45  # times as long, under the cheapest mask of each kind
_MASK_SCAN, _ROW_SCAN = 10, 25  # microseconds, and more if the mask has rows
_ROW_BIAS = 3  # times as long in our kernels, which read each score's bias from global memory
NOT_TIMED = "this GPU has not been timed; `python -m sageattn tune` does that"
_HOST = 65  # microseconds: about the host time of our call, which bounds it from below


class Workload(NamedTuple):
    """What a call's time depends on. A packed batch counts as sequences of its mean lengths."""

    q: Shape  # (batch, heads, length, head_dim)
    k: Shape
    is_causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    is_masked: bool = False
    has_mask_rows: bool = False
    # Its mask is additive, and SDPA would take it. Its entries are on the GPU, so Hopper's model
    # prices it as a real bias. A trial prices it as padding, unless it has rows.
    is_biased: bool = False
    mask_planes: int = 1  # its samples times its heads
    has_sdpa: bool = True  # or else the call that is not quantized runs our exact kernels

    @property
    def bias_bytes(self) -> int:
        rows = self.q[2] * (self.is_biased and self.has_mask_rows)
        return 2 * self.mask_planes * rows * self.k[2]

    @property
    def mean_keys(self) -> int:
        """That a query sees, but for a mask, whose entries are on the GPU."""
        queries, keys = self.q[2], self.k[2]
        diagonal = min(queries, keys)
        seen = diagonal - diagonal**2 // max(1, 2 * queries) if self.is_causal else keys
        left, right = self.window[0], 0 if self.is_causal else self.window[1]
        return min(seen, left + right + 1) if min(left, right) >= 0 else seen

    def grid(self, block_queries: int, multiprocessors: int) -> Grid:
        items = self.q[1] // max(1, self.k[1]) * ceil_div(self.q[2], block_queries)
        return Grid(items, ceil_div(self.mean_keys, TILE), multiprocessors)

    def key_split(self, block_queries: int, multiprocessors: int) -> KeySplit | None:
        """Hopper's. Where blocks differ in length, the short ones that come last fill the GPU."""
        is_triangle = self.is_causal or (self.window[1] >= 0 and self.k[2] < 4 * self.q[2])
        if is_triangle or self.has_mask_rows:
            return None
        return schedule.key_split(self.grid(block_queries, multiprocessors), self.k[0] * self.k[1])


class _Kernel(NamedTuple):
    """Microseconds, but for the queries of a block."""

    block_queries: int
    per_call: float
    per_wave: float
    per_wave_and_tile: float
    per_packed_tile: float = 0
    per_wave_and_biased_tile: float = 0  # more, under a bias


# The largest head dim of a row, then our kernels and cuDNN's.
_KERNELS = (
    (64, _Kernel(192, 18, 3.3, 0.79, 0.032, 1.0), _Kernel(128, 1, 1.0, 1.26)),
    (128, _Kernel(128, 19, 4.6, 0.74, 0.066, 0.8), _Kernel(128, 11, 1.15, 1.67)),
    (256, _Kernel(128, 47, 7.1, 1.4, 0.184, 0.8), _Kernel(128, 14, 2.9, 2.92)),
)
_FEW_KEYS_KERNEL = _Kernel(192, 29, 4.8, 1.13, 0.059)
_FEW_KEYS = 1024
_EXACT_KERNELS = {
    64: _Kernel(192, 8, 3.3, 1.5),
    128: _Kernel(128, 8, 3.3, 1.5),
    256: _Kernel(128, 8, 8, 10.5),  # the warp-level loop, which does not split keys
}
_RAGGED_TILE = 8  # more for each wave of those, whose lanes copy a sequence's last tile of V
_SHORT_CALL = 200  # under this, beating those is no reason to quantize
_EXACT_MARGIN = 1.25  # cuDNN runs faster than its model while it leaves multiprocessors idle
_BYTES_PER_MICROSECOND, _BIAS_BYTES_PER_MICROSECOND = 2.6e6, 0.5e6  # read, and scanned
_NARROW_HEADS = 1.5  # times as long as its model, that `fast` took at head dim 16
_FEWEST_QUERIES = 32  # for fewer, cuDNN has kernels that split the keys
_ROW_BIASED_SDPA = 1.7  # as _BIASED_SDPA, under a bias for each score


def pays_without_a_model(work: Workload, multiprocessors: int) -> bool:
    """About where Hopper starts to gain."""
    batch, heads, queries, _ = work.q
    return min(queries, work.mean_keys) >= 2048 and batch * heads * queries >= 192 * multiprocessors


def is_worth_a_trial(work: Workload, multiprocessors: int) -> bool:
    """It fills the GPU, with enough work that the host's time does not decide."""
    batch, heads, queries, _ = work.q
    rows = batch * heads * queries // multiprocessors
    return queries >= 512 and rows >= 128 and rows * work.mean_keys >= 2**19


def seconds(work: Workload, timing: Timing) -> float:
    (batch, heads, queries, _), (_, kv_heads, keys, _) = work.q, work.k
    rows = batch * heads * ceil_div(queries, TILE) * TILE
    under_mask = timing.biased if work.is_biased else timing.masked if work.is_masked else 1
    of_row = timing.per_query + timing.per_score * in_whole_steps(work.mean_keys) * under_mask
    return timing.per_call + rows * of_row + batch * kv_heads * keys * timing.per_key


def fastest(work: Workload, timings: dict[str, Timing], share: float = 1) -> str:
    """A less exact one must win by a margin. Quantized ones compute a `share` of the blocks."""

    def cost(name: str) -> float:
        if name == SDPA:
            return seconds(work, timings[name])
        of_bias = _ROW_BIAS if work.is_biased and work.has_mask_rows else 1
        return seconds(work, timings[name]) * of_bias * (share if RECIPES[name].qk_dtype else 1)

    by_accuracy = sorted(RECIPES, key=lambda name: -RECIPES[name].lowest_cosine)
    costs = {name: cost(name) for name in (SDPA, *by_accuracy) if name in timings}
    ties = {name: _EXACT_TIE if name in (SDPA, "exact") else _QUANTIZED_TIE for name in costs}
    return next(name for name in costs if costs[name] <= min(costs.values()) * ties[name])


def verdict(work: Workload, timings: dict[str, Timing]) -> str:
    """How the fastest of ours compares, as `explain` and `info` put it."""
    ours = {name: timing for name, timing in timings.items() if name != SDPA}
    if not ours:
        return "none of our kernels passed the trial on this GPU"
    name = fastest(work, ours)
    if SDPA not in timings:
        return f"{name} is the fastest by the trial on this GPU, where SDPA is no choice"
    speedup = seconds(work, timings[SDPA]) / seconds(work, timings[name])
    return f"{name} has {speedup:.2f} times SDPA's speed, by the trial on this GPU"


def pays_on_hopper(work: Workload, multiprocessors: int) -> bool:
    """Whether `fast` is the quickest, by models of the kernels that were fitted on an H100."""
    (_, _, queries, head_dim), keys = work.q, work.k[2]
    if head_dim % 8 and min(queries, keys) < 8192:  # such rows are read one element at a time
        return False
    ours = _of_fast(work, multiprocessors) * _MARGIN
    if not work.has_sdpa and max(ours, _SHORT_CALL) < _of_exact(work, multiprocessors):
        return True
    if queries < 512:  # SDPA may split the keys of so few queries over idle multiprocessors
        return False
    # The TMA cannot bring these biases. With an odd number of keys, SDPA is slower still.
    if work.has_mask_rows:
        is_unstaged = head_dim <= 64 or keys % 8 != 0
    else:
        is_unstaged = work.mask_planes > 1 and keys % 8 in (2, 4, 6)
    if work.is_biased and is_unstaged:
        return False
    return ours < min(_of_sdpa(work, multiprocessors), _of_split_exact(work, multiprocessors))


def splitting_pays(work: Workload, multiprocessors: int) -> bool:
    """Whether Hopper's exact kernel beats SDPA, which does not split the keys of many queries."""
    return _of_split_exact(work, multiprocessors) * _EXACT_MARGIN < _of_sdpa(work, multiprocessors)


def _of_fast(work: Workload, multiprocessors: int) -> float:
    kernel = next(ours for widest, ours, _ in _KERNELS if work.q[3] <= widest)
    is_plain = padded_dim(work.q[3]) == 128 and not (work.has_mask_rows or work.is_biased)
    if is_plain and suits_few_keys(work.q, work.k, None, multiprocessors):
        kernel = _FEW_KEYS_KERNEL
    split = work.key_split(kernel.block_queries, multiprocessors)
    of_dim = _NARROW_HEADS if work.q[3] <= 32 else 1
    return max(_microseconds(kernel, work, multiprocessors, split) * of_dim + _of_scan(work), _HOST)


def _of_exact(work: Workload, multiprocessors: int) -> float:
    kernel = _EXACT_KERNELS[padded_dim(work.q[3])]
    if work.mean_keys == work.k[2] and work.k[2] % TILE:
        kernel = kernel._replace(per_wave=kernel.per_wave + _RAGGED_TILE)
    return _microseconds(kernel, work, multiprocessors, None) + _of_scan(work)


def _of_scan(work: Workload) -> float:
    launches = work.is_masked * _MASK_SCAN + work.has_mask_rows * _ROW_SCAN
    return launches + work.bias_bytes / _BIAS_BYTES_PER_MICROSECOND


def _of_split_exact(work: Workload, multiprocessors: int) -> float:
    (batch, kv_heads, keys, head_dim), queries = work.k, work.q[2]
    kernel = _EXACT_KERNELS[padded_dim(head_dim)]
    split = work.key_split(kernel.block_queries, multiprocessors) if head_dim <= 128 else None
    if not split or work.is_masked or head_dim % 8 or queries < _FEWEST_QUERIES:
        return math.inf
    reading = 4 * batch * kv_heads * keys * head_dim / _BYTES_PER_MICROSECOND
    return max(_microseconds(kernel, work, multiprocessors, split), reading, _HOST)


def _of_sdpa(work: Workload, multiprocessors: int) -> float:
    kernel = next(theirs for widest, _, theirs in _KERNELS if work.q[3] <= widest)
    of_bias = _ROW_BIASED_SDPA if work.has_mask_rows else _BIASED_SDPA
    of_mask = of_bias if work.is_biased else _MASKED_SDPA if work.is_masked else 1
    of_dim = 0.8 if 128 < work.q[3] <= 192 else 1  # cuDNN has a kernel for 192
    return _microseconds(kernel, work, multiprocessors, None) * of_mask * of_dim


def _microseconds(
    kernel: _Kernel, work: Workload, multiprocessors: int, split: KeySplit | None
) -> float:
    grid, heads = work.grid(kernel.block_queries, multiprocessors), work.k[0] * work.k[1]
    per_tile = kernel.per_wave_and_tile + work.is_biased * kernel.per_wave_and_biased_tile
    waves = ceil_div(heads * grid.items, multiprocessors)
    saved = (grid.steps(heads) - grid.steps(heads, split)) * per_tile
    packing = heads * ceil_div(work.k[2], TILE) * kernel.per_packed_tile
    return kernel.per_call + packing + waves * (kernel.per_wave + grid.tiles * per_tile) - saved


def suits_few_keys(q: Shape, k: Shape, sequences: int | None, multiprocessors: int) -> bool:
    """That kernel has larger blocks of queries, and a wave of them takes up to 4/3 as long."""

    def waves(rows: int) -> int:
        # A packed batch has a spare block for each sequence, and for the tokens at either end.
        blocks = ceil_div(q[2], rows) if sequences is None else q[2] // rows + sequences + 2
        return ceil_div(q[0] * q[1] * blocks, multiprocessors)

    is_short = k[2] // (sequences or 1) <= _FEW_KEYS
    return is_short and 4 * waves(_FEW_KEYS_KERNEL.block_queries) < 3 * waves(128)


class Model(NamedTuple):
    pays: Callable[[Workload, int], bool]  # given the GPU's multiprocessors
    reason: str  # as `explain` puts it


MODELS = {  # by a target's `cost_model`
    "hopper": Model(pays_on_hopper, "expected to be faster than SDPA"),
    # With no recipe named, a trial decides instead.
    None: Model(pays_without_a_model, "long, and a recipe was named for 'auto'"),
}
