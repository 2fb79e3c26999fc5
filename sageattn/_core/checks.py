"""The errors of a call that no path could serve. What only some paths refuse is in _plan."""

import numbers
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import shapes, torch_private
from .recipes import PRECISIONS, QK_DTYPES
from .types import NO_WINDOW, Options, Shape

_LAYOUTS = ("HND", "NHD")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LARGEST = sys.float_info.max
_WIDEST_WINDOW = 2**62  # an op takes 64-bit integers
_STRIDED = torch.strided

# The shape, strides, dtype and device of q, then of k, v and any mask: all that planning needs of
# them. It is one flat tuple because it is built and hashed on every call.
Signature = tuple[Any, ...]


def signature(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Signature:
    tensors = (
        q.shape, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
    )  # fmt: skip
    return (
        tensors if mask is None else (*tensors, mask.shape, mask.stride(), mask.dtype, mask.device)
    )


def fields(tensors: Signature) -> list[tuple[Any, ...]]:
    """The shapes, the strides, the dtypes and the devices of q, k and v."""
    return [tensors[first:12:4] for first in range(4)]


class Mask(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


def mask_of(tensors: Signature) -> Mask | None:
    return Mask(*tensors[12:]) if len(tensors) > 12 else None


def options(
    tensor_layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    window_size: Any,
    precision: str,
    qk_dtype: str,
) -> Options:
    """Check the arguments that are not tensors."""
    check_layout(tensor_layout)
    choice("precision", precision, PRECISIONS)
    choice("qk_dtype", qk_dtype, QK_DTYPES)
    if qk_dtype == "fp8" and precision in ("fast", "exact"):
        raise ValueError(
            f"qk_dtype='fp8' goes with precision 'accurate' or 'auto'; got {precision!r}"
        )
    return Options(
        flag("is_causal", is_causal),
        window(window_size),
        None if sm_scale is None else finite_number("sm_scale", sm_scale),
        flag("return_lse", return_lse),
        precision,
        qk_dtype,
        0.0,  # torch.compile makes a symbol of a default float, and then traces twice
    )


def check_layout(tensor_layout: object) -> None:
    choice("tensor_layout", tensor_layout, _LAYOUTS)


def inputs(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Check each tensor alone, and return them as autocast gives them to SDPA."""
    check_dense("q", q)
    check_dense("k", k)
    check_dense("v", v)
    if mask is not None:
        check_dense("attn_mask", mask)
        mask = torch_private.materialized(mask, q.device)
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        return autocast(q), autocast(k), autocast(v), None if mask is None else autocast(mask)
    return q, k, v, mask


def check_dense(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor; got a {type(x).__name__}")
    if x.is_nested or x.layout is not _STRIDED:
        kind = "a nested tensor" if x.is_nested else x.layout
        raise NotImplementedError(f"{name} must be a dense tensor; got {kind}")


def check_indices(name: str, x: Tensor) -> None:
    check_dense(name, x)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64; got {x.dtype}")


def check_device(name: str, device: torch.device, of_q: torch.device) -> None:
    if device != of_q:
        raise ValueError(f"{name} must be on q's device, {of_q}; got {device}")


def autocast(x: Tensor) -> Tensor:
    eligible = x.is_floating_point() and x.dtype != torch.float64 and (x.is_cuda or x.is_cpu)
    if eligible and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def check_signature(tensors: Signature, tensor_layout: str) -> None:
    """Check that the tensors belong together."""
    sizes, _, dtypes, devices = fields(tensors)
    check_dtypes_and_devices(dtypes, devices)
    q, k, v = (shapes.in_hnd(shape, tensor_layout) for shape in sizes)
    if rule := _broken_rule(q, k, v):
        raise ValueError(
            f"{rule}; got q {tuple(sizes[0])}, k {tuple(sizes[1])} and v {tuple(sizes[2])} "
            f"with tensor_layout={tensor_layout!r}"
        )
    if (given := mask_of(tensors)) is not None:
        mask, _, dtype, device = given
        if dtype != torch.bool and not dtype.is_floating_point:
            raise TypeError(f"attn_mask must be bool or floating point; got {dtype}")
        check_device("attn_mask", device, devices[0])
        leading = shapes.batch_and_heads(q, k, v) if max(len(q), len(k), len(v)) > 2 else ()
        scores = (*(leading or ()), q[-2], k[-2])
        if shapes.broadcast(scores, mask) != scores:
            raise ValueError(
                f"attn_mask must broadcast to (batch, heads, queries, keys) = {scores} in either "
                f"layout; got {tuple(mask)}"
            )


def regular(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, tensor_layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Check that the tensors belong together, and return them as regular HND views."""
    check_signature(signature(q, k, v, mask), tensor_layout)
    return shapes.regular(*(shapes.swapped(x, tensor_layout) for x in (q, k, v)))


def check_dtypes_and_devices(
    dtypes: tuple[torch.dtype, ...], devices: tuple[torch.device, ...]
) -> None:
    """Those of q, k and v."""
    for name, dtype in zip("qkv", dtypes, strict=True):
        if dtype not in _DTYPES:
            raise TypeError(f"{name} must have one of the dtypes {_DTYPES}; got {dtype}")
    if not dtypes[0] == dtypes[1] == dtypes[2]:
        raise TypeError(f"q, k and v must have one dtype; got {dtypes}")
    if not devices[0] == devices[1] == devices[2]:
        raise ValueError(f"q, k and v must be on one device; got {devices}")


def is_grouped(q: Shape, k: Shape, v: Shape) -> bool:
    """Whether SDPA needs enable_gqa for these HND shapes."""
    return shapes.broadcast(q[-3:-2], k[-3:-2], v[-3:-2]) is None


def choice(name: str, value: object, accepted: tuple[str, ...]) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of {accepted}; got a {type(value).__name__}")
    if value not in accepted:
        raise ValueError(f"{name} must be one of {accepted}; got {value!r}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {type(value)}")
    return value


def finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number; got a {type(value).__name__}")
    number = float(value)
    if not -_LARGEST <= number <= _LARGEST:  # not math.isfinite, which cannot trace a symbol
        raise ValueError(f"{name} must be finite; got {number}")
    return number


def probability(name: str, value: object) -> float:
    number = finite_number(name, value)
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be between 0 and 1; got {number}")
    return number


def is_integer(value: object) -> bool:
    # Here and elsewhere a tuple, because torch 2.9 cannot compile a union of types.
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def window(window_size: Any) -> tuple[int, int]:
    if window_size is None or (isinstance(window_size, tuple) and window_size == NO_WINDOW):
        return NO_WINDOW
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right) or None; got {window_size!r}")
    return _window_side(window_size[0]), _window_side(window_size[1])


def _window_side(side: Any) -> int:
    if side is None:
        return -1
    if not is_integer(side):
        raise TypeError(f"window_size must hold integers; got a {type(side).__name__}")
    if side < -1:
        raise ValueError(f"window_size must hold counts of keys, or -1 for no limit; got {side}")
    if isinstance(side, torch.SymInt):
        return side  # type: ignore[return-value]
    return -1 if side > _WIDEST_WINDOW else int(side)


def _broken_rule(q: Shape, k: Shape, v: Shape) -> str | None:
    if min(len(q), len(k), len(v)) < 2:
        return "q, k and v must have at least 2 dimensions"
    leading = shapes.batch_and_heads(q, k, v)
    if leading is None:
        return "q, k and v must have the same batch size, or 1"
    if k[-2] != v[-2]:
        return "k and v must have the same length"
    if q[-1] != k[-1] or q[-1] == 0:
        return "q and k must have the same head dim, at least 1"
    heads = leading[-1]
    for each in (shapes.heads_of(k), shapes.heads_of(v)):
        divides = shapes.heads_of(q) != 1 and 0 < each < heads and heads % each == 0
        if each != heads and each != 1 and not divides:
            return "q's heads must be a multiple of k's and of v's"
    return None


def at_least(least: int, name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")
    return int(value)
