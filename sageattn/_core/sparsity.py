"""What says which blocks a sparse call computes: its rule, its selection, or a block mask."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .recipes import TILE
from .tracing import is_traced
from .types import Options

Share = float | Sequence[float] | Tensor | None
BlockSize = tuple[int, int]  # queries and keys
_Tensors = TypeVar("_Tensors")

HIDDEN, ESTIMATED, COMPUTED = range(3)  # the entries of a block map

DEFAULT_MAX_ERROR = 0.01

# As in csrc/abi/sparse.h.
POOL, TIERS = 32, 32
PROBES, FEW_PROBES = 256, 64  # sampled queries of a head: for a budget, and for a plan with none
SUSPECTS = PROBES // 2


class Ranking(NamedTuple):
    """What a plan keeps of a selection."""

    # uint8, with room for blocks of 128 queries. It starts with (batch, heads, query blocks, key
    # blocks), for the blocks of the kernel that wrote it. A head computes its first few tiers.
    tiers: Tensor
    # float32 (batch, heads, 4): the limits on the error of the sampled probes and of any one, the
    # last tier that was computed, and the queries of a block.
    head_plans: Tensor


def empty_ranking(q: Tensor, k: Tensor) -> Ranking:
    blocks = count_blocks((q.shape[2], k.shape[2]), (TILE, TILE))
    tiers = q.new_empty((*q.shape[:2], *blocks), dtype=torch.uint8)
    return Ranking(tiers, q.new_empty((*q.shape[:2], 4), dtype=torch.float32))


def written_tiers(tiers: Tensor, q: Tensor, k: Tensor, block_queries: int) -> Tensor:
    """The view of a ranking's tiers that a kernel with such blocks uses."""
    shape = *q.shape[:2], *count_blocks((q.shape[2], k.shape[2]), (block_queries, TILE))
    return tiers.flatten()[: math.prod(shape)].view(shape)


class Selection(NamedTuple):
    """How to choose key blocks. All are contiguous."""

    rule: Tensor | None  # float32 (heads, 3): topk, cdf and max_error. None reuses the ranking.
    probes: int
    tiers: Tensor
    head_plans: Tensor
    query_order: Tensor | None = None  # int32 (batch, heads, length): the row at each place
    key_order: Tensor | None = None
    pinned_queries: Tensor | None = None  # bool (batch, heads, query blocks), after ordering
    pinned_keys: Tensor | None = None  # bool (batch, KV heads, key blocks)
    diffuse_heads: Tensor | None = None  # bool (batch, KV heads): those that stay dense


def regrouping_obstacle(
    lengths: tuple[int, int], has_mask_rows: bool, options: Options
) -> str | None:
    if options.is_banded:
        return "is_causal or a window"
    if has_mask_rows:
        return "a mask that differs between queries"
    return "more than 2^24 tokens" if lengths[0] > 2**24 or lengths[1] > 2**24 else None


def count_blocks(lengths: tuple[int, int], size: BlockSize) -> tuple[int, int]:
    return (lengths[0] + size[0] - 1) // size[0], (lengths[1] + size[1] - 1) // size[1]


def rule_of(topk: Share, cdf: Share, max_error: Share, q: Tensor) -> tuple[Tensor, int]:
    """The rule, and the probes that it needs. Nothing is copied from the host, which would wait."""
    if topk is None and cdf is None and max_error is None:
        max_error = DEFAULT_MAX_ERROR
    shares = topk, cdf, math.inf if max_error is None else max_error
    rule = constant(_filled, q, tuple(_numbers(share) for share in shares), q.shape[1])
    for column, (share, safest) in enumerate(zip(shares, (1, 1, 0), strict=True)):
        if isinstance(share, Tensor):  # its values cannot be checked, so a NaN keeps every block
            checked = share.detach().float().nan_to_num(safest).clamp(0, 1)
            rule = rule.select_scatter(checked, 1, column)
    return rule, 0 if max_error is None else PROBES


def _numbers(share: Share) -> tuple[float, ...]:
    if share is None or isinstance(share, Tensor):
        return (0.0,)
    return tuple(share) if isinstance(share, Sequence) else (share,)


def _filled(columns: tuple[tuple[float, ...], ...], heads: int, device: torch.device) -> Tensor:
    rule = torch.empty((heads, len(columns)), dtype=torch.float32, device=device)
    for column, values in enumerate(columns):
        for head, value in enumerate(values):
            rule[head if len(values) > 1 else slice(None), column].fill_(value)
    return rule


def constant(build: Callable[..., _Tensors], like: Tensor, *arguments: Hashable) -> _Tensors:
    """`build(*arguments, like.device)`, which must not be written to.

    Only the default stream shares one. Another could read it before it is filled, and a CUDA graph,
    which is never captured or warmed up on the default stream, must own all that it allocates.
    """
    device = like.device
    if is_traced(like) or (
        like.is_cuda and torch.cuda.current_stream(device) != torch.cuda.default_stream(device)
    ):
        return build(*arguments, device)
    return cast(_Tensors, _kept(build, *arguments, device))


@functools.lru_cache(maxsize=256)
def _kept(build: Callable[..., Any], *arguments: Hashable) -> Any:
    return build(*arguments)
