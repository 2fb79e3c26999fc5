"""Sending one layer's SDPA calls to a schedule, in eager and compiled code.

A compiled graph holds one op for each call, and the op asks the schedule when it runs. So a new
step, layer or setting compiles nothing again.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core import checks, torch_private, tracing
from .._core.types import Options
from .._ops import attention
from . import hooks, sdpa_patch
from .schedule import Schedule

_owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_NO_LAYER = -1


class Owner:
    """A schedule, and the tensor that names it in a graph. An integer would be compiled in."""

    def __init__(self, schedule: Schedule) -> None:
        number = next(_numbers)
        _owners[number] = self
        self.schedule, self.handle = schedule, _scalar(number)
        self.exact_tokens: list[tuple[int, int]] = []  # of the current pass


def owner_of(handle: Tensor) -> Any:
    return _owners[int(handle)]


def _scalar(number: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


class Layer:
    """An attention module of a model that is not enabled. It follows the variables."""

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
    ) -> list[Tensor]:
        """On checked HND tensors that need no gradients: the output, and the lse if asked."""
        return [x for x in attention.run(q, k, v, mask, "HND", options) if x is not None]


class ScheduledLayer(Layer):
    def __init__(self, owner: Owner, number: int | None) -> None:
        self.owner, self.number = owner, _scalar(_NO_LAYER if number is None else number)

    def run(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options
    ) -> list[Tensor]:
        q, k, v = checks.regular(q, k, v, mask, "HND")
        run = _op if tracing.is_traced(q) else _kernel
        flags = options.is_causal, options.scale, options.with_lse
        return list(run(q, k, v, mask, self.owner.handle, self.number, *flags))


class LayerMode(TorchFunctionMode):
    """Inside it, SDPA is this layer's attention. Other modes still meet each call first."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch_private.sdpa:
            func = self._sdpa
        elif func is Tensor.unflatten:  # torch.compile cannot trace this method inside a mode
            func = torch.unflatten
        return func(*args, **(kwargs or {}))

    def _sdpa(self, *args: Any, **kwargs: Any) -> Any:
        if hooks.are_active((*args, *kwargs.values())):
            return hooks.dispatch(self._sdpa, args, kwargs)
        call = sdpa_patch.checked(*args, **kwargs)
        if isinstance(call, str):
            return sdpa_patch.leave_to_torch(call, args, kwargs)
        if call.q.dim() != 4:
            return sdpa_patch.leave_to_torch("its tensors are not 4-D", args, kwargs)
        if call.needs_gradients or call.options.dropout_p:
            return sdpa_patch.leave_to_torch(sdpa_patch.TRAINS, args, kwargs)
        return self.layer.run(call.q, call.k, call.v, call.mask, call.options)[0]


def _kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    handle: Tensor,
    layer: Tensor,
    is_causal: bool,
    scale: float | None,
    with_lse: bool,
) -> list[Tensor]:
    def as_torch_does(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options = Options(is_causal, scale=scale, auto_precision="exact", is_stand_in=True)
        return attention.run(q, k, v, mask, "HND", options)[0]

    owner = owner_of(handle)
    result = owner.schedule.attention(
        [q, k, v],
        None if int(layer) == _NO_LAYER else int(layer),
        attn_mask=mask,
        is_causal=is_causal,
        sm_scale=scale,
        return_lse=with_lse,
        exact_tokens=owner.exact_tokens,
        fallback=None if with_lse else as_torch_does,
    )
    return list(result) if with_lse else [result]


def _shapes_only(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> list[Tensor]:
    return attention.shapes_only(q, k, v, None, Options(with_lse=others[-1]))


# A CUDA graph would repeat the step that it captured.
_op = torch.library.custom_op(
    "sageattn::_layer_attention",
    _kernel,
    mutates_args=(),
    tags=[torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe],
)
_op.register_fake(_shapes_only)
