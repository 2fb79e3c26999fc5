"""Putting similar tokens in the same block. It works on integers, so that the kernels can match it
bit for bit.
"""

import torch
from torch import Tensor

from .._core.grouping import LEVELS, Grouping
from .._core.recipes import SAMPLE, sampled_ranks

_ITERATIONS = 5
_BIN_BITS = 8


def regrouped(grouping: Grouping, block: int) -> Tensor:
    """The order after halving each span again and again, down to blocks."""
    rows, centre, gain, order, spans = grouping
    scaled = (rows.float().nan_to_num(0, 0, 0) - centre[:, :, None]) * gain[:, :, None]
    sketch = scaled.nan_to_num(0).round().clamp(-LEVELS, LEVELS).int().flatten(0, 2)
    # All heads lie end to end, so that one pass splits every node of a level.
    length = order.shape[2]
    origin = torch.arange(0, order.numel(), length, device=order.device)
    at_place = (order.flatten(0, 1) + origin[:, None]).flatten()
    first, count = spans.flatten(0, 1).long().unbind(1)
    nodes = torch.stack([origin, first, first + count])
    while True:
        low, high = nodes[1] // block, (nodes[2] + block - 1) // block
        splits = high - low > 1
        if not splits.any():
            return (at_place % length).view(order.shape).int()
        origin, first, end = nodes[:, splits]
        cut = (low + high + 1)[splits] // 2 * block
        _split(sketch, at_place, origin + first, cut - first, end - first)
        nodes = torch.cat([torch.stack([origin, first, cut]), torch.stack([origin, cut, end])], 1)


def _split(sketch: Tensor, at_place: Tensor, first: Tensor, left: Tensor, count: Tensor) -> None:
    """In each node, move the `left` rows that lie lowest along its direction to its start."""
    sample = sketch[at_place[first[:, None] + sampled_ranks(count[:, None], first.device)]]
    direction, lowest, highest = _direction(sample)
    shift = (torch.frexp((highest - lowest).float()).exponent - _BIN_BITS).clamp_min(0)

    node = torch.repeat_interleave(count)
    rank = torch.arange(len(node), device=node.device) - (count.cumsum(0) - count)[node]
    places = first[node] + rank
    rows = at_place[places]
    along = (sketch[rows] * direction[node]).sum(-1)
    bins = (along.clamp(lowest[node], highest[node]) - lowest[node]) >> shift[node]
    goes_right = torch.empty_like(node)
    goes_right[((node << _BIN_BITS) + bins).argsort(stable=True)] = (rank >= left[node]).long()
    at_place[places] = rows[(2 * node + goes_right).argsort(stable=True)]


def _direction(sample: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From one half's mean to the other's, by two-means; and the sample's extent along it."""
    total = sample.sum(1)
    is_right = (torch.arange(SAMPLE, device=sample.device) == SAMPLE // 2)[None, :, None]
    for _ in range(_ITERATIONS):
        apart = SAMPLE * (sample * is_right).sum(1) - is_right.sum(1) * total
        largest = apart.abs().amax(1, keepdim=True).clamp_min(1)
        direction = (apart * LEVELS).div(largest, rounding_mode="trunc").int()
        along = (sample * direction[:, None]).sum(2)
        is_right = (SAMPLE * along > (total * direction).sum(1, keepdim=True))[..., None]
    return direction, along.amin(1), along.amax(1)
