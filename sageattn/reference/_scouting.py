"""Finding the queries that are unlike the rest of their block, and the tiles that they need."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.grouping import unchanged_order
from .._core.recipes import TILE
from .._core.shapes import repeat_heads
from .._core.sparsity import POOL, SUSPECTS, Selection
from ._operands import Operands
from ._rounding import in_groups


class Scouted(NamedTuple):
    # (batch, heads, query blocks, tiles): the largest share that any query gives one of a tile's
    # pools, or its own key there.
    most_shares: Tensor
    best_tiles: Tensor  # (batch, heads, queries): that of each query's best pool


def scout(operands: Operands, selection: Selection, block_queries: int) -> Scouted:
    most, best, tiles = [], [], -(-operands.k.shape[2] // TILE)
    parts = (x.split(block_queries, 2) for x in (operands.q, *_own_keys(operands, selection)))
    for block, own_tiles, own_scores in zip(*parts, strict=True):
        scores, step = operands.scores(block, operands.pools)
        scores = (scores * step * math.log(2)).flatten(3)
        of_tiles = in_groups(scores.softmax(3).nan_to_num(0), TILE // POOL).amax(4)
        own_shares = ((own_scores - scores.logsumexp(3)).exp() / POOL).nan_to_num(1).clamp_max(1)
        most.append(of_tiles.amax(2)[..., :tiles].scatter_reduce(2, own_tiles, own_shares, "amax"))
        best.append(of_tiles.argmax(3).clamp_max(tiles - 1))
    return Scouted(torch.stack(most, 2), torch.cat(best, 2))


def _own_keys(operands: Operands, selection: Selection) -> tuple[Tensor, Tensor]:
    """The tile and the score of the key of each query's own token. The queries are the last."""
    q, k = operands.q, operands.k
    rows, key_rows = selection.query_order, selection.key_order
    if rows is None or key_rows is None:
        rows, key_rows = unchanged_order(q), unchanged_order(k)
    if q.shape[2] > k.shape[2]:
        return torch.zeros_like(rows).long(), torch.full_like(rows, -math.inf, dtype=torch.float32)
    places = repeat_heads(key_rows.argsort(2), q).gather(2, rows.long() + k.shape[2] - q.shape[2])
    own = repeat_heads(k - operands.centre, q).take_along_dim(places[..., None], 2)
    return places // TILE, (q.float() * own).sum(3) * operands.scale


def suspects_among(oddness: Tensor) -> Tensor:
    """The last place in each run that is oddest, in whole numbers up to 511."""
    queries = oddness.shape[2]
    run, place = -(-queries // SUSPECTS), torch.arange(queries, device=oddness.device)
    ranks = oddness.nan_to_num(0).clamp(0, 511).long() * queries + place
    return in_groups(pad(ranks, (0, run * SUSPECTS - queries), value=-1), run).amax(3) % queries
