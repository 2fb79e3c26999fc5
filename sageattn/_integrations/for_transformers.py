"""`enable` and the name "sageattn" in transformers, through its registry of attention functions.

Both run transformers' own function for SDPA, which knows its masks, caches and biases, and take
the one call that it makes. Only attention to an 8-bit cache goes past that function.
"""

import functools
import inspect
import re
import sys
from abc import ABC, abstractmethod
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._core import torch_private
from .._ops import recording
from . import numbering
from .layer_op import Layer, LayerMode, Owner, ScheduledLayer
from .model_settings import PLAN_STEPS, SPARSE_STEPS, ModelSettings
from .schedule import Schedule

NAME = "sageattn"
_LAYER = "_sageattn_layer"  # an attention module's attribute


class StoredKeys(ABC):
    """What an 8-bit cache gives a model in place of K and of V. It is no tensor, so that a model
    which computes with it fails."""

    @abstractmethod
    def attend(self, *args: Any, **kwargs: Any) -> Tensor:
        """With the arguments of transformers' function for SDPA, but for the key."""


def models_in(model: Any, settings: ModelSettings | None = None) -> list[Module]:
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a model, such as a pipeline's; got a {type(model).__name__}")
    if settings and settings.sparse_steps not in (SPARSE_STEPS, (0, 1)):
        raise ValueError("a model of transformers has no denoising steps; leave out sparse_steps")
    if settings and settings.plan_steps not in (PLAN_STEPS, 1):
        raise ValueError("a model of transformers has no denoising steps; leave out plan_steps")
    if settings and not any(_is_in_registry(type(x)) for x in model.modules() if _attends(x)):
        raise NotImplementedError(
            f"{type(model).__name__} does not use transformers' attention interface; "
            "sageattn.patch_sdpa() serves it, if it calls SDPA"
        )
    return [model]


def layer_names(model: Module) -> list[str]:
    return numbering.layer_names(model, _attends)


def attach(model: Any, _target: object, schedule: Schedule, undo: ExitStack) -> None:
    """The model keeps the name "sdpa", by which some decide how to mask."""
    wrap_sdpa()
    undo.callback(model.set_attn_implementation, _implementations(model.config))
    model.set_attn_implementation("sdpa")
    owner = Owner(schedule)
    for module, number in numbering.numbered(model, _attends):
        setattr(module, _LAYER, ScheduledLayer(owner, number))
        undo.callback(delattr, module, _LAYER)


def register() -> None:
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attention(module: Module, query: Tensor, key: Any, *args: Any, **kwargs: Any) -> Any:
        _check_takes_the_name(type(module))
        return _attend(sdpa, Layer(), module, query, key, args, kwargs)

    def mask(*args: Any, config: Any = None, **kwargs: Any) -> Any:
        _check_takes_the_name(type(config))
        return sdpa_mask(*args, config=config, **kwargs)

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)


@functools.cache
def wrap_sdpa() -> None:
    """The modules of other models pass through."""
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attention(module: Module, query: Tensor, key: Any, *args: Any, **kwargs: Any) -> Any:
        return _attend(sdpa, getattr(module, _LAYER, None), module, query, key, args, kwargs)

    AttentionInterface.register("sdpa", attention)


def _attend(
    sdpa: Any, layer: Layer | None, module: Module, query: Tensor, key: Any, args: Any, kwargs: Any
) -> Any:
    if isinstance(key, StoredKeys):
        return key.attend(module, query, *args, **kwargs), None
    with nullcontext() if layer is None else _scope_of(layer, query):
        return sdpa(module, query, key, *args, **kwargs)


def _scope_of(layer: Layer, query: Tensor) -> Any:
    """Decoding gains nothing from quantizing, and would feel the time that planning takes."""
    if query.shape[2] == 1:
        return recording.left_to_torch("it decodes one token", query)
    return LayerMode(layer)


def _attends(module: Module) -> bool:
    return "Attention" in type(module).__name__ or hasattr(module, "is_causal")


def _implementations(config: Any) -> dict[str, Any]:
    parts = {name: getattr(config, name) for name in config.sub_configs}
    of_parts = {name: _implementations(part) for name, part in parts.items() if part is not None}
    return {"": config._attn_implementation, **of_parts}


def _is_in_registry(cls: type) -> bool:
    return any(hasattr(sys.modules[x.__module__], "ALL_ATTENTION_FUNCTIONS") for x in cls.__mro__)


def _check_takes_the_name(cls: type) -> None:
    if not _takes_the_name(cls):
        raise NotImplementedError(
            f"the model of {cls.__name__} could give wrong results under attn_implementation="
            f"{NAME!r}; load it without that, and call sageattn.enable(model)"
        )


@torch_private.assume_constant_result
def _takes_the_name(cls: type) -> bool:
    return _treats_any_name_as_sdpa(cls.__module__.replace(".configuration_", ".modeling_"))


@functools.cache
def _treats_any_name_as_sdpa(module_name: str) -> bool:
    """transformers lets every model take a registered name, and checks nothing.

    One that SDPA cannot serve would lose its attention sinks or its causal mask, and one that looks
    for the name "sdpa" would take the wrong branch.
    """
    if ".modeling_" not in module_name or module_name not in sys.modules:
        return True  # the user's own
    source = inspect.getsource(sys.modules[module_name])
    return (
        "ALL_ATTENTION_FUNCTIONS" in source
        and "_supports_sdpa = True" in source
        and not re.search(r'_attn_implementation (==|!=|in|not in) .*"sdpa"', source)
    )
