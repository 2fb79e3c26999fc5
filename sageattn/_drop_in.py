"""A stand-in for torch's scaled_dot_product_attention, and the patch that puts it in its place."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.jit._builtins import _register_builtin

from . import _checks, _dense, _dispatch, _sdpa, _sparse_switch
from ._options import Request

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


@functools.cache  # one function for each setting, so that compiled code knows it again
def _stand_in(auto_precision: str | None, auto_sparse: str | None) -> Callable[..., Tensor]:
    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """torch.nn.functional.scaled_dot_product_attention, quantized where that is faster.

        It is `sageattn` with precision="auto". Every other call, a bad one included, is torch's.
        """
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        out = _attend(*arguments, scale, enable_gqa, auto_precision, auto_sparse)
        if out is not None:
            return out
        if type(attn_mask).__name__ == "CausalBias":
            # It knows SDPA only as the function now in F, and any other reads its empty storage.
            keywords = {"scale": scale, "enable_gqa": enable_gqa}
            return attn_mask._dispatch(*arguments, **keywords)  # type: ignore[union-attr, no-any-return]
        return _sdpa.torch_sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)

    scaled_dot_product_attention.__qualname__ = scaled_dot_product_attention.__name__
    # TorchScript cannot read this function, and gets torch's.
    _register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    return scaled_dot_product_attention


scaled_dot_product_attention = _stand_in(None, None)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    auto_precision: str | None,
    auto_sparse: str | None,
) -> Tensor | None:
    """The output, or None for a call that torch should get as it came."""
    if not (type(q) in _PLAIN_TYPES and type(k) in _PLAIN_TYPES and type(v) in _PLAIN_TYPES):
        return None
    if mask is not None and type(mask) not in _PLAIN_TYPES:
        return None
    if not (q.is_cuda or q.is_cpu) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return None
    try:
        q, k, v, mask = _checks.inputs(q, k, v, mask)
        request = Request(
            _checks.flag("is_causal", is_causal),
            None if scale is None else _checks.finite_number("scale", scale),
            dropout_p=_checks.probability("dropout_p", dropout_p),
            auto_precision=auto_precision,
            auto_sparse=auto_sparse,
        )
        _checks.flag("enable_gqa", enable_gqa)
    except (TypeError, ValueError, NotImplementedError):
        return None
    is_traced, tensors = _checks.is_traced(q), _checks.signature(q, k, v, mask)
    if not (_is_valid if is_traced else _is_known_valid)(tensors, is_causal, enable_gqa):
        return None

    # torch's GPU kernels disagree on some masks, so those go to it by way of `_dense`.
    if mask is None or not q.is_cuda:
        needs_gradients = _checks.needs_gradients(q, k, v, mask, "auto")
        if is_traced:
            if needs_gradients or request.dropout_p:
                return None
        elif (route := _dispatch.route(tensors, "HND", request, needs_gradients)) and (
            route.sdpa_layout
        ):
            return None
    out = _dense.attend(q, k, v, mask, "HND", request)[0]
    return out if out.dim() == 4 else out.contiguous()  # as torch's unfused path leaves it


def _is_valid(tensors: _checks.Signature, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether both `sageattn` and every kernel of torch's take such a call."""
    try:
        _checks.check_signature(tensors, "HND")
    except (TypeError, ValueError):
        return False
    (q, k, v), _, dtypes, _ = _checks.fields(tensors)
    if enable_gqa:
        if min(len(q), len(k), len(v)) < 3 or q[-3] < k[-3] or q[-3] < v[-3]:
            return False
    elif _checks.is_grouped(q, k, v):
        return False
    mask = _checks.mask_of(tensors)
    if mask is None:
        return True
    return (
        not is_causal
        and mask.dtype in (torch.bool, torch.float32, dtypes[0])
        and 2 <= len(mask.shape) <= len(q)
        and q[:-3] == k[:-3] == v[:-3]
    )


_is_known_valid = functools.lru_cache(maxsize=1024)(_is_valid)


class Patch:
    """A patch that is in force until `restore`, or until the end of its `with` block."""

    _lock = threading.Lock()
    _active: "list[Patch]" = []  # noqa: RUF012

    def __init__(self, stand_in: Callable[..., Tensor]) -> None:
        with self._lock:
            self._replaced: Any = F.scaled_dot_product_attention
            F.scaled_dot_product_attention = stand_in
            self._active.append(self)

    def restore(self) -> None:
        """Undo this patch. Later ones stay in force, and a second call does nothing."""
        with self._lock:
            if self not in self._active:
                return
            place = self._active.index(self)
            del self._active[place]
            if place < len(self._active):
                self._active[place]._replaced = self._replaced
            else:
                F.scaled_dot_product_attention = self._replaced

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def patch_sdpa(*, precision: str | None = None, sparse: bool | float | None = None) -> Patch:
    """Route torch.nn.functional.scaled_dot_product_attention through sageattn, in every thread.

    Call it once, or use it in a `with` statement. The result's `restore()` undoes it.

    Args:
        precision: the recipe to use where quantizing pays, in place of SAGEATTN_PRECISION.
            The other calls go to torch whatever it is.
        sparse: in place of SAGEATTN_SPARSE. True runs long self-attention as `sparse_sageattn`
            does by default, a fraction runs it with that `topk`, and False keeps it dense.
    """
    if precision is not None and precision not in _checks.PRECISIONS:
        raise _checks.bad_choice("precision", precision, _checks.PRECISIONS)
    return Patch(_stand_in(precision, _sparse_switch.setting_of(sparse)))
