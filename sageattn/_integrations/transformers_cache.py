"""`TransformersCache`: an 8-bit KV cache for transformers' `generate`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.cache_utils import DynamicCache, DynamicLayer

from .._api.byte_cache import QuantizedKVCache
from .._core import checks
from . import for_transformers


class TransformersCache(DynamicCache):  # type: ignore[misc]
    """Pass it to `generate` as its cache. docs/transformers.md explains it.

    Args:
        config: the model's.
        capacity: the most tokens of one sample, with its prompt and its padding.
        exact_layers: the numbers of layers whose keys and values stay in 16 bits.
    """

    def __init__(self, config: Any, capacity: int, *, exact_layers: Collection[int] = ()) -> None:
        if config.is_encoder_decoder:
            raise NotImplementedError("TransformersCache serves only models without an encoder")
        implementation = config.get_text_config(decoder=True)._attn_implementation
        if implementation not in ("sdpa", for_transformers.NAME):
            raise ValueError(
                "TransformersCache needs the config of a model with attn_implementation='sdpa'; "
                f"got {implementation!r}"
            )
        if not checks.is_integer(capacity) or capacity < 1:
            raise ValueError(f"capacity must be a positive integer; got {capacity!r}")
        super().__init__(config=config)
        if not set(exact_layers) <= set(range(len(self.layers))):
            raise ValueError(f"exact_layers must be below {len(self.layers)}; got {exact_layers}")
        for number, layer in enumerate(self.layers):
            if type(layer) is DynamicLayer and number not in exact_layers:  # it has no window
                self.layers[number] = _Layer(number, capacity)
        self.capacity = capacity
        for_transformers.wrap_sdpa()

    def update(self, k: Tensor, v: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """A full cache refuses in its first layer, of whatever kind, before any has changed."""
        if layer_idx == 0 and (held := self.get_seq_length()) + k.shape[2] > self.capacity:
            raise ValueError(
                f"the cache is full: with {held} of {self.capacity} tokens it has no room for "
                f"{k.shape[2]} more"
            )
        return super().update(k, v, layer_idx, *args, **kwargs)


class _Layer(DynamicLayer, for_transformers.StoredKeys):  # type: ignore[misc]
    supports_early_init = False

    def __init__(self, number: int, capacity: int) -> None:
        super().__init__()
        self.number, self.capacity = number, capacity
        self.stored: QuantizedKVCache | None = None
        self.is_in_a_call = False  # one that fails here has changed only some of the layers

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        """A prompt attends to its own keys, before they are rounded."""
        if self.is_in_a_call:
            raise ValueError("an earlier call failed halfway through the cache; make a new one")
        self.is_in_a_call, is_prompt = True, self.get_seq_length() == 0
        if self.stored is None:
            shape = k.shape[0], k.shape[1], self.capacity, k.shape[3]
            dtype = checks.autocast(v).dtype
            self.stored = QuantizedKVCache(*shape, dtype=dtype, device=k.device)
        self.stored.append(k, v)
        self.is_initialized, self.is_in_a_call = True, not is_prompt
        return (k, v) if is_prompt else (self, self)

    def attend(
        self,
        module: Module,
        query: Tensor,
        value: object = None,
        attention_mask: Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        **others: Any,
    ) -> Tensor:
        assert self.stored is not None
        if dropout or any(others.get(x) is not None for x in ("softcap", "position_bias", "s_aux")):
            raise NotImplementedError("TransformersCache has no dropout, softcap, bias or sinks")
        if attention_mask is not None and attention_mask.shape[-1] != self.get_seq_length():
            raise ValueError(
                f"the mask must have {self.get_seq_length()} columns; got {attention_mask.shape}"
            )
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        try:
            out: Tensor = self.stored.attend(
                query,
                causal=bool(is_causal) and attention_mask is None,
                sm_scale=scaling,
                attn_mask=attention_mask,
                precision="exact",
            )
        except FloatingPointError as error:
            raise FloatingPointError(f"{error}, by adding {self.number} to exact_layers") from None
        self.is_in_a_call = False
        return out.transpose(1, 2).contiguous()

    def get_seq_length(self) -> int:
        return self.stored.lengths[0] if self.stored else 0

    def reset(self) -> None:
        self.stored, self.is_initialized, self.is_in_a_call = None, False, False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes a negative number of tokens; got {tokens_to_remove}")
        if self.stored:
            self.stored.drop(min(-int(tokens_to_remove), self.get_seq_length()))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.stored:
            chosen = indices.nonzero()[:, 0] if indices.dtype == torch.bool else indices
            self.stored = self.stored.select(chosen.tolist())

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.stored:
            self.batch_select_indices(torch.arange(len(self.stored.lengths) * repeats) // repeats)
