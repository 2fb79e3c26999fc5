"""Putting similar tokens in the same block, and similar keys in the same pool.

A cut depends on the last bits of its sums, so the kernels find another order of the same quality.
"""

import torch
from torch import Tensor

from .._core.grouping import Grouping, Order
from .._core.recipes import SAMPLE, TILE, sampled_ranks
from .._core.shapes import repeat_heads
from .._core.sparsity import POOL
from ._rounding import TINY

# As in csrc/abi/sparse.h and csrc/common/sparse/split.h.
_SKETCH_DIM, _HELD_OUT, _DIFFUSE_SHARE = 16, 6, 0.6
_ROUNDS, _BINS, _SAMPLED = 4, 256, 128


def regrouped(
    queries: Grouping, keys: Grouping, block_queries: int, diffuse_heads: Tensor | None = None
) -> Order:
    """It marks the KV heads that have nothing to skip in `diffuse_heads`, and leaves them be."""
    with torch.autocast("cuda" if keys.rows.is_cuda else "cpu", enabled=False):
        for_queries, for_keys, unexplained = _projections(queries, keys)
        of_queries = _finite(queries.rows.float() @ repeat_heads(for_queries, queries.rows))
        query_order = _halved(queries, of_queries, block_queries, block_queries)
        key_order = _halved(keys, _finite(keys.rows.float() @ for_keys), TILE, POOL)
    if diffuse_heads is None:
        return query_order, key_order
    stays = diffuse_heads.copy_(unexplained > _DIFFUSE_SHARE)[..., None]
    query_order = queries.order.where(repeat_heads(stays, queries.rows), query_order)
    return query_order, keys.order.where(stays, key_order)


def _finite(rows: Tensor) -> Tensor:
    return rows.float().nan_to_num(0, 0, 0)


def _projections(queries: Grouping, keys: Grouping) -> tuple[Tensor, Tensor, Tensor]:
    """For each KV head, the matrices that turn queries and keys into sketches in score units.

    Also the share of the scores' variance that the keys' sketches miss.
    """
    heads, device = keys.rows.shape[1], keys.rows.device
    each, column = (torch.arange(n, device=device) for n in (SAMPLE, _SKETCH_DIM))

    def differences(side: Grouping) -> Tensor:
        first, second = (_sampled(side, heads, (column * 88 + x) % SAMPLE) for x in (0, 132))
        return (first - second).mT

    of_queries, of_keys = _sampled(queries, heads, each), _sampled(keys, heads, each)
    of_keys = of_keys - of_keys.mean(2, keepdim=True)
    by_keys, _ = _orthonormal(of_keys @ differences(queries))
    by_queries, unexplained = _orthonormal(of_queries @ differences(keys))
    return of_keys.mT @ by_keys, of_queries.mT @ by_queries, unexplained


def _sampled(side: Grouping, kv_heads: int, strata: Tensor) -> Tensor:
    """Rows among those that may move. The heads of a group take turns, at its first's places."""
    rows, order, spans = (torch.unflatten(x, 1, (kv_heads, -1)) for x in side)
    places = spans[:, :, 0, :1] + sampled_ranks(spans[:, :, 0, 1:], rows.device)[..., strata]
    row = order[:, :, 0].gather(2, places.clamp_max(order.shape[3] - 1))
    head = torch.arange(len(strata), device=rows.device) % rows.shape[2]
    return _finite(rows.flatten(2, 3).take_along_dim((head * rows.shape[3] + row)[..., None], 2))


def _orthonormal(columns: Tensor) -> tuple[Tensor, Tensor]:
    """By Gram-Schmidt, with the share of the last columns that those before them leave over."""
    before, basis, squares = columns[..., -_HELD_OUT:].square().sum((2, 3)), [], []
    for _ in range(_SKETCH_DIM):
        own, columns = columns[..., :1], columns[..., 1:]
        squares.append(own.square().sum(2, keepdim=True))
        basis.append(own * squares[-1].rsqrt().where(squares[-1] > TINY, 0))
        columns = columns - basis[-1] @ (basis[-1].mT @ columns)
    return torch.cat(basis, 3), torch.cat(squares[-_HELD_OUT:], 3).sum((2, 3)) / before


def _halved(side: Grouping, sketches: Tensor, block: int, pool: int) -> Tensor:
    """The order after halving each span again and again: into blocks, and those into pools."""
    # All heads lie end to end, so that one pass splits every node of a level.
    length, sketches = side.order.shape[2], sketches.flatten(0, 2)
    origin = torch.arange(0, side.order.numel(), length, device=side.order.device)
    at_place = (side.order.flatten(0, 1) + origin[:, None]).flatten()
    first, count = side.spans.flatten(0, 1).long().unbind(1)
    nodes = torch.stack([origin, first, first + count])
    while True:
        origin, first, end = nodes
        low, high = first // block, (end + block - 1) // block
        cut = (low + high + 1) // 2 * block
        unit = block
        while (unit := unit // 2) >= pool:  # within one block, at the coarsest edge that it spans
            cut = cut.where(cut < end, (first // unit + 1) * unit)
        splits = (first < cut) & (cut < end)
        if not splits.any():
            return (at_place % length).view(side.order.shape).int()
        (origin, first, end), cut = nodes[:, splits], cut[splits]
        _split(sketches, at_place, origin + first, cut - first, end - first)
        nodes = torch.cat([torch.stack([origin, first, cut]), torch.stack([origin, cut, end])], 1)


def _split(sketches: Tensor, at_place: Tensor, first: Tensor, left: Tensor, count: Tensor) -> None:
    """In each node, move the `left` rows that lie lowest along its direction to its start."""
    ranks = sampled_ranks(count[:, None], first.device)[:, :: SAMPLE // _SAMPLED]
    sample = sketches[at_place[first[:, None] + ranks]]
    mean = sample.mean(1, keepdim=True)
    direction = _direction(sample - mean)

    node = torch.repeat_interleave(count)
    rank = torch.arange(len(node), device=node.device) - (count.cumsum(0) - count)[node]
    places = first[node] + rank
    rows = at_place[places]
    along = ((sketches[rows] - mean[node, 0]) * direction[node]).sum(1)
    bins = (along * (_BINS / 4) + _BINS / 2).nan_to_num(0).clamp(0, _BINS - 1).long()
    goes_right = torch.empty_like(node)
    goes_right[(node * _BINS + bins).argsort(stable=True)] = (rank >= left[node]).long()
    at_place[places] = rows[(2 * node + goes_right).argsort(stable=True)]


def _direction(centred: Tensor) -> Tensor:
    """From one half to the other, by two-means, in units of the sample's mean distance along it."""
    apart = centred[:, _SAMPLED // 2, None]
    for _ in range(_ROUNDS - 1):
        unit = apart / apart.abs().amax(2, keepdim=True).clamp_min(TINY)
        apart = torch.where(unit @ centred.mT > 0, 1.0, -1.0).to(centred) / _SAMPLED @ centred
    unit = apart / apart.abs().amax(2, keepdim=True).clamp_min(TINY)
    return (unit / (unit @ apart.mT))[:, 0]
