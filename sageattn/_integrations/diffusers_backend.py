"""The backend "sageattn" in diffusers' registry. Unlike the default one, it can run in a ring."""

import functools
from contextlib import ExitStack, nullcontext
from typing import Any

from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName, _native_attention
from torch import Tensor

from .._core import checks, torch_private, tracing
from .._core.types import Options
from .layer_op import Layer, LayerMode

NAME = "sageattn"


@functools.cache
def register() -> None:
    # The registry is open, but its names are an Enum, which has no public way to grow.
    member: Any = str.__new__(AttentionBackendName, NAME)
    member._name_, member._value_ = NAME.upper(), NAME
    AttentionBackendName._member_map_[member._name_] = member
    AttentionBackendName._value2member_map_[NAME] = member
    registry = attention_dispatch._AttentionBackendRegistry
    registry.register(member, supports_context_parallel=True)(_attention)


def select(processor: Any, undo: ExitStack) -> None:
    """Processors without a backend call SDPA themselves."""
    if hasattr(processor, "_attention_backend"):
        undo.callback(setattr, processor, "_attention_backend", processor._attention_backend)
        processor._attention_backend = AttentionBackendName(NAME)


def check_is_selected(processor: Any) -> None:
    backend = getattr(processor, "_attention_backend", None)
    if backend is not None and backend not in (NAME, "native"):
        raise RuntimeError(
            "the attention backend was changed after sageattn.enable, whose settings would have "
            "no effect; call sageattn.disable before you change it, or sageattn.enable again"
        )


@functools.wraps(_native_attention, assigned=())  # diffusers passes what the signature names
def _attention(**call: Any) -> Any:
    layer, parallel = _enabled_layer(), call.get("_parallel_config")
    if parallel is not None and parallel.context_parallel_config.ring_degree > 1:
        return _in_a_ring(layer or Layer(), call)
    with LayerMode(Layer()) if layer is None else nullcontext():
        return _native_attention(**call)


def _enabled_layer() -> Layer | None:
    modes = [torch_private.function_mode_at(i) for i in range(torch_private.count_function_modes())]
    layers = [mode.layer for mode in modes if isinstance(mode, LayerMode)]
    return layers[-1] if layers else None


def _in_a_ring(layer: Layer, call: dict[str, Any]) -> Any:
    if call["attn_mask"] is not None:
        raise NotImplementedError(
            "diffusers' ring would apply one mask to every shard of keys; "
            "use ulysses_degree for a model with masks"
        )
    if call["dropout_p"] or any(tracing.has_gradient(call[x]) for x in ("query", "key", "value")):
        raise NotImplementedError("sageattn's ring has no gradients or dropout")

    def on_shard(_context: Any, *shard: Any, **_: Any) -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2) for x in shard[:3])
        options = Options(scale=call["scale"], with_lse=True)
        out, lse = layer.run(*checks.inputs(q, k, v, None), options)
        return out.transpose(1, 2), lse.transpose(1, 2)

    return attention_dispatch._templated_context_parallel_attention(
        **call, forward_op=on_shard, backward_op=None
    )
