"""Who follows a call besides its caller: autograd, a checkpoint, a tracer or a graph capture."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import FunctionCtx

from . import torch_private


def has_gradient(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or (
        torch_private.has_dual_level() and forward_ad.unpack_dual(x).tangent is not None
    )


def needs_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, precision: str) -> bool:
    """Whether autograd, in either mode, follows this call. Only "auto" can serve one."""
    may_be_followed = (
        q.requires_grad or k.requires_grad or v.requires_grad or torch_private.has_dual_level()
    )
    if not (may_be_followed and any(has_gradient(x) for x in (q, k, v))) and (
        mask is None or not has_gradient(mask)
    ):
        return False
    if precision != "auto":
        raise NotImplementedError(
            f"precision={precision!r} is forward only, but an input requires gradients; "
            "use precision='auto', or call under torch.no_grad()"
        )
    return True


def check_no_gradient(function: str, x: Tensor) -> None:
    if has_gradient(x):
        raise NotImplementedError(
            f"{function} is forward only, but an input requires gradients; "
            "call it under torch.no_grad()"
        )


def is_checkpointed() -> bool:
    """Whether this thread is in either pass of a reentrant checkpoint that autograd records.

    Both must give the same result. The first runs with gradients off, like inference, and the
    second usually needs them. Only the call stack leads to the autograd function that runs both.
    """
    # An autograd function's forward turns forward-mode gradients off, which no_grad does not.
    in_forward = not (torch_private.is_forward_grad_enabled() or torch.is_inference_mode_enabled())
    if not in_forward and torch_private.current_graph_task_id() < 0:
        return False
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("ctx",) and _is_recorded(frame.f_locals.get("ctx")):
            return True
    return False


def _is_recorded(context: Any) -> bool:
    """By name, because DeepSpeed, Megatron and others have checkpoint functions of their own."""
    is_checkpoint = isinstance(context, FunctionCtx) and "Checkpoint" in type(context).__name__
    return is_checkpoint and bool(context.next_functions)  # it has none under no_grad


def is_traced(q: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(q) is not Tensor
        or torch_private.are_functorch_transforms_active()
    )


def is_recording(device: torch.device) -> bool:
    """Whether a graph is being traced or captured, so that nothing may wait for the GPU."""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch_private.count_dispatch_modes()
        or torch_private.are_functorch_transforms_active()
        or is_capturing(device)
    )


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
