"""The native ops of dense attention. Tensors are 4-D and HND."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import masks, memory_order, watch
from ..._core.recipes import EXACT
from ..._core.rounds import Round, rounds
from ..._core.types import MAX_COUNT, Options, Plan, Result, Shape, scale_of
from .library import TARGET_NUMBERS, ops


class Variant(NamedTuple):
    """The numbers that name a set of kernels."""

    target: int
    recipe: int


class _Heads(NamedTuple):
    """The tensors of a call, or of one of its rounds."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    out: Tensor
    lse: Tensor | None
    tripped: Tensor | None
    stored_variance: Tensor | None

    def within(self, own: Round, is_packed: bool) -> "_Heads":
        if is_packed:  # it has one sample, but a row of `tripped` for each sequence
            own = own._replace(samples=slice(None))
        mask, lse, tripped, variance = (
            None if x is None else own.of_queries(x)
            for x in (self.mask, self.lse, self.tripped, self.stored_variance)
        )
        q, out = own.of_queries(self.q), own.of_queries(self.out)
        return _Heads(
            q, own.of_keys(self.k), own.of_keys(self.v), mask, out, lse, tripped, variance
        )


def variant_of(plan: Plan, dtype: torch.dtype) -> Variant:
    is_exact_bfloat16 = plan.recipe is EXACT and dtype == torch.bfloat16
    return Variant(TARGET_NUMBERS[plan.backend], plan.recipe.number + is_exact_bfloat16)


def launch(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    offsets: tuple[Tensor | None, Tensor | None] = (None, None),
    out: Tensor | None = None,
) -> Result:
    """`mask` broadcasts to (batch, heads, queries, keys). `out` may be q, and overlaps no other.

    The int32 `offsets` of a packed batch cut its one sample into sequences. Each counts as at least
    the one before it and at most the number of tokens. Queries outside every sequence see no key.
    """
    is_in_place = out is not None and out.data_ptr() == q.data_ptr()
    out = torch.empty_like(q) if out is None else out
    lse = memory_order.empty_lse(q) if options.with_lse else None
    if q.numel() == 0:
        return out, lse
    variant, mask = variant_of(plan, q.dtype), compact(mask, q.shape[2], k.shape[2], options)
    offset_count = 0 if offsets[0] is None else offsets[0].numel()
    tripped = None if plan.recipe is EXACT else watch.new_entry(q, offset_count)
    whole = _Heads(q, k, v, mask, out, lse, tripped, options.stored_variance)
    calls = [whole]
    if plan.round_heads:
        calls = [whole.within(each, offset_count > 0) for each in rounds(q, k, plan.round_heads)]

    # All memory is taken before q is overwritten. The guard may read q again after a first attempt.
    first, numbers = calls[0], (*variant, *scalars(q, options))
    scratch = scratch_for(variant, first.q, first.k, first.mask, offset_count)
    partials = partials_for(plan, q)
    buffer = torch.empty_like(first.q) if is_in_place else None
    for call in calls:
        target = call.out if buffer is None else buffer[: len(call.q), : call.q.shape[1]]
        marks = call.tripped if call.tripped is None else call.tripped.contiguous()
        hints = marks, plan.has_few_keys, call.stored_variance, partials
        ops._attend.default(*call[:4], *offsets, target, call.lse, scratch, *numbers, *hints)
        for ours, theirs in ((target, call.out), (marks, call.tripped)):
            if ours is not theirs and ours is not None and theirs is not None:
                theirs.copy_(ours)
    return out, lse


def quantize(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    keeps_queries: bool,
) -> tuple[Tensor, Tensor]:
    """The bytes that `launch_quantized` needs in place of k and v, and of q if it is kept.

    Otherwise q is a sample of any number of rows, `mask` is the same for every query, and there is
    no band. The second result is bool (batch, heads): those that the bytes cannot serve.
    """
    tripped = q.new_zeros(q.shape[:2], dtype=torch.bool)
    variant, mask = variant_of(plan, q.dtype), compact(mask, q.shape[2], k.shape[2], options)
    packed = scratch_for(variant, q, k, mask, keeps_queries=keeps_queries)
    ops._quantize.default(
        q, k, v, mask, packed, keeps_queries, *variant, *scalars(q, options), tripped
    )
    return packed, tripped


def launch_quantized(
    plan: Plan,
    packed: Tensor,
    q: Tensor | None,
    out: Tensor,
    k_shape: Shape,
    mask: Tensor | None,
    options: Options,
    tripped: Tensor | None = None,
) -> Result:
    """It fills `out`, but for the heads that it marks in `tripped`. `mask` is `quantize`'s."""
    lse = memory_order.empty_lse(out) if options.with_lse else None
    if out.numel() > 0:
        mask = compact(mask, out.shape[2], k_shape[2], options)
        counter = out.new_zeros(1, dtype=torch.int32)  # its own, since streams may share `packed`
        numbers = *variant_of(plan, out.dtype), *scalars(out, options), tripped, plan.has_few_keys
        inputs, partials = (q, packed, *k_shape[1:3], mask), partials_for(plan, out)
        ops._attend_quantized.default(*inputs, out, lse, counter, *numbers, partials)
    return out, lse


def scalars(q: Tensor, options: Options) -> tuple[bool, int, int, float]:
    left, right = options.window
    return (
        options.is_causal,
        left if 0 <= left < MAX_COUNT else MAX_COUNT,
        right if 0 <= right < MAX_COUNT else MAX_COUNT,
        scale_of(q, options.scale),
    )


def compact(mask: Tensor | None, queries: int, keys: int, options: Options) -> Tensor | None:
    """Four dimensions, of size 1 wherever the mask repeats itself, but for contiguous keys."""
    if mask is None:
        return None
    mask = masks.without_repeats(mask[(None,) * (4 - mask.dim())])
    if mask.dtype not in (torch.bool, torch.float16, torch.bfloat16):
        mask = masks.narrowed(mask, torch.float32)
    if mask.shape[3] != keys or mask.stride(3) != 1:
        mask = mask.expand(-1, -1, -1, keys).contiguous()
    # What a finite bias hides depends on the other keys that the query sees.
    differs_by_query = mask.dtype != torch.bool and options.is_banded
    return mask.expand(-1, -1, queries if differs_by_query else -1, -1)


def scratch_for(
    variant: Variant,
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    offsets: int = 0,
    keeps_queries: bool = False,
    more: int = 0,
) -> Tensor:
    mask_shape = (0, 0, 0) if mask is None else mask.shape[:3]
    size = _scratch_bytes(variant, q.shape, k.shape, mask_shape, offsets, keeps_queries)
    return q.new_empty(size + more, dtype=torch.uint8)


def partials_for(plan: Plan, q: Tensor) -> Tensor | None:
    """Room for the sums of each part of each item that the plan splits."""
    if plan.key_split is None:
        return None
    size = _partial_bytes(variant_of(plan, q.dtype), q.shape[3])
    return q.new_empty(plan.key_split.parts, plan.key_split.items, size, dtype=torch.uint8)


@functools.lru_cache(maxsize=1024)
def _scratch_bytes(
    variant: Variant, q: Shape, k: Shape, mask: Shape, offsets: int, keeps_queries: bool
) -> int:
    return int(ops._scratch_bytes(*q, k[1], k[2], *mask, offsets, keeps_queries, *variant))


@functools.cache
def _partial_bytes(variant: Variant, head_dim: int) -> int:
    return int(ops._partial_bytes.default(*variant, head_dim))
