"""What hosts need beyond sageattn's public functions."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Result = Tensor | tuple[Tensor, Tensor]
_P = ParamSpec("_P")
_R = TypeVar("_R")


def in_one_dtype(
    attend: Callable[..., Result], q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any
) -> Result:
    """Some hosts mix dtypes and have no fallback. The output then has q's."""
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (q, k, v)):
        return attend(q, k, v, *args, **kwargs)  # for its error
    if q.dtype == k.dtype == v.dtype:
        return attend(q, k, v, *args, **kwargs)
    if all(x.dtype in (torch.float16, torch.bfloat16) for x in (q, k, v)):
        dtype = torch.bfloat16  # float16 could overflow, and float32 would not be quantized
    else:
        dtype = functools.reduce(torch.promote_types, (q.dtype, k.dtype, v.dtype))
    if kwargs.get("out") is not None:
        raise TypeError(f"with out, q, k and v must share a dtype; got {q.dtype, k.dtype, v.dtype}")
    result = attend(q.to(dtype), k.to(dtype), v.to(dtype), *args, **kwargs)
    return result.to(q.dtype) if isinstance(result, Tensor) else (result[0].to(q.dtype), result[1])


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Hides a function from autograd and from torch.compile, as a compiled extension is hidden.

    `torch.compiler.disable` imports the whole compiler, so it waits until that is in use.
    """
    without_gradients = torch.no_grad()(function)

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        run: Callable[_P, _R] = without_gradients
        if torch.compiler.is_compiling():
            run = torch.compiler.disable(run)
        return run(*args, **kwargs)

    return wrapper
