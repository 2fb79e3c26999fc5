"""Defining ops for torch.compile, torch.export, autograd and torch.func.

Each plans when it runs, so a graph with dynamic shapes holds no guard on the size from which
quantizing pays.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private, tracing
from .._core.types import Options

_library = torch.library.Library("sageattn", "FRAGMENT")
_Function = Callable[..., Any]


def attention_op(
    name: str,
    schema: str,
    run: _Function,
    shapes_only: _Function,
    with_gradients: _Function,
    under_vmap: _Function,
) -> _Function:
    """An op that returns a list of tensors, and changes its path for gradients.

    The result and each of the functions take the arguments in `schema`, which start with q, k and
    v, and then the mask and the options. `under_vmap` first takes the size of the mapped dimension,
    and its place in each of those arguments but the options.
    """
    count = schema.count(",") + 1
    _library.define(
        f"{name}({schema}, bool is_causal, float? scale, bool with_lse, str precision, "
        'Tensor? mask=None, SymInt left=-1, SymInt right=-1, str qk_dtype="int8", '
        "str? auto_precision=None, str? auto_sparse=None, bool is_stand_in=False) -> Tensor[]",
        tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
    )
    op = getattr(torch.ops.sageattn, name).default

    def gathered(flat: tuple[Any, ...]) -> tuple[Any, ...]:
        return *flat[:count], *_unflatten(*flat[count:])

    def under_autograd(*flat: Any) -> Any:
        """Decides here too: a traced program may meet gradients that its tracing did not."""
        q, k, v, *_, mask, options = arguments = gathered(flat)
        if tracing.needs_gradients(q, k, v, mask, options.precision):
            return with_gradients(*arguments)
        with torch_private.below_autograd():
            return op(*flat)

    def mapped(info: Any, dims: tuple[int | None, ...], *flat: Any) -> Any:
        of_mask = dims[count + 4] if len(dims) > count + 4 else None
        results = under_vmap(info.batch_size, (*dims[:count], of_mask), *gathered(flat))
        return results, [0] * len(results)

    def call(*arguments: Any) -> Any:
        if arguments[-1].dropout_p:  # an op must be a pure function
            return with_gradients(*arguments)
        return list(op(*arguments[:-2], *_flatten(*arguments[-2:])))

    _library.impl(name, lambda *flat: run(*gathered(flat)), "CompositeExplicitAutograd")
    _library.impl(name, under_autograd, "Autograd")
    torch.library.register_fake(op, lambda *flat: shapes_only(*gathered(flat)), lib=_library)
    torch.library.register_vmap(op, mapped, lib=_library)
    return call


def forward_only_op(name: str, run: _Function, shapes_only: _Function) -> Any:
    """An op with `run`'s signature, for a function that has already refused gradients."""
    op = torch.library.custom_op(
        f"sageattn::{name}", run, mutates_args=(), tags=[torch.Tag.needs_exact_strides]
    )
    op.register_fake(shapes_only)
    return op


def _flatten(mask: Tensor | None, options: Options) -> tuple[Any, ...]:
    assert options.stored_variance is None  # no op carries it, and the guard must not lose it
    first = options.is_causal, options.scale, options.with_lse, options.precision
    last = options.qk_dtype, options.auto_precision, options.auto_sparse, options.is_stand_in
    return *first, mask, *options.window, *last


def _unflatten(
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
    precision: str,
    mask: Tensor | None = None,  # the dispatcher drops trailing arguments that are at their default
    left: int = -1,
    right: int = -1,
    qk_dtype: str = "int8",
    *others: Any,
) -> tuple[Tensor | None, Options]:
    window = left, right
    return mask, Options(is_causal, window, scale, with_lse, precision, qk_dtype, 0.0, *others)
