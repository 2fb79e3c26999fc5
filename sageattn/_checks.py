"""The errors of a call that no path could serve. What only some paths refuse is in _plan."""

import numbers
import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LAYOUTS = ("HND", "NHD")
_PRECISIONS = ("auto", "fast", "accurate", "exact")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LARGEST = sys.float_info.max


# The shape, strides, dtype and device of q, then of k and v: all that planning needs of them.
# It is one flat tuple because it is built and hashed on every call.
Signature = tuple[Any, ...]


def signature(q: Tensor, k: Tensor, v: Tensor) -> Signature:
    return (
        q.shape, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
    )  # fmt: skip


def fields(tensors: Signature) -> list[tuple[Any, ...]]:
    """The three shapes, the three strides, the three dtypes and the three devices."""
    return [tensors[first::4] for first in range(4)]


def prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    precision: str,
) -> tuple[Tensor, Tensor, Tensor, float | None]:
    """Check each argument alone. Return q, k and v as autocast gives them to SDPA, and scale."""
    if not isinstance(tensor_layout, str) or tensor_layout not in _LAYOUTS:
        raise _bad_choice("tensor_layout", tensor_layout, _LAYOUTS)
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise _bad_choice("precision", precision, _PRECISIONS)
    for name, flag in (("is_causal", is_causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False; got {type(flag)}")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor; got a {type(x).__name__}")
        if x.is_nested or x.layout is not torch.strided:
            kind = "a nested tensor" if x.is_nested else x.layout
            raise NotImplementedError(f"{name} must be a dense tensor; got {kind}")
    if torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu"):
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    return q, k, v, None if sm_scale is None else _checked_scale(sm_scale)


def check_signature(tensors: Signature, tensor_layout: str) -> None:
    """Check that q, k and v belong together."""
    (q, k, v), _, dtypes, devices = fields(tensors)
    for name, dtype in zip("qkv", dtypes, strict=True):
        if dtype not in _DTYPES:
            raise TypeError(f"{name} must have one of the dtypes {_DTYPES}; got {dtype}")
    if not dtypes[0] == dtypes[1] == dtypes[2]:
        raise TypeError(f"q, k and v must have one dtype; got {dtypes}")
    if not devices[0] == devices[1] == devices[2]:
        raise ValueError(f"q, k and v must be on one device; got {devices}")
    _check_shapes(q, k, v, tensor_layout)


def needs_gradients(q: Tensor, k: Tensor, v: Tensor, precision: str) -> bool:
    """Whether autograd, in either mode, follows this call. Only "auto" can serve one."""
    backward = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    if not backward and not (
        forward_ad._current_level >= 0
        and any(forward_ad.unpack_dual(x).tangent is not None for x in (q, k, v))
    ):
        return False
    if precision != "auto":
        raise NotImplementedError(
            f"precision={precision!r} is forward only, but q, k or v requires gradients; "
            "use precision='auto', or call under torch.no_grad()"
        )
    return True


def _bad_choice(name: str, value: object, accepted: tuple[str, ...]) -> Exception:
    if isinstance(value, str):
        return ValueError(f"{name} must be one of {accepted}; got {value!r}")
    return TypeError(f"{name} must be one of {accepted}; got a {type(value).__name__}")


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, tensor_layout: str) -> None:
    heads = -3 if tensor_layout == "HND" else -2
    if not len(q) == len(k) == len(v) >= 3:
        rule = "q, k and v must have the same number of dimensions, at least 3"
    elif q[:-3] != k[:-3]:
        rule = "q and k must have the same batch size"
    elif k[:-1] != v[:-1]:
        rule = "k and v must have the same batch size, heads and length"
    elif q[-1] != k[-1] or q[-1] == 0:
        rule = "q and k must have the same head dim, at least 1"
    elif q[heads] != k[heads] and (not 0 < k[heads] < q[heads] or q[heads] % k[heads]):
        rule = "q's heads must be a multiple of k's"
    else:
        return
    raise ValueError(
        f"{rule}; got q {tuple(q)}, k {tuple(k)} and v {tuple(v)} "
        f"with tensor_layout={tensor_layout!r}"
    )


def _checked_scale(sm_scale: float) -> float:
    if isinstance(sm_scale, bool) or not isinstance(sm_scale, float | int | numbers.Real):
        raise TypeError(f"sm_scale must be a number or None; got a {type(sm_scale).__name__}")
    scale = float(sm_scale)
    if not -_LARGEST <= scale <= _LARGEST:  # not math.isfinite, which cannot trace a symbol
        raise ValueError(f"sm_scale must be finite; got {scale}")
    return scale


def _autocast(x: Tensor) -> Tensor:
    eligible = x.is_floating_point() and x.dtype != torch.float64 and (x.is_cuda or x.is_cpu)
    return x.to(torch.get_autocast_dtype(x.device.type)) if eligible else x
