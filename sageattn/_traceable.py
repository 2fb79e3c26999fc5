"""Attention as one op, for torch.compile, torch.export, autograd and torch.func.

The op plans when it runs, so a graph with dynamic shapes holds no guard on the size from which
quantizing pays. It takes HND tensors, and returns the output and, if asked, the log-sum-exp.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dispatch, _memory_order, _ops, _sdpa

_NAME = "sageattn::_attention"
_library = torch.library.Library("sageattn", "FRAGMENT")
_library.define(
    "_attention(Tensor q, Tensor k, Tensor v, bool is_causal, float? scale, bool with_lse, "
    "str precision) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
)
_op = torch.ops.sageattn._attention.default


def attend(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    out, *lse = _op(*arguments)
    return out, lse[0] if lse else None


def _run(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    is_causal, scale, with_lse, precision = options
    route = _dispatch.route(_checks.signature(q, k, v), "HND", is_causal, precision)
    return [
        x for x in _dispatch.attend(q, k, v, is_causal, scale, with_lse, route) if x is not None
    ]


def _shapes_only(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    _, _, with_lse, _ = options
    out = _memory_order.empty_output(q, v.shape[-1])
    return [out, _ops.empty_lse(q)] if with_lse else [out]


def _under_autograd(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    """Decides here too, because a traced program may meet gradients that its tracing did not."""
    is_causal, scale, with_lse, precision = options
    if not _checks.needs_gradients(q, k, v, precision):
        with torch._C._AutoDispatchBelowAutograd():
            return list(_op(q, k, v, *options))
    out = _sdpa.attend_with_gradients(q, k, v, is_causal, scale)
    if not with_lse:
        return [out]
    # No fused kernel has a gradient for its log-sum-exp. The mean score under fixed weights has
    # the same one, and is itself attention, with K for values.
    fixed_q, fixed_k = q.detach(), k.detach()
    _, lse = _op(fixed_q, fixed_k, v.detach(), is_causal, scale, True, "exact")
    mean_key = _sdpa.attend_with_gradients(fixed_q, fixed_k, k, is_causal, scale)
    mean_score = (q.float() * mean_key.float()).sum(-1)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    return [out, lse + (mean_score - mean_score.detach()) * scale]


def _under_vmap(info: Any, dims: Any, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """Folds the mapped dimension into the batch."""
    q, k, v = (
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(arguments[:3], dims[:3], strict=True)
    )
    results = _op(q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4), *arguments[3:])
    return [x.unflatten(0, q.shape[:-3]) for x in results], [0] * len(results)


_library.impl(_NAME, _run, "CompositeExplicitAutograd")
_library.impl(_NAME, _under_autograd, "Autograd")
torch.library.register_fake(_NAME, _shapes_only, lib=_library)
torch.library.register_vmap(_NAME, _under_vmap, lib=_library)
