"""What every path does before and after it regroups tokens. None of it waits for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .masks import HIDING_DEPTH, narrowed, without_repeats
from .recipes import TILE
from .shapes import repeat_heads
from .sparsity import Selection, constant

Ranges = Sequence[tuple[int, int]]
Order = tuple[Tensor, Tensor]  # of queries and of keys

_PINNED, _FREE, _HIDDEN = range(3)  # in the order of their places


class Grouping(NamedTuple):
    """What regrouping needs of q or of k. All but `rows` are contiguous."""

    rows: Tensor
    order: Tensor  # int32 (batch, heads, length): the row at each place
    spans: Tensor  # int32 (batch, heads, 2): the first place that may move, and how many


def groupings(
    q: Tensor, k: Tensor, mask: Tensor | None, exact_queries: Ranges, exact_keys: Ranges
) -> tuple[Grouping, Grouping]:
    hidden = None if mask is None else hidden_keys(mask, k)
    return _start(q, exact_queries, None), _start(k, exact_keys, hidden)


def unchanged_order(x: Tensor) -> Tensor:
    places = torch.arange(x.shape[2], dtype=torch.int32, device=x.device)
    return places.repeat(*x.shape[:2], 1)


def arranged(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    selection: Selection,
    order: Order | None,
    exact_queries: Ranges,
    exact_keys: Ranges,
    block_queries: int,
) -> tuple[Selection, Tensor | None]:
    """The selection and the mask, for tokens in this order. Any order gives a right result."""
    query_order, key_order = order or (None, None)
    if mask is not None and key_order is not None:
        mask = _key_mask(mask, k).expand(*q.shape[:2], -1)
        mask = mask.gather(2, repeat_heads(key_order, q).long())[:, :, None]
    return selection._replace(
        query_order=query_order,
        key_order=key_order,
        pinned_queries=_pinned_blocks(q, exact_queries, query_order, block_queries),
        pinned_keys=_pinned_blocks(k, exact_keys, key_order, TILE),
    ), mask


def _start(x: Tensor, pinned: Ranges, hidden: Tensor | None) -> Grouping:
    """An order with pinned rows first and hidden rows last, and the span between."""
    batch, heads, length, _ = x.shape
    if hidden is None:
        order, spans = constant(_unmasked_start, x, tuple(pinned), length)
    else:
        order, spans = _sorted_by(
            constant(_kinds, x, tuple(pinned), length).where(~hidden, _HIDDEN)
        )
    # The kernels write to the order.
    order = order.expand(batch, heads, -1).clone(memory_format=torch.contiguous_format)
    return Grouping(x, order, spans.expand(batch, heads, -1).contiguous())


def _unmasked_start(pinned: Ranges, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    if pinned:
        return _sorted_by(_kinds(pinned, length, device))
    places = torch.arange(length, dtype=torch.int32, device=device)
    return places, torch.arange(0, length + 1, length, dtype=torch.int32, device=device)


def _sorted_by(kinds: Tensor) -> tuple[Tensor, Tensor]:
    spans = torch.stack([kinds == _PINNED, kinds == _FREE], -2).sum(-1, dtype=torch.int32)
    return kinds.argsort(dim=-1, stable=True).int(), spans


def _kinds(pinned: Ranges, length: int, device: torch.device) -> Tensor:
    kinds = torch.full((length,), _FREE, dtype=torch.uint8, device=device)
    for start, stop in pinned:
        kinds[start:stop].fill_(_PINNED)
    return kinds


def hidden_keys(mask: Tensor, k: Tensor) -> Tensor:
    """(batch or 1, KV heads or 1, keys): whether no query of the group sees a key."""
    mask = _key_mask(mask, k)
    if mask.dtype == torch.bool:
        hidden = ~mask
    else:
        bias = narrowed(mask, torch.float32)
        hidden = bias.isneginf() | (bias.amax(-1, keepdim=True) - bias >= HIDING_DEPTH)
    return hidden.unflatten(1, (k.shape[1], -1)).all(2) if mask.shape[1] > k.shape[1] else hidden


def _key_mask(mask: Tensor, k: Tensor) -> Tensor:
    return without_repeats(mask[(None,) * (4 - mask.dim())])[:, :, 0].expand(-1, -1, k.shape[2])


def _pinned_blocks(x: Tensor, pinned: Ranges, order: Tensor | None, block: int) -> Tensor | None:
    if not pinned:
        return None
    is_pinned = constant(_kinds, x, tuple(pinned), x.shape[2]) == _PINNED
    is_pinned = pad(is_pinned if order is None else is_pinned[order], (0, -x.shape[2] % block))
    return torch.unflatten(is_pinned, -1, (-1, block)).any(-1).expand(*x.shape[:2], -1).contiguous()
