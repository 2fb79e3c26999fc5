"""The backend "sageattn" in diffusers' registry. Unlike the default one, it can run in a ring."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import AttentionBackendName
from torch import Tensor

from .._core import checks, torch_private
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


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    call = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse
    layer = _enabled_layer()
    if _parallel_config is not None and _parallel_config.context_parallel_config.ring_degree > 1:
        return _in_a_ring(layer or Layer(), call, _parallel_config)
    if layer is not None:
        return attention_dispatch._native_attention(*call, _parallel_config)
    with LayerMode(Layer()):
        return attention_dispatch._native_attention(*call, _parallel_config)


def _enabled_layer() -> Layer | None:
    modes = [torch_private.function_mode_at(i) for i in range(torch_private.count_function_modes())]
    layers = [mode.layer for mode in modes if isinstance(mode, LayerMode)]
    return layers[-1] if layers else None


def _in_a_ring(layer: Layer, call: tuple[Any, ...], config: Any) -> Any:
    *inputs, mask, dropout_p, _, scale = call[:7]
    if mask is not None:
        raise NotImplementedError(
            "diffusers' ring would apply one mask to every shard of keys; "
            "use ulysses_degree for a model with masks"
        )
    if dropout_p or (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        raise NotImplementedError("sageattn's ring has no gradients or dropout")

    def on_shard(_context: Any, *shard: Any, **_: Any) -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2) for x in shard[:3])
        out, lse = layer.run(*checks.inputs(q, k, v, None), Options(scale=scale, with_lse=True))
        return out.transpose(1, 2), lse.transpose(1, 2)

    return attention_dispatch._templated_context_parallel_attention(
        *call, forward_op=on_shard, backward_op=None, _parallel_config=config
    )
