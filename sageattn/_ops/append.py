"""Writing new keys and values into a 16-bit cache, in ops that tracers and graphs can follow."""

import torch
from torch import Tensor

from .._core.types import Cache


def write(cache: Cache, k: Tensor, v: Tensor) -> Tensor:
    """Puts NHD k and v after each sample's length. Returns bool (batch,): those that have room.

    A sample whose length is out of range, or that lacks a page, leaves the cache as it was.
    """
    batch, count = k.shape[:2]
    pages, page_keys = cache.k.shape[:2]
    lengths = cache.lengths.long()[:, None]
    places = (lengths + torch.arange(count, device=k.device)).clamp(0, cache.capacity() - 1)
    sample = torch.arange(batch, device=k.device)[:, None]
    page = sample if cache.table is None else cache.table.long().gather(1, places // page_keys)
    has_room = (lengths >= 0) & (lengths <= cache.capacity() - count) & (page >= 0) & (page < pages)
    has_room = has_room.all(1)

    # No op skips an entry without waiting for the GPU. So such a sample repeats the writes of one
    # that has room. If none has, they all write back what they have read.
    source = sample[:, 0].where(has_room, has_room.int().argmax())
    where = page[source].clamp(0, pages - 1), places[source] % page_keys
    for old, new in ((cache.k, k), (cache.v, v)):
        old[where] = new[source].where(has_room.any(), old[where])
    return has_room
