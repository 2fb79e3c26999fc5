"""Running a checked packed batch, whose tensors are (tokens, heads, head_dim), eager or traced."""

import functools
import itertools
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.native import attention as native
from .._core import checks, masks, memory_order, settings, shapes, tracing
from .._core.types import NO_WINDOW, Options, Plan, Problem, Shape
from . import attention, define, dispatch, recording

_LARGEST_OFFSET = 2**31 - 1


class _Layout(NamedTuple):
    """What a call can work out from its checked signature, once."""

    problem: Problem
    out_strides: Shape
    views: list[tuple[Shape, Shape]]  # the sizes and strides of q, k, v and out as one HND sample


def run(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, options: Options
) -> list[Tensor]:
    """The output and, if asked, the log-sum-exp."""
    needs_gradients = tracing.needs_gradients(q, k, v, None, options.precision)
    if tracing.is_traced(q):
        checks.check_signature(checks.signature(q, k, v), "NHD")
        return list(_op(q, k, v, q_offsets, k_offsets, None, options))
    return _kernel(q, k, v, q_offsets, k_offsets, None, options, needs_gradients)


def _kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    _mask: None,
    options: Options,
    needs_gradients: bool = False,
) -> list[Tensor]:
    sequences = q_offsets.numel() - 1
    needs_gradients = needs_gradients or dispatch.is_checkpointed(options)
    layout = _layout(checks.signature(q, k, v), sequences, needs_gradients)
    plan = dispatch.remembered_plan(options, q.device, layout.problem)
    if plan.qk_dtype and options.precision == "auto" and settings.sparse() != settings.DENSE:
        dispatch.notice("sageattn keeps packed batches dense, whatever `sparse` is set to")
    if sequences == 0 or q.numel() == 0 or k.numel() == 0 or q.is_meta:
        return _one_by_one(q, k, v, [(slice(0), slice(0))], options)
    if plan.is_native:
        try:
            with recording.Measurement(plan, q.device) if recording.logs else nullcontext():
                return _by_kernels(plan, layout, (q, k, v), (q_offsets, k_offsets), options)
        except torch.OutOfMemoryError:
            if options.precision != "auto":
                raise
    spans = zip(_spans(q_offsets, len(q)), _spans(k_offsets, len(k)), strict=True)
    return _one_by_one(q, k, v, list(spans), options)


@functools.lru_cache(maxsize=1024)  # short calls feel each microsecond
def _layout(tensors: checks.Signature, sequences: int, needs_gradients: bool) -> _Layout:
    checks.check_signature(tensors, "NHD")
    (q, k, v), strides, (dtype, *_), _ = checks.fields(tensors)
    out_strides = memory_order.output_strides(q, strides[0], q[2])
    sizes = [(1, *shapes.in_hnd(x, "NHD")) for x in (q, k, v, q)]
    steps = [(0, *shapes.in_hnd(x, "NHD")) for x in (*strides, out_strides)]
    problem = Problem(dtype, sizes[0], sizes[1], v[2], None, False, needs_gradients, sequences)
    return _Layout(problem, out_strides, list(zip(sizes, steps, strict=True)))


def _by_kernels(
    plan: Plan,
    layout: _Layout,
    inputs: tuple[Tensor, Tensor, Tensor],
    offsets: tuple[Tensor, Tensor],
    options: Options,
) -> list[Tensor]:
    out = inputs[0].new_empty_strided(inputs[0].shape, layout.out_strides)
    q, k, v, target = (x.as_strided(*y) for x, y in zip((*inputs, out), layout.views, strict=True))
    offsets = _for_kernels(offsets[0], q.device), _for_kernels(offsets[1], q.device)
    lse = native.launch(plan, q, k, v, None, options, offsets, target)[1]
    return [out] if lse is None else [out, lse[0]]


def _for_kernels(offsets: Tensor, device: torch.device) -> Tensor:
    if offsets.dtype != torch.int32 or offsets.device != device:
        # The clamp's copy is never pinned, so the transfer has read it by the time it returns.
        offsets = offsets.clamp(0, _LARGEST_OFFSET).int().to(device, non_blocking=True)
    return offsets.contiguous()


def _bounds(offsets: Tensor, tokens: int) -> Tensor:
    """The offsets as the kernels read them."""
    return offsets.long().clamp(0, tokens).cummax(0).values


def _spans(offsets: Tensor, tokens: int) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(_bounds(offsets, tokens).tolist())]


def _one_by_one(
    q: Tensor, k: Tensor, v: Tensor, spans: list[tuple[slice, slice]], options: Options
) -> list[Tensor]:
    out = memory_order.empty_output(q, v.shape[2]).zero_()
    lse = memory_order.empty_lse(q.transpose(0, 1)).fill_(-math.inf)
    for rows, keys in spans:
        part, part_lse = attention.run(
            q[None, rows], k[None, keys], v[None, keys], None, "NHD", options
        )
        out[rows] = part[0]
        if part_lse is not None:
            lse[:, rows] = part_lse[0]
    return [out, lse] if options.with_lse else [out]


def _through_a_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    _mask: None,
    options: Options,
) -> list[Tensor]:
    """For a tracer, which cannot read the offsets and must follow gradients or dropout."""
    q_bounds = _bounds(q_offsets.to(q.device), q.shape[0])
    k_bounds = _bounds(k_offsets.to(q.device), k.shape[0])
    query = torch.arange(q.shape[0], device=q.device)[:, None]
    key = torch.arange(k.shape[0], device=q.device)
    # Outside every sequence these two are equal, which leaves no key between their bounds.
    following = torch.searchsorted(q_bounds, query, right=True)
    start, end = (following - 1).clamp_min(0), following.clamp_max(q_bounds.shape[0] - 1)
    mask = (key >= k_bounds[start]) & (key < k_bounds[end])
    if options.is_causal:
        mask = mask & (key - k_bounds[start] <= query - q_bounds[start])
    diagonal = k_bounds[end] + (query - q_bounds[end])
    mask = masks.in_window(mask, key, diagonal, options.window)
    options = options._replace(is_causal=False, window=NO_WINDOW)
    out, lse = attention.run(q[None], k[None], v[None], mask, "NHD", options)
    return [out[0]] if lse is None else [out[0], lse[0]]


def _shapes_only(q: Tensor, _k: Tensor, v: Tensor, *arguments: Any) -> list[Tensor]:
    out = memory_order.empty_output(q, v.shape[2])
    return [out, memory_order.empty_lse(q.transpose(0, 1))] if arguments[-1].with_lse else [out]


def _under_vmap(size: int, dims: tuple[int | None, ...], *arguments: Any) -> list[Tensor]:
    """One call for each element, since the offsets may be mapped too."""
    placed = list(zip(arguments, (*dims, None), strict=True))
    calls = [_op(*(x if d is None else x.select(d, i) for x, d in placed)) for i in range(size)]
    return [torch.stack(each) for each in zip(*calls, strict=True)]


_SCHEMA = "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets"
_op = define.attention_op(
    "_packed_attention", _SCHEMA, _kernel, _shapes_only, _through_a_mask, _under_vmap
)
