"""What says which blocks a sparse call computes: its rule, its selection, or a block mask."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .tracing import is_traced
from .types import NO_WINDOW, Options

Share = float | Sequence[float] | Tensor | None
BlockSize = tuple[int, int]  # queries and keys
_Tensors = TypeVar("_Tensors")

HIDDEN, ESTIMATED, COMPUTED = range(3)  # the entries of a block map

# Dropping a block is safe only where attention is uneven, so the default also keeps each block
# whose mass is at least this floor times the mean. docs/sparse.md has the measurements.
_DEFAULT_CDF, _DEFAULT_FLOOR = 0.999, 0.1


class Selection(NamedTuple):
    """How to choose key blocks. All are contiguous."""

    rule: Tensor  # float32 (heads, 3): topk, cdf and floor
    query_order: Tensor | None  # int32 (batch, heads, length): the row at each place
    key_order: Tensor | None
    pinned_queries: Tensor | None  # bool (batch, heads, query blocks), after ordering
    pinned_keys: Tensor | None  # bool (batch, KV heads, key blocks)


def regrouping_obstacle(lengths: BlockSize, has_mask_rows: bool, options: Options) -> str | None:
    if options.is_causal or options.window != NO_WINDOW:
        return "is_causal or a window"
    if has_mask_rows:
        return "a mask that differs between queries"
    return "more than 2^24 tokens" if lengths[0] > 2**24 or lengths[1] > 2**24 else None


def count_blocks(lengths: tuple[int, int], size: BlockSize) -> tuple[int, int]:
    return (lengths[0] + size[0] - 1) // size[0], (lengths[1] + size[1] - 1) // size[1]


def rule_of(topk: Share, cdf: Share, q: Tensor) -> Tensor:
    """float32 (heads, 3), made with no copy from the host, which would wait for the GPU."""
    floor = math.inf
    if topk is None and cdf is None:
        cdf, floor = _DEFAULT_CDF, _DEFAULT_FLOOR
    rule = constant(_filled, q, (_numbers(topk), _numbers(cdf), (floor,)), q.shape[1])
    for column, share in enumerate((topk, cdf)):
        if isinstance(share, Tensor):  # its values cannot be checked, so a NaN keeps every block
            rule = rule.select_scatter(share.detach().float().nan_to_num(1).clamp(0, 1), 1, column)
    return rule


def per_head(values: Share, q: Tensor) -> Tensor:
    """Contiguous float32 (heads,), made likewise."""
    if isinstance(values, Tensor):
        return values.detach().float().clamp_min(0)
    return constant(_filled, q, (_numbers(values),), q.shape[1])[:, 0]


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
