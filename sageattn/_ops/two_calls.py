"""Running the two halves of a call. Tensors are checked, 4-D and HND."""

import sys
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .._backends.native import attention as native
from .._backends.native import library
from .._core import checks, grouping, masks, memory_order, shapes, torch_private, tracing, watch
from .._core.types import Options, Plan, Problem, Result, scale_of
from .._plan import attention as planner
from ..reference import _guard, _rounding
from . import attention, dispatch, kept_heads

_MARGIN = 1.25  # later queries may be this much larger than their sample


class _Copies(NamedTuple):
    """In place of packed bytes, where no kernel makes them."""

    q: Tensor  # or the sample
    k: Tensor
    v: Tensor


class _Packed(NamedTuple):
    data: Tensor
    kept: list[kept_heads.KeptHeads]


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """What `quantize` returns and `attend` takes. Only `plan`, as from `explain`, is public."""

    plan: Plan
    _options: Options
    _problem: Problem
    _tensor_layout: str
    _tensors: checks.Signature  # in HND, with the sample for q if there is no q
    _has_queries: bool
    _mask: Tensor | None
    _mask_writes: int | None
    _content: _Packed | _Copies

    def __repr__(self) -> str:
        return f"<sageattn: quantized {'q, ' * self._has_queries}k and v; {self.plan}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("the result of quantize is not a stored format; store k and v instead")


def quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    tensor_layout: str,
    options: Options,
    has_queries: bool,
) -> Quantized:
    """Without queries, q is a sample of them, which may have no rows."""
    tensors = checks.signature(q, k, v, mask)
    if has_queries:
        options = masks.simplified(options, q.shape[2], k.shape[2])
    problem = Problem(
        q.dtype,
        q.shape,
        k.shape,
        v.shape[3],
        None if mask is None else mask.dtype,
        mask is not None and masks.has_rows(mask.shape, mask.stride()),
        tracing.needs_gradients(q if has_queries else k, k, v, mask, options.precision),
        must_quantize=True,
    )
    plan = dispatch.plan(options, q.device, problem)
    mask = None if mask is None else _kept(mask)

    is_empty = k.numel() == 0 or q.shape[1] == 0 or (has_queries and q.numel() == 0)
    can_pack = plan.qk_dtype and plan.is_native and not is_empty
    can_pack = can_pack and not tracing.is_capturing(q.device)
    packed = _packed(plan, q, k, v, mask, options, has_queries) if can_pack else None
    content = packed or _Copies(q.clone(), k.clone(), v.clone())
    writes = None if mask is None else torch_private.write_count(mask)
    return Quantized(
        plan, options, problem, tensor_layout, tensors, has_queries, mask, writes, content
    )


def _packed(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    has_queries: bool,
) -> _Packed | None:
    """It waits for the GPU, to learn which heads to keep as they are. None if all of them."""
    is_live, live_v = torch.ones_like(k[..., 0], dtype=torch.bool), v
    if mask is not None and not masks.has_rows(mask.shape, mask.stride()):
        is_live = ~grouping.hidden_keys(mask, k).expand_as(is_live)
        live_v = v.where(is_live[..., None], 0)
    cancels = _guard.may_cancel(live_v, is_live)
    del live_v
    if not has_queries:
        q = q if q.shape[2] else _queries_like(_rounding.sample_keys(k, is_live), q)
        options = Options(scale=min(abs(scale_of(q, options.scale)) * _MARGIN, sys.float_info.max))
    data, tripped = native.quantize(plan, q, k, v, mask, options, has_queries)
    is_kept = (tripped.unflatten(1, (k.shape[1], -1)).any(2) | cancels).cpu()
    if is_kept.all():
        return None
    return _Packed(data, kept_heads.copied(is_kept, q if has_queries else q[:, :, :0], k, v))


def _queries_like(keys: Tensor, no_queries: Tensor) -> Tensor:
    """With no sample: one query for each head, of a typical key's size, and with equal channels."""
    size = keys.abs().mean(3, keepdim=True).sort(2).values[:, :, keys.shape[2] // 2, None]
    return shapes.repeat_heads(size.expand(-1, -1, -1, keys.shape[3]), no_queries)


def run(held: Quantized, q: Tensor | None, with_lse: bool) -> Result:
    plan, mask, content = held.plan, held._mask, held._content
    options, problem = held._options._replace(with_lse=with_lse), held._problem
    if mask is not None and torch_private.write_count(mask) != held._mask_writes:
        raise RuntimeError("attn_mask was changed after quantize, which keeps no copy of it")

    if isinstance(content, _Copies):
        query_sample, (k, v) = None if q is None else content.q, content[1:]
        q = content.q if q is None else q
        if plan.backend == "reference":
            return attention.run_reference(plan, q, k, v, mask, options, query_sample)
        if plan.qk_dtype and q.numel() and k.numel():
            return native.launch(_for_queries(held, q, options), q, k, v, mask, options)
        # The plan stands, whatever SAGEATTN_PRECISION and autocast have become.
        options = options._replace(precision="auto", auto_precision="exact")
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            return attention.run(q, k, v, mask, "HND", options)

    if q is None:
        q_strides = checks.fields(held._tensors)[1][0]
        strides = memory_order.output_strides(problem.q, q_strides, problem.q[3])
        out = content.data.new_empty_strided(problem.q, strides, dtype=problem.dtype)
        unserved = None
    else:
        out, plan = torch.empty_like(q), _for_queries(held, q, options)
        unserved = q.new_zeros(q.shape[:2], dtype=torch.bool)
    _, lse = native.launch_quantized(plan, content.data, q, out, problem.k, mask, options, unserved)

    report = watch.new_entry(out)
    for kept in content.kept:
        kept.attend_into((out, lse), plan.backend, q, mask, options)
        kept.mark(unserved, False)
        kept.mark(report, True)
    if unserved is not None:
        _refuse(unserved, out, lse)
    return out, lse


def _for_queries(held: Quantized, q: Tensor, options: Options) -> Plan:
    hardware = library.hardware_of(q.device)
    return planner.with_kernel(held.plan, options, hardware, held._problem._replace(q=q.shape))


def _refuse(unserved: Tensor, out: Tensor, lse: Tensor | None) -> None:
    """The heads whose queries need more of K or V than was kept. A graph cannot raise an error."""
    if tracing.is_capturing(out.device):
        out.masked_fill_(unserved[..., None, None], torch.nan)
        if lse is not None:
            lse.masked_fill_(unserved[..., None], torch.nan)
    elif heads := unserved.cpu().nonzero().tolist():
        raise RuntimeError(
            f"8-bit keys and values cannot serve these queries in {len(heads)} heads, such as "
            f"head {heads[0][1]} of sample {heads[0][0]}; give such queries to quantize as "
            "query_sample, or pass precision='exact'"
        )


def _kept(mask: Tensor) -> Tensor:
    """A copy, unless it has a row for each query: that can be larger than all that is freed."""
    compact = mask if tracing.has_gradient(mask) else masks.without_repeats(mask)
    return compact.clone() if compact.dim() < 2 or compact.shape[-2] == 1 else compact
