"""`merge_attention_states`, and the errors of its arguments."""

from typing import Any

import torch
from torch import Tensor

from .._core import aliasing, checks, shapes, tracing
from .._core.types import Parts
from .._ops import merge

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def merge_attention_states(
    outputs: Parts | None,
    lses: Parts,
    tensor_layout: str = "HND",
    *,
    inplace: bool = False,
    second_half: bool = False,
) -> tuple[Any, Tensor]:
    """Attention to all the keys, from the results of the same queries on separate shards of them.

    Args:
        outputs: one or more tensors in `tensor_layout`, with or without a batch dimension, or one
            tensor that stacks them. Each is float16, bfloat16 or float32. With None, only the
            log-sum-exps are merged.
        lses: their float32 log-sum-exps, each (batch, heads, length) in either layout. A row of
            -inf, or of +inf as FlashAttention-2 gives it, is an empty shard. That changes nothing,
            whatever its output holds.
        inplace: write the results over the first output and log-sum-exp, and return those.
        second_half: the other parts have half the first one's length, and join its later rows.

    Returns:
        The output, in the first one's dtype, and the log-sum-exp. A row's bits depend only on its
        own numbers and their order, on every device.
    """
    checks.check_layout(tensor_layout)
    checks.flag("inplace", inplace)
    checks.flag("second_half", second_half)
    _check_lses(lses, second_half)
    if outputs is not None:
        _check_outputs(outputs, lses, tensor_layout)
    out, lse = None if outputs is None else outputs[0], lses[0]
    if not tracing.is_traced(lse):  # the op checks when it runs, which spares a graph the guard
        if inplace and any(x is not None and aliasing.overlaps_itself(x) for x in (out, lse)):
            raise ValueError(
                "inplace=True cannot write to an expanded or overlapping tensor; clone it first"
            )
        merge.check_rows(lse.numel() // (2 if second_half else 1), lse.device)

    if second_half:
        if not inplace:
            out, lse = None if out is None else out.clone(), lse.clone()
        half, dim = lse.shape[-1] // 2, -2 if tensor_layout == "HND" else -3
        lses = [lse[..., half:], *lses[1:]]
        if outputs is not None and out is not None:
            outputs = [out.narrow(dim, half, half), *outputs[1:]]
    if inplace or second_half:
        merge.merge_into_first(outputs, lses, tensor_layout)
        return out, lse
    return merge.merge(outputs, lses, tensor_layout)


def _check_parts(name: str, parts: Any, dtypes: tuple[torch.dtype, ...]) -> None:
    is_stack = isinstance(parts, Tensor) and parts.dim() > 0
    if not is_stack and not isinstance(parts, (tuple, list)):
        raise TypeError(f"{name} must be a list of tensors, or a stack; got {type(parts).__name__}")
    if len(parts) == 0:
        raise ValueError(f"{name} must have at least one part")
    for part in [parts] if is_stack else parts:
        checks.check_dense(f"each of {name}", part)
        tracing.check_no_gradient("merge_attention_states", part)
        if part.dtype not in dtypes:
            raise TypeError(f"each of {name} must have a dtype in {dtypes}; got {part.dtype}")


def _check_lses(lses: Parts, second_half: bool) -> None:
    _check_parts("lses", lses, (torch.float32,))
    first = lses[0]
    if first.dim() not in (2, 3):
        raise ValueError(f"each of lses must be ([batch,] heads, length); got {tuple(first.shape)}")
    *leading, length = first.shape
    if second_half and length % 2:
        raise ValueError(f"second_half=True needs a first part of even length; got {length}")
    for lse in lses[1:]:
        _check_like("later lses", lse, (*leading, length // 2 if second_half else length), first)


def _check_outputs(outputs: Parts, lses: Parts, tensor_layout: str) -> None:
    _check_parts("outputs", outputs, _DTYPES)
    if len(outputs) != len(lses):
        raise ValueError(f"got {len(outputs)} outputs and {len(lses)} lses")
    name, channels = f"outputs in {tensor_layout}", outputs[0].shape[-1:] or (1,)
    for out, lse in zip(outputs, lses, strict=True):
        _check_like(name, out, shapes.in_hnd((*lse.shape, *channels), tensor_layout), lse)


def _check_like(name: str, x: Tensor, shape: tuple[int, ...], lse: Tensor) -> None:
    if x.shape != shape or x.device != lse.device:
        raise ValueError(
            f"beside a log-sum-exp of {tuple(lse.shape)}, {name} must be {shape} on {lse.device}; "
            f"got {tuple(x.shape)} on {x.device}"
        )
