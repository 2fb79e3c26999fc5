"""`QuantizedKVCache`, and the errors of its arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks, shapes, tracing
from .._core.byte_cache import (
    APPEND,
    DROP,
    EVICT,
    LENGTH,
    OVERWRITE,
    ROLL,
    ByteCache,
    change_of,
    stored_width,
)
from .._core.sparsity import Share
from .._core.types import MAX_COUNT, MAX_HEAD_DIM, NO_WINDOW
from .._ops import byte_cache as ops
from .sparse import checked_rule

Counts = int | Sequence[int] | Tensor  # one for all samples, or one for each


class QuantizedKVCache:
    """One layer's keys and values in 8 bits. docs/kv-cache.md explains it.

    Args:
        batch, heads, capacity, head_dim: the shape of K when the cache is full.
        sinks: how many of each sample's first tokens are never evicted.
        dtype: that of every q, k and v, which is float16 or bfloat16.
        tensor_layout: theirs too, as in `sageattn`.
    """

    def __init__(
        self,
        batch: int,
        heads: int,
        capacity: int,
        head_dim: int,
        *,
        sinks: int = 0,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        tensor_layout: str = "HND",
    ) -> None:
        _check_sizes(batch=batch, heads=heads, capacity=capacity, head_dim=head_dim, sinks=sinks)
        checks.check_layout(tensor_layout)
        if dtype not in (torch.float16, torch.bfloat16):
            raise TypeError(f"dtype must be torch.float16 or torch.bfloat16; got {dtype}")
        self.dtype, self.tensor_layout, self._head_dim = dtype, tensor_layout, head_dim
        slots = batch, heads, capacity
        with torch.inference_mode(False):  # so that it can be changed in either mode
            rows = torch.empty(2, *slots, stored_width(head_dim), dtype=torch.uint8, device=device)
            scales = rows.new_empty((*slots, 2), dtype=torch.bfloat16)
            occupancy = rows.new_zeros((batch, 4), dtype=torch.int32)
        target = ops.target_for(rows.device, head_dim)
        self._cache = ByteCache(rows, scales, occupancy, sinks, target)
        # The host's copy. Once a graph holds an edit, only the device knows them.
        self._lengths: list[int] | None = [0] * batch

    @property
    def lengths(self) -> list[int]:
        """The number of tokens that each sample holds."""
        return list(self._lengths or self._cache.occupancy[:, LENGTH].tolist())

    @property
    def capacity(self) -> int:
        return self._cache.capacity

    @property
    def device(self) -> torch.device:
        return self._cache.rows.device

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._cache[:3])

    def append(
        self, k: Tensor, v: Tensor, counts: Counts | None = None, *, evict: bool = False
    ) -> None:
        """Add tokens: all of them, or each sample's last `counts`.

        With `evict`, the oldest tokens after the sinks make room where there is none.
        """
        self._store(ROLL if checks.flag("evict", evict) else APPEND, k, v, counts)

    def overwrite(self, k: Tensor, v: Tensor, counts: Counts | None = None) -> None:
        """Replace the newest tokens with as many others."""
        self._store(OVERWRITE, k, v, counts)

    def evict(self, counts: Counts) -> None:
        """Remove the oldest tokens after the sinks."""
        self._edit(EVICT, None, None, counts)

    def drop(self, counts: Counts) -> None:
        """Remove the newest tokens."""
        self._edit(DROP, None, None, counts)

    def clear(self) -> None:
        """Remove all tokens, sinks included."""
        self._cache.occupancy.zero_()
        is_known = self._known_lengths() is not None
        self._lengths = [0] * len(self._cache.occupancy) if is_known else None

    def attend(
        self,
        q: Tensor,
        *,
        causal: bool = False,
        sm_scale: float | None = None,
        attn_mask: Tensor | None = None,
        window_size: tuple[int, int] | None = NO_WINDOW,
        precision: str = "auto",
        topk: Share = None,
        cdf: Share = None,
        max_error: Share = None,
        return_lse: bool = False,
        wait: bool = True,
    ) -> Any:
        """Attention of q to the tokens held. The arguments not listed are as in `sageattn`.

        Args:
            causal: the last query sees every key, the one before it all but the last, and so on.
            attn_mask: bool, with a last column that stands for each sample's newest token.
            topk, cdf, max_error: any of them makes the call sparse, as in `sparse_sageattn`.
            wait: whether to wait for the GPU, and raise FloatingPointError if 8 bits cannot serve
                a row. Otherwise, and in a CUDA graph, such a row is NaN.
        """
        options = checks.options(
            self.tensor_layout, False, sm_scale, return_lse, window_size, precision, "int8"
        )
        if checks.flag("causal", causal):
            options = options._replace(window=(options.window[0], 0))
        q, lengths = self._checked("q", q), self._known_lengths()
        mask = None if attn_mask is None else _checked_mask(attn_mask, q, lengths)
        rule: tuple[Tensor | None, int] = None, 0
        if topk is not None or cdf is not None or max_error is not None:
            rule = checked_rule(topk, cdf, max_error, q)
        waits = checks.flag("wait", wait)
        out, *lse = ops.attend(self._cache, lengths, q, mask, options, rule, waits)
        out = shapes.swapped(out, self.tensor_layout)
        return (out, *lse) if return_lse else out

    def read(self) -> tuple[Tensor, Tensor]:
        """Copies of K and V in 16 bits, oldest first. Shorter samples start with zeros."""
        k, v = ops.read(self._cache, self._head_dim, self.dtype)
        return shapes.swapped(k, self.tensor_layout), shapes.swapped(v, self.tensor_layout)

    def select(self, samples: Sequence[int]) -> "QuantizedKVCache":
        """A new cache with copies of these samples, which may repeat, as beams do."""
        lengths, (rows, scales, occupancy, sinks, target) = self.lengths, self._cache
        if not isinstance(samples, Sequence) or not all(map(checks.is_integer, samples)):
            raise TypeError(f"samples must be a list of integers; got {samples!r}")
        if not samples or not 0 <= min(samples) <= max(samples) < len(lengths):
            raise ValueError(f"give one or more samples below {len(lengths)}; got {samples}")
        new, chosen = object.__new__(type(self)), list(samples)
        with torch.inference_mode(False):
            rows = rows.index_select(1, occupancy.new_tensor(chosen))
            cache = ByteCache(rows, scales[chosen], occupancy[chosen], sinks, target)
        vars(new).update(vars(self), _cache=cache, _lengths=[lengths[i] for i in samples])
        return new

    def __deepcopy__(self, _memo: object) -> "QuantizedKVCache":
        return self.select(range(len(self._cache.occupancy)))

    def __reduce__(self) -> Any:
        raise TypeError(
            "a QuantizedKVCache cannot be pickled, because its format may change; save the result "
            "of read(), or use copy.deepcopy"
        )

    def _known_lengths(self) -> list[int] | None:
        """A graph will be replayed at other lengths."""
        return None if tracing.is_recording(self.device) else self._lengths

    def _store(self, kind: int, k: Tensor, v: Tensor, counts: Counts | None) -> None:
        k, v = self._checked("k", k), self._checked("v", v)
        if k.shape != v.shape:
            raise ValueError(f"k and v must have one length; got {k.shape[2]} and {v.shape[2]}")
        self._edit(kind, k, v, k.shape[2] if counts is None else counts)

    def _edit(self, kind: int, k: Tensor | None, v: Tensor | None, counts: Counts) -> None:
        batch = len(self._cache.occupancy)
        count, of_each = _checked_counts(counts, batch, self.device)
        if tracing.is_recording(self.device):
            ops.edit(self._cache, kind, k, v, count, of_each)
            self._lengths = None
            return
        asked = counts.tolist() if isinstance(counts, Tensor) else counts
        asked = asked if isinstance(asked, Sequence) else [asked] * batch
        pairs = zip(self.lengths, asked, strict=True)
        rows = 0 if k is None else k.shape[2]
        lengths = [change_of(self._cache, held, kind, int(n), rows).length for held, n in pairs]
        ops.edit(self._cache, kind, k, v, count, of_each)
        self._lengths = self._lengths and lengths

    def _checked(self, name: str, given: Tensor) -> Tensor:
        """In HND."""
        checks.check_dense(name, given)
        tracing.check_no_gradient("QuantizedKVCache", given)
        x = given if given.dtype == self.dtype else checks.autocast(given)
        if x.dtype != self.dtype:
            raise TypeError(f"{name} must have the cache's dtype, {self.dtype}; got {x.dtype}")
        if x.device != self.device:
            raise ValueError(f"{name} must be on the cache's device, {self.device}; got {x.device}")
        x, (_, batch, heads, *_) = shapes.swapped(x, self.tensor_layout), self._cache.rows.shape
        if x.dim() == 4 and (x.shape[0], x.shape[3]) == (batch, self._head_dim):
            has_heads = x.shape[1] % heads == 0 if name == "q" else x.shape[1] == heads
            if has_heads:
                return x
        raise ValueError(
            f"{name} must be 4-D, with batch {batch}, {'a multiple of ' * (name == 'q')}{heads} "
            f"heads and head dim {self._head_dim}; got {tuple(given.shape)} with "
            f"tensor_layout={self.tensor_layout!r}"
        )


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        checks.at_least(int(name != "sinks"), name, size)
    if sizes["sinks"] >= sizes["capacity"]:
        raise ValueError(f"sinks must be fewer than the capacity; got {sizes}")
    if sizes["head_dim"] > MAX_HEAD_DIM:
        raise NotImplementedError(f"the head dim must be at most {MAX_HEAD_DIM}; got {sizes}")
    if sizes["batch"] * sizes["heads"] * sizes["capacity"] > MAX_COUNT:
        raise NotImplementedError(f"a cache holds at most 2^30 keys over all heads; got {sizes}")


def _checked_counts(counts: Any, batch: int, device: torch.device) -> tuple[int, Tensor | None]:
    """The count of all samples, or else int32 for each. One out of range stays out of range."""
    if checks.is_integer(counts):
        return counts, None
    if isinstance(counts, (list, tuple)) and all(map(checks.is_integer, counts)):
        counts = torch.tensor(counts, dtype=torch.int64, device=device)
    if not isinstance(counts, Tensor):
        raise TypeError(f"counts must be an integer, or a list or tensor of them; got {counts!r}")
    checks.check_indices("counts", counts)
    if counts.shape != (batch,) or counts.device != device:
        raise ValueError(
            f"counts must have {batch} entries, on {device}; got the shape {tuple(counts.shape)} "
            f"on {counts.device}"
        )
    return 0, counts.clamp(-1, MAX_COUNT + 1).int()


def _checked_mask(mask: Tensor, q: Tensor, lengths: list[int] | None) -> Tensor:
    checks.check_dense("attn_mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"a cache's attn_mask must be bool; got {mask.dtype}")
    checks.check_device("attn_mask", mask.device, q.device)
    rows, least = tuple(q.shape[:3]), 1 if lengths is None else max(1, *lengths)
    if mask.dim() == 0 or shapes.broadcast(rows, mask.shape[:-1]) != rows or mask.shape[-1] < least:
        raise ValueError(
            f"attn_mask must broadcast to (batch, heads, queries) = {rows}, and have at least "
            f"{least} columns; got {tuple(mask.shape)}"
        )
    return mask[(None,) * (4 - mask.dim())]
