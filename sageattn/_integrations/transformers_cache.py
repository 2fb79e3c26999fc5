"""`TransformersCache`: an 8-bit KV cache for transformers' `generate`."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from .._api.byte_cache import QuantizedKVCache
from .._core import checks
from . import for_transformers


class TransformersCache(DynamicCache):  # type: ignore[misc]
    """Pass it as `past_key_values`. docs/transformers.md explains it.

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
        for_transformers.wrap_sdpa()


class _Layer(DynamicLayer):  # type: ignore[misc]
    supports_early_init = False

    def __init__(self, number: int, capacity: int) -> None:
        super().__init__()
        self.number, self.capacity = number, capacity
        self.stored: QuantizedKVCache | None = None

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        """A prompt attends to its own keys, before they are rounded."""
        is_prompt = self.get_seq_length() == 0
        if self.stored is None:
            shape = k.shape[0], k.shape[1], self.capacity, k.shape[3]
            dtype = checks.autocast(v).dtype
            self.stored = QuantizedKVCache(*shape, dtype=dtype, device=k.device)
        self.stored.append(k, v)
        self.is_initialized = True
        return (k, v) if is_prompt else (for_transformers.StoredKeys(self.stored, self.number),) * 2

    def get_seq_length(self) -> int:
        return self.stored.lengths[0] if self.stored else 0

    def reset(self) -> None:
        self.stored, self.is_initialized = None, False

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
