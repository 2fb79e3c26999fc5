"""The rule that chooses key blocks: topk, cdf and floor for each head."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._tensor_cache import constant

Share = float | Sequence[float] | Tensor | None

# Dropping a block is safe only where attention is uneven, so the default also keeps each block
# whose mass is at least this floor times the mean. docs/sparse.md has the measurements.
_DEFAULT_CDF, _DEFAULT_FLOOR = 0.999, 0.1


def as_tensor(topk: Share, cdf: Share, q: Tensor) -> Tensor:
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
