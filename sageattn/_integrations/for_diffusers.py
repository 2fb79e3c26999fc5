"""`enable` in diffusers: each attention module knows its layer, and a hook tells the step."""

import functools
from contextlib import ExitStack
from typing import Any

from diffusers import ModelMixin
from diffusers.utils.torch_utils import unwrap_module
from torch.nn import Module

from . import diffusers_backend, numbering
from .diffusers_backend import register
from .diffusers_clock import Clock
from .layer_op import LayerMode, ScheduledLayer
from .model_settings import PLAN_STEPS, ModelSettings
from .schedule import Schedule

__all__ = ["attach", "layer_names", "models_in", "register"]


def models_in(target: Any, settings: ModelSettings | None = None) -> list[Module]:
    """A pipeline's denoisers, or the model itself."""
    if isinstance(target, Module):
        models = [unwrap_module(target)]
    else:
        parts = getattr(target, "components", {}).items()
        models = [unwrap_module(x) for name, x in parts if "transformer" in name or "unet" in name]
    models = [x for x in models if isinstance(x, ModelMixin) and any(map(_attends, x.modules()))]
    if not models:
        raise ValueError(f"found no model with attention in this {type(target).__name__}")
    if settings and settings.plan_steps not in (PLAN_STEPS, 1) and not hasattr(target, "scheduler"):
        raise ValueError("a model alone has no steps to keep a plan for; leave out plan_steps")
    needs_steps = settings and settings.sparse and settings.sparse_steps != (0, 1)
    if needs_steps and not hasattr(target, "scheduler"):
        raise ValueError(
            "a model alone does not know its denoising step; pass the pipeline, "
            "or sparse_steps=(0, 1) to make every step sparse"
        )
    return models


def layer_names(model: Module) -> list[str]:
    return numbering.layer_names(model, _attends)


def attach(model: Any, target: Any, schedule: Schedule, undo: ExitStack) -> None:
    register()
    clock = Clock(schedule, model, target)
    undo.callback(schedule.reset)
    # Offloading puts the model's own `forward` back after each run, which would drop a ModelHook.
    undo.callback(model.register_forward_pre_hook(clock.before_pass, with_kwargs=True).remove)
    for module, number in numbering.numbered(model, _attends):
        undo.callback(delattr, module, "_sageattn_layer")
        undo.callback(setattr, module, "__class__", type(module))
        module._sageattn_layer = ScheduledLayer(clock, number)
        module.__class__ = _enabled(module.__class__)
        diffusers_backend.select(module.processor, undo)


def _attends(module: Module) -> bool:
    return hasattr(module, "processor")


@functools.cache
def _enabled(cls: type) -> type:
    """A subclass, since with a hook on each module torch.compile would compile each block anew."""
    own_call = cls.__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        diffusers_backend.check_is_selected(self.processor)
        with LayerMode(self._sageattn_layer):
            return own_call(self, *args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})
