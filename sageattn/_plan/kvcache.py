"""Which kernels read a KV cache, and in how many splits: pure functions of shapes and hardware."""

from typing import NamedTuple

import torch

from .._core.recipes import EXACT
from .._core.types import MAX_HEAD_DIM, Hardware, Options, Plan, Problem, Shape
from . import attention

_DECODE_QUERIES, _BYTE_DECODE_QUERIES = 8, 16
_STEP_KEYS = _BLOCK_ROWS = 16  # kDecodeKeys and kDecodeRows
# A shorter split is mostly its start and its end. A longer one lets one long sample among short
# ones keep a few thread blocks busy while the rest of the GPU waits.
_LEAST_SPLIT_KEYS, _MOST_SPLIT_KEYS = 256, 8192
_MOST_CHOSEN_SPLITS = 128


class CacheProblem(NamedTuple):
    dtype: torch.dtype
    q: Shape  # (batch, queries, heads, head_dim)
    kv_heads: int
    capacity: int  # keys of one sample
    page_keys: int | None = None  # None if each sample has one page
    has_aligned_rows: bool = True  # of both caches
    is_8_bit: bool = False


def obstacle(hardware: Hardware, problem: CacheProblem) -> str | None:
    """What keeps our kernels from a call, if anything."""
    if hardware.target is None:
        return f"this build has no kernels for {hardware.name}"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return "its kernels need float16 or bfloat16"
    if problem.q[3] % 8:
        return "its kernels need a head dim that is a multiple of 8"
    if problem.page_keys and problem.page_keys % _STEP_KEYS:
        return f"its kernels need pages of a multiple of {_STEP_KEYS} tokens"
    if not problem.has_aligned_rows:
        return "its kernels need caches whose rows are contiguous and 16-byte aligned"
    return None


def has_many_queries(q: Shape) -> bool:
    return q[1] > _DECODE_QUERIES


def widens(queries: int) -> bool:
    """Whether an 8-bit cache is widened for a mainloop, rather than read by the split-KV kernel."""
    return queries > _BYTE_DECODE_QUERIES


def is_prefill(problem: CacheProblem) -> bool:
    """Whether the mainloop serves the call, rather than the split-KV kernel."""
    return has_many_queries(problem.q) and problem.q[3] <= MAX_HEAD_DIM


def prefill(hardware: Hardware, problem: CacheProblem, options: Options, splits: int) -> Plan:
    """A caller who names the `splits` wants the same bits in any batch, and gets no split here."""
    assert hardware.target is not None
    plan, (batch, queries, heads, head_dim) = Plan(EXACT, hardware.target.name), problem.q
    q, k = (batch, heads, queries, head_dim), (batch, problem.kv_heads, problem.capacity, head_dim)
    dense = Problem(problem.dtype, q, k, head_dim)
    return plan if splits else attention.with_kernel(plan, options, hardware, dense)


def splits(hardware: Hardware, problem: CacheProblem, window_left: int) -> int:
    """Enough to fill the GPU once. The lengths are on the device, so the capacity stands in."""
    batch, queries, heads, _ = problem.q
    keys = problem.capacity if window_left < 0 else min(problem.capacity, window_left + queries)
    blocks = batch * problem.kv_heads * -(-queries * heads // problem.kv_heads // _BLOCK_ROWS)
    # On NVIDIA a block takes a multiprocessor. Three quarters of them saturate the memory, and the
    # merge starts early on the rest. An RDNA workgroup processor holds three smaller blocks.
    # Bytes take over twice the instructions for each one read, and so need all of them.
    quarters = 12 if hardware.target and hardware.target.is_amd else 3 + problem.is_8_bit
    to_fill = quarters * hardware.multiprocessors // 4 // blocks
    to_balance = -(-keys // _MOST_SPLIT_KEYS) if queries <= _DECODE_QUERIES else 1
    return max(1, min(max(to_fill, to_balance), keys // _LEAST_SPLIT_KEYS, _MOST_CHOSEN_SPLITS))
