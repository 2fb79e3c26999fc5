"""Running a checked packed batch, whose tensors are (tokens, heads, head_dim), eager or traced."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dense, _dispatch, _memory_order, _ops, _plan, _shapes, _traceable
from ._options import NO_WINDOW, Request
from ._visibility import in_window

_LARGEST_OFFSET = 2**31 - 1


def attend(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, request: Request
) -> list[Tensor]:
    """The output and, if asked, the log-sum-exp."""
    needs_gradients = _checks.needs_gradients(q, k, v, None, request.precision)
    if not _checks.is_traced(q):
        return _attend_eagerly(q, k, v, q_offsets, k_offsets, request, needs_gradients)
    if request.dropout_p:  # the op must be a pure function
        return _through_a_mask(q, k, v, q_offsets, k_offsets, request)
    return list(_op(q, k, v, q_offsets, k_offsets, *_traceable.flatten(None, request)))


def _attend_eagerly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    request: Request,
    needs_gradients: bool = False,
) -> list[Tensor]:
    sequences = q_offsets.numel() - 1
    needs_gradients = needs_gradients or _dispatch.is_checkpointed(request)
    q_shape, k_shape = ((1, *_shapes.in_hnd(x.shape, "NHD")) for x in (q, k))
    problem = _plan.Problem(q.dtype, q_shape, k_shape, v.shape[2], None, needs_gradients, sequences)
    plan = _dispatch.plan(request, q.device, problem)
    if sequences == 0 or q.numel() == 0 or k.numel() == 0 or q.is_meta:
        return _one_by_one(q, k, v, [(slice(0), slice(0))], request)
    if plan.backend not in ("sdpa", "reference"):
        try:
            return _by_kernels(plan, q, k, v, q_offsets, k_offsets, request)
        except torch.OutOfMemoryError:
            if request.precision != "auto":
                raise
    spans = zip(_spans(q_offsets, len(q)), _spans(k_offsets, len(k)), strict=True)
    return _one_by_one(q, k, v, list(spans), request)


def _by_kernels(
    plan: _plan.Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    request: Request,
) -> list[Tensor]:
    out, lse = _ops.attend_packed(
        _dispatch.variant_of(plan, q.dtype),
        q.transpose(0, 1)[None],
        k.transpose(0, 1)[None],
        v.transpose(0, 1)[None],
        (_for_kernels(q_offsets, q.device), _for_kernels(k_offsets, q.device)),
        request.options(),
        request.with_lse,
    )
    strides = _memory_order.output_strides(q.shape, q.stride(), q.shape[2])
    out = _memory_order.with_strides(out[0].transpose(0, 1), strides)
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
    q: Tensor, k: Tensor, v: Tensor, spans: list[tuple[slice, slice]], request: Request
) -> list[Tensor]:
    out = _memory_order.empty_output(q, v.shape[2]).zero_()
    lse = _empty_lse(q).fill_(-math.inf)
    for rows, keys in spans:
        part, part_lse = _dense.attend(
            q[None, rows], k[None, keys], v[None, keys], None, "NHD", request
        )
        out[rows] = part[0]
        if part_lse is not None:
            lse[:, rows] = part_lse[0]
    return [out, lse] if request.with_lse else [out]


def _through_a_mask(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, request: Request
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
    if request.is_causal:
        mask = mask & (key - k_bounds[start] <= query - q_bounds[start])
    past_diagonal = (key - k_bounds[end]) - (query - q_bounds[end])
    mask = in_window(mask, past_diagonal, request.window)
    request = request._replace(is_causal=False, window=NO_WINDOW)
    out, lse = _dense.attend(q[None], k[None], v[None], mask, "NHD", request)
    return [out[0]] if lse is None else [out[0], lse[0]]


def _empty_lse(q: Tensor) -> Tensor:
    return _ops.empty_lse(q.transpose(0, 1))


def _split(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The op's arguments as `attend` takes them."""
    return *arguments[:5], _traceable.unflatten(*arguments[5:])[1]


def _run(*arguments: Any) -> list[Tensor]:
    return _attend_eagerly(*_split(arguments))


def _shapes_only(*arguments: Any) -> list[Tensor]:
    q, _, v, _, _, request = _split(arguments)
    out = _memory_order.empty_output(q, v.shape[2])
    return [out, _empty_lse(q)] if request.with_lse else [out]


def _under_autograd(*arguments: Any) -> list[Tensor]:
    q, k, v, _, _, request = _split(arguments)
    if _checks.needs_gradients(q, k, v, None, request.precision):
        return _through_a_mask(*_split(arguments))
    with torch._C._AutoDispatchBelowAutograd():
        return list(_op(*arguments))


def _under_vmap(info: Any, dims: Any, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """One call for each element, since the offsets may be mapped too."""
    calls = [
        _op(
            *(
                x if dim is None else x.select(dim, i)
                for x, dim in zip(arguments, dims, strict=True)
            )
        )
        for i in range(info.batch_size)
    ]
    results = [torch.stack(each) for each in zip(*calls, strict=True)]
    return results, [0] * len(results)


_op = _traceable.define(
    "_packed_attention",
    "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets",
    _run,
    _shapes_only,
    _under_autograd,
    _under_vmap,
)
