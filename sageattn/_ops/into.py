"""A dense call whose output may go into the caller's tensor, which may be q."""

import contextlib

import torch
from torch import Tensor

from .._backends.native import attention as native
from .._core import aliasing, checks, shapes, tracing
from .._core.types import Options
from . import attention, dispatch, recording


def run(
    out: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    layout: str,
    options: Options,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `sageattn` returns it. With no `out` it makes one."""
    if out is None:
        out, lse = attention.run(q, k, v, mask, layout, options)
    else:
        lse = _fill(out, q, k, v, mask, layout, options)
    return out if lse is None else (out, lse)


def _fill(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: str, options: Options
) -> Tensor | None:
    """Returns the log-sum-exp, if it was asked for."""
    regular = checked(out, q, k, v, mask, layout)
    if out.dim() == 4 and not (tracing.is_traced(q) or options.dropout_p or recording.logs):
        target = shapes.swapped(out, layout)
        plan, planned, _ = dispatch.regular_route(*regular, mask, options)
        if plan.is_native and not plan.is_sparse and _can_write_early(target, *regular, mask):
            with contextlib.suppress(torch.OutOfMemoryError):  # it comes before any write
                lse = native.launch(plan, *regular, mask, planned, out=target)[1]
                torch.autograd.graph.increment_version(out)
                return lse
    result, lse = attention.run(q, k, v, mask, layout, options)
    out.copy_(result)
    return lse


def checked(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Check `out`, and return q, k and v as regular HND views."""
    regular = checks.regular(q, k, v, mask, layout)
    shape = shapes.in_hnd((*regular[0].shape[:-1], v.shape[-1]), layout)
    if max(q.dim(), k.dim(), v.dim()) == 2:
        shape = q.shape[0], v.shape[1]
    checks.check_dense("out", out)
    checks.check_device("out", out.device, q.device)
    if out.dtype != q.dtype:
        raise TypeError(f"out must have the dtype {q.dtype}; got {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out must have the shape {shape}; got {tuple(out.shape)}")
    if not tracing.is_traced(q) and aliasing.overlaps_itself(out):
        raise ValueError(f"out's elements must not share memory; got the strides {out.stride()}")
    if any(x is not None and tracing.has_gradient(x) for x in (out, q, k, v, mask)):
        raise ValueError("out cannot be used with tensors that require gradients")
    return regular


def _can_write_early(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether writing one head's output leaves the inputs of the others as they are."""
    others = (k, v, mask) if aliasing.is_same_view(out, q) else (q, k, v, mask)
    return not any(x is not None and aliasing.may_overlap(out, x) for x in others)
