"""Whether precision="fast" beats SDPA on a shape. docs/performance.md says how that is checked."""

from typing import NamedTuple

_TILE_KEYS = 128
_MARGIN = 1.08  # covers the model's error, and leaves a tie to the exact result


class _Kernel(NamedTuple):
    """Microseconds, but for the queries of a block."""

    block_queries: int
    per_call: float
    per_wave: float
    per_wave_and_tile: float
    per_packed_tile: float = 0


# The largest head dim of a row, then our kernels and cuDNN's.
_KERNELS = (
    (64, _Kernel(192, 25, 3.8, 0.82, 0.04), _Kernel(128, 9, 1.0, 1.05)),
    (128, _Kernel(128, 25, 5.9, 0.78, 0.06), _Kernel(128, 9, 1.8, 1.48)),
)


def is_long(q: tuple[int, ...], k: tuple[int, ...], is_causal: bool, multiprocessors: int) -> bool:
    """For GPUs that have not been timed: about where Hopper starts to gain."""
    batch, heads, queries, _ = q
    keys = min(queries, k[2]) // 2 if is_causal else k[2]
    return min(queries, keys) >= 2048 and batch * heads * queries >= 192 * multiprocessors


def pays_on_hopper(
    q: tuple[int, ...], k: tuple[int, ...], is_causal: bool, multiprocessors: int
) -> bool:
    """Models of both kernels, fitted on an H100. Each multiprocessor takes one block of queries at
    a time, so time goes in waves."""
    batch, heads, queries, head_dim = q
    _, kv_heads, keys, _ = k
    if queries < 512:  # SDPA may split the keys of so few queries over idle multiprocessors
        return False
    if head_dim % 8 and min(queries, keys) < 8192:  # such rows are read one element at a time
        return False
    diagonal = min(queries, keys) if is_causal else 0
    mean_keys = diagonal * (1 - diagonal / queries / 2) if is_causal else keys

    def microseconds(kernel: _Kernel) -> float:
        waves = _ceil_div(batch * heads * _ceil_div(queries, kernel.block_queries), multiprocessors)
        wave = kernel.per_wave + _ceil_div(int(mean_keys), _TILE_KEYS) * kernel.per_wave_and_tile
        packing = (
            batch * kv_heads * _ceil_div(diagonal or keys, _TILE_KEYS) * kernel.per_packed_tile
        )
        return kernel.per_call + packing + waves * wave

    ours, sdpa = next(kernels for widest, *kernels in _KERNELS if head_dim <= widest)
    return microseconds(ours) * _MARGIN < microseconds(sdpa)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)
