"""`enable` in diffusers: each attention module knows its layer, and a hook tells the step."""

import functools
import inspect
from contextlib import ExitStack
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.utils.torch_utils import unwrap_module
from torch import Tensor
from torch.nn import Module

from . import diffusers_backend, numbering
from .diffusers_backend import register
from .layer_op import LayerMode, Owner, ScheduledLayer, owner_of
from .model_settings import ModelSettings
from .schedule import Schedule

__all__ = ["attach", "layer_names", "models_in", "register"]

_PROMPTS = (
    "encoder_hidden_states", "encoder_hidden_states_2", "encoder_hidden_states_t5", "image_embeds",
    "cap_feats",
)  # fmt: skip
_PLACED_TOKENS = ("text_indices", "audio_indices")  # as in MiniMax H3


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
    clock = _Clock(schedule, model, target)
    undo.callback(schedule.reset)
    # Offloading puts the model's own `forward` back after each run, which would drop a ModelHook.
    undo.callback(model.register_forward_pre_hook(clock.before_pass, with_kwargs=True).remove)
    for module, number in numbering.numbered(model, _attends):
        undo.callback(delattr, module, "_sageattn_layer")
        undo.callback(setattr, module, "__class__", type(module))
        module._sageattn_layer = ScheduledLayer(clock, number)
        module.__class__ = _enabled(type(module))
        diffusers_backend.select(module.processor, undo)


def _attends(module: Module) -> bool:
    return hasattr(module, "processor")


@functools.cache
def _enabled(cls: type) -> type:
    """A subclass, since with a hook on each module torch.compile would compile each block anew."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        diffusers_backend.check_is_selected(self.processor)
        with LayerMode(self._sageattn_layer):
            return cls.__call__(self, *args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": call, "__module__": cls.__module__})


class _Clock(Owner):
    """Tells the schedule of each pass of one denoiser."""

    def __init__(self, schedule: Schedule, model: Any, target: Any) -> None:
        super().__init__(schedule)
        self.model, self.target = model, target
        self.names = tuple(inspect.signature(model.forward).parameters)
        self.timesteps: Tensor | None = None

    def before_pass(self, _model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**{self.names[i]: x for i, x in enumerate(args)}, **kwargs}
        prompts = [given.get(name) for name in _PROMPTS]
        lengths = [length for length in map(_length_of, prompts) if length is not None]
        placed = [given[name] for name in _PLACED_TOKENS if given.get(name) is not None]
        timestep = given.get("timestep")
        _begin(
            self.handle,
            torch.as_tensor(0 if timestep is None else timestep).detach(),
            lengths,
            placed,
        )

    def begin(self, timestep: Tensor, prompt_lengths: list[int], placed: list[Tensor]) -> None:
        scheduler = getattr(self.target, "scheduler", None)
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is None or timesteps is not self.timesteps:  # each run makes new ones
            self.timesteps = timesteps
            self.schedule.reset()
        step, steps = (
            (0, 1) if timesteps is None else (_step_of(scheduler, timestep), len(timesteps))
        )
        parallel = getattr(self.model._parallel_config, "context_parallel_config", None)
        if parallel and parallel.ring_degree > 1 and placed:  # a shard's place is not known
            prompt_lengths, placed = [sum(map(len, placed))], []
        self.exact_tokens = _runs(placed)
        self.schedule.begin(
            step % steps,
            steps,
            branch=id(self.model),
            prompt_lengths=prompt_lengths,
            shards=parallel.ulysses_degree if parallel else 1,
        )


def _length_of(prompt: object) -> int | None:
    """Of a batch of tokens, or of the longest in a list of samples."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Tensor):
        return max([x.shape[-2] for x in prompt])
    return prompt.shape[1] if isinstance(prompt, Tensor) and prompt.dim() == 3 else None


def _step_of(scheduler: Any, timestep: Tensor) -> int:
    """The schedulers that count no steps, such as DDIM, give the model their timestep as it is."""
    if hasattr(scheduler, "step_index"):
        return int(scheduler.step_index or getattr(scheduler, "begin_index", None) or 0)
    return int((scheduler.timesteps.cpu() - float(timestep.max())).abs().argmin())


def _runs(indices: list[Tensor]) -> list[tuple[int, int]]:
    tokens = {token for each in indices for token in each.tolist()}
    starts = sorted(x for x in tokens if x - 1 not in tokens)
    return list(zip(starts, sorted(x + 1 for x in tokens if x + 1 not in tokens), strict=True))


# An op, so that it runs on each pass of a compiled model. It claims to write the handle that the
# layers read, which keeps it in the graph and ahead of them.
@torch.library.custom_op(
    "sageattn::_begin_pass", mutates_args=["handle"], tags=[torch.Tag.cudagraph_unsafe]
)
def _begin(
    handle: Tensor, timestep: Tensor, prompt_lengths: list[int], placed: list[Tensor]
) -> None:
    owner_of(handle).begin(timestep, prompt_lengths, placed)
