"""A stand-in for torch's scaled_dot_product_attention, and the patch that puts it in its place."""

import functools
import inspect
import math
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import checks, settings, shapes, torch_private, tracing
from .._core.recipes import PRECISIONS
from .._core.types import NO_WINDOW, Options
from .._ops import attention, dispatch, recording
from . import hooks

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, *torch_private.TRACER_TENSORS)
_MOST_UNFUSED_SCORES = 2**24  # torch's math path holds them all
_IS_SPECIAL = "its tensors are of a subclass or on another device, or TorchScript traces them"
_IS_UNUSUAL = "only torch takes such arguments"
TRAINS = "it needs gradients or dropout"


class Checked(NamedTuple):
    """A call that both `sageattn` and every kernel of torch's take."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    options: Options
    enable_gqa: bool
    tensors: checks.Signature
    needs_gradients: bool
    is_traced: bool


@functools.cache  # one function for each setting, so that compiled code knows it again
def _stand_in(auto_precision: str | None, auto_sparse: str | None) -> Callable[..., Tensor]:
    # Hooks and torch must get each argument as it was passed, by position or by name.
    def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        """torch.nn.functional.scaled_dot_product_attention, quantized where that is faster.

        It is `sageattn` with precision="auto". Every other call, a bad one included, is torch's.
        """
        if hooks.are_active((*args, *kwargs.values())):
            return hooks.dispatch(scaled_dot_product_attention, args, kwargs)  # type: ignore[no-any-return]
        call = checked(*args, **kwargs)
        out = call if isinstance(call, str) else _run_if_ours(call, auto_precision, auto_sparse)
        return leave_to_torch(out, args, kwargs) if isinstance(out, str) else out

    stand_in = scaled_dot_product_attention
    stand_in.__qualname__ = stand_in.__name__
    stand_in.__signature__ = inspect.signature(checked).replace(return_annotation=Tensor)  # type: ignore[attr-defined]
    # TorchScript cannot read this function, and gets torch's.
    torch_private.register_torchscript_builtin(stand_in, "aten::scaled_dot_product_attention")
    hooks.SDPA_FUNCTIONS.append(stand_in)
    return stand_in


def checked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Checked | str:
    """The call, or why torch should get it as it came."""
    q, k, v, mask = query, key, value, attn_mask
    if not (type(q) in _PLAIN_TYPES and type(k) in _PLAIN_TYPES and type(v) in _PLAIN_TYPES):
        return _IS_SPECIAL
    if mask is not None and type(mask) not in _PLAIN_TYPES:
        return _IS_SPECIAL
    if not (q.is_cuda or q.is_cpu) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _IS_SPECIAL
    try:
        options = Options(
            checks.flag("is_causal", is_causal),
            NO_WINDOW,
            None if scale is None else checks.finite_number("scale", scale),
            dropout_p=checks.probability("dropout_p", dropout_p),
            is_stand_in=True,
        )
        checks.flag("enable_gqa", enable_gqa)
        q, k, v, mask = checks.inputs(q, k, v, mask)
    except (TypeError, ValueError, NotImplementedError):
        return _IS_UNUSUAL
    is_traced, tensors = tracing.is_traced(q), checks.signature(q, k, v, mask)
    if not (_is_valid if is_traced else _is_known_valid)(tensors, is_causal, enable_gqa):
        return _IS_UNUSUAL
    needs_gradients = tracing.needs_gradients(q, k, v, mask, "auto")
    return Checked(q, k, v, mask, options, enable_gqa, tensors, needs_gradients, is_traced)


def leave_to_torch(reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    with recording.left_to_torch(reason, args[0] if args else kwargs["query"]):
        return torch_private.sdpa(*args, **kwargs)


def _run_if_ours(
    call: Checked, auto_precision: str | None, auto_sparse: str | None
) -> Tensor | str:
    """The output, or why torch should get the call as it came."""
    q, k, v, mask, options, enable_gqa, tensors, needs_gradients, is_traced = call
    if auto_precision or auto_sparse:
        options = options._replace(auto_precision=auto_precision, auto_sparse=auto_sparse)
    # Planning also gives the notice, if gradients or dropout cost a gain.
    route = None if is_traced else dispatch.route(tensors, "HND", options, needs_gradients)
    if route and route.sdpa_layout and (enable_gqa or not route.sdpa_layout.is_grouped):
        return route.plan.reason
    if needs_gradients or options.dropout_p:
        return TRAINS
    if (route is None or route.sdpa_layout) and _is_short_broadcast(q, k, v, enable_gqa):
        return "it is short, and its inputs broadcast"
    out = attention.run(q, k, v, mask, "HND", options)[0]
    return out if out.dim() == 4 else out.contiguous()  # as torch's unfused path leaves it


scaled_dot_product_attention = _stand_in(None, None)


def _is_short_broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """torch fuses broadcast inputs only once they are expanded, which changes its rounding."""
    if shapes.are_regular(q.shape, k.shape, v.shape) and (enable_gqa or q.shape[-3] == k.shape[-3]):
        return False
    leading = shapes.batch_and_heads(q.shape, k.shape, v.shape) or ()
    return math.prod([*leading, q.shape[-2], k.shape[-2]]) <= _MOST_UNFUSED_SCORES


def _is_valid(tensors: checks.Signature, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether both `sageattn` and every kernel of torch's take such a call."""
    try:
        checks.check_signature(tensors, "HND")
    except (TypeError, ValueError):
        return False
    (q, k, v), _, dtypes, _ = checks.fields(tensors)
    if enable_gqa:
        if min(len(q), len(k), len(v)) < 3 or q[-3] < k[-3] or q[-3] < v[-3]:
            return False
    elif checks.is_grouped(q, k, v):
        return False
    mask = checks.mask_of(tensors)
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

    def __init__(self, precision: str | None, sparse: str | None) -> None:
        with self._lock:
            self._replaced: Any = F.scaled_dot_product_attention
            self._settings = precision, sparse
            F.scaled_dot_product_attention = _stand_in(*self._settings)
            settings.patch(*self._settings)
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
                settings.patch(*self._active[-1]._settings if self._active else (None, None))

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


def patch_sdpa(*, precision: str | None = None, sparse: bool | float | None = None) -> Patch:
    """Route torch.nn.functional.scaled_dot_product_attention through sageattn, in every thread.

    Call it once, or use it in a `with` statement. The result's `restore()` undoes it. Meanwhile
    its arguments also govern programs that call sageattn or sageattention themselves.

    Args:
        precision: the recipe to use where quantizing pays, in place of SAGEATTN_PRECISION.
            The other calls go to torch whatever it is.
        sparse: in place of SAGEATTN_SPARSE. True runs long self-attention as `sparse_sageattn`
            does by default, a fraction runs it with that `topk`, and False keeps it dense.
    """
    if precision is not None:
        checks.choice("precision", precision, PRECISIONS)
    if precision == "exact" and sparse:
        warnings.warn("sageattn's `sparse` has no effect with precision='exact'", stacklevel=2)
    if "torch.distributed" in str(getattr(F.scaled_dot_product_attention, "__module__", "")):
        raise RuntimeError(
            "the patch would replace torch's context parallel attention, and each rank would "
            "attend to its own shard alone; call patch_sdpa before entering context_parallel"
        )
    # torch lists its overridable functions once, from the names in F. Listed under the patch, its
    # own SDPA would be missing for good, and torch.compile would show it to no hook.
    torch.overrides.get_overridable_functions()
    return Patch(precision, settings.spelled(sparse))
