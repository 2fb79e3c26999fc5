"""Running the two halves of a call. Tensors are checked, 4-D and HND."""

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .._backends.native import attention as native
from .._backends.native import library
from .._core import checks, masks, memory_order, torch_private, tracing
from .._core.types import Options, Plan, Problem, Result
from .._plan import attention as planner
from . import attention, dispatch


class _Copies(NamedTuple):
    """In place of packed bytes, where no kernel makes them."""

    q: Tensor  # or the sample
    k: Tensor
    v: Tensor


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
    _content: Tensor | _Copies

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

    content: Tensor | _Copies
    is_empty = k.numel() == 0 or (has_queries and q.numel() == 0)
    if plan.precision == "exact" or plan.backend == "reference" or is_empty:
        content = _Copies(q.clone(), k.clone(), v.clone())
    else:
        content = native.quantize(plan, q, k, v, mask, options, has_queries)
    writes = None if mask is None else torch_private.write_count(mask)
    return Quantized(
        plan, options, problem, tensor_layout, tensors, has_queries, mask, writes, content
    )


def run(held: Quantized, q: Tensor | None, with_lse: bool) -> Result:
    plan, mask, content = held.plan, held._mask, held._content
    options, problem = held._options._replace(with_lse=with_lse), held._problem
    if mask is not None and torch_private.write_count(mask) != held._mask_writes:
        raise RuntimeError("attn_mask was changed after quantize, which keeps no copy of it")

    if isinstance(content, _Copies):
        sample, (k, v) = None if q is None else content.q, content[1:]
        q = content.q if q is None else q
        if plan.backend == "reference":
            return attention.run_reference(plan, q, k, v, mask, options, sample)
        # The plan stands, whatever SAGEATTN_PRECISION and autocast have become.
        options = options._replace(precision="auto", auto_precision="exact")
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            return attention.run(q, k, v, mask, "HND", options)

    if q is None:
        q_strides = checks.fields(held._tensors)[1][0]
        strides = memory_order.output_strides(problem.q, q_strides, problem.q[3])
        out = content.new_empty_strided(problem.q, strides, dtype=problem.dtype)
    else:
        out, hardware = torch.empty_like(q), library.hardware_of(q.device)
        plan = planner.with_kernel(plan, options, hardware, problem._replace(q=q.shape))
    return native.launch_quantized(plan, content, q, out, problem.k, mask, options)


def _kept(mask: Tensor) -> Tensor:
    """A copy, unless it has a row for each query: that can be larger than all that is freed."""
    compact = mask if tracing.has_gradient(mask) else masks.without_repeats(mask)
    return compact.clone() if compact.dim() < 2 or compact.shape[-2] == 1 else compact
