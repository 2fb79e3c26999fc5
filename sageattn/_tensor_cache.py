"""Small constant tensors, kept between calls where that is safe."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ._checks import is_traced

_Tensors = TypeVar("_Tensors")


def constant(build: Callable[..., _Tensors], like: Tensor, *arguments: Hashable) -> _Tensors:
    """`build(*arguments, like.device)`, which must not be written to.

    Only the default stream shares one. Another could read it before it is filled, and a CUDA graph,
    which is never captured or warmed up on the default stream, must own all that it allocates.
    """
    device = like.device
    if is_traced(like) or (
        like.is_cuda and torch.cuda.current_stream(device) != torch.cuda.default_stream(device)
    ):
        return build(*arguments, device)
    return cast(_Tensors, _kept(build, *arguments, device))


@functools.lru_cache(maxsize=256)
def _kept(build: Callable[..., Any], *arguments: Hashable) -> Any:
    return build(*arguments)
