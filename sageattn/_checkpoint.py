"""Recognizing reentrant activation checkpointing, whose two passes must give the same result.

Its first pass runs with gradients off, like inference, and its second usually needs them. Only the
autograd function that runs both tells them from inference, and only the call stack leads to that.
"""

import inspect
from typing import Any

import torch
from torch.autograd.function import FunctionCtx


def is_running() -> bool:
    """Whether this thread is in either pass of a checkpoint that autograd records."""
    # An autograd function's forward turns forward-mode gradients off, which no_grad does not.
    in_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if not in_forward and torch._C._current_graph_task_id() < 0:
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
