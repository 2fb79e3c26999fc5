"""Telling a schedule of each pass of a diffusers denoiser: its step, and where its prompts are."""

import inspect
from typing import Any

import torch
from torch import Tensor

from .layer_op import Owner, owner_of
from .schedule import Schedule, warn_of

_PROMPTS = (
    "encoder_hidden_states", "encoder_hidden_states_2", "encoder_hidden_states_t5", "image_embeds",
    "cap_feats",
)  # fmt: skip
_PLACED_TOKENS = ("text_indices", "audio_indices")  # as in MiniMax H3
_LIST_PADDING = 32  # Z-Image takes a list of prompts, and pads each to a multiple of this
_MOST_TIMESTEPS = 2  # in one step; a pipeline may pass its conditions at a timestep of their own


class Clock(Owner):
    """`target` is the pipeline, whose scheduler may be replaced at any time, or else the model."""

    def __init__(self, schedule: Schedule, model: Any, target: Any) -> None:
        super().__init__(schedule)
        self.model, self.target = model, target
        self.names = tuple(inspect.signature(model.forward).parameters)
        self.timesteps: Tensor | None = None
        self.seen: dict[int, set[float]] = {}  # the timesteps that each step has had

    def before_pass(self, _model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**{self.names[i]: x for i, x in enumerate(args)}, **kwargs}
        lengths = [_length_of(given.get(name)) for name in _PROMPTS]
        placed = [given[name] for name in _PLACED_TOKENS if given.get(name) is not None]
        timestep = torch.as_tensor(0 if given.get("timestep") is None else given["timestep"])
        _begin(self.handle, timestep.detach(), [x for x in lengths if x is not None], placed)

    def begin(self, timestep: Tensor, prompt_lengths: list[int], placed: list[Tensor]) -> None:
        scheduler = getattr(self.target, "scheduler", None)
        timesteps = getattr(scheduler, "timesteps", None)
        if timesteps is None or timesteps is not self.timesteps:  # each run makes new ones
            self.timesteps, self.seen = timesteps, {}
            self.schedule.reset()
        steps = 1 if timesteps is None else len(timesteps)
        # A scheduler that has finished is one step past its last.
        step = 0 if timesteps is None else _step_of(scheduler, timestep) % steps
        if self.schedule.settings.sparse:
            self._check_advances(step, float(timestep.max()))

        parallel = getattr(self.model._parallel_config, "context_parallel_config", None)
        if parallel and parallel.ring_degree > 1 and placed:  # a shard's own places are not known
            prompt_lengths, placed = [sum(map(len, placed))], []
        self.exact_tokens = _runs(placed)
        self.schedule.begin(
            step,
            steps,
            branch=id(self.model),  # a pipeline may have several denoisers
            prompt_lengths=prompt_lengths,
            shards=parallel.ulysses_degree if parallel else 1,
        )

    def _check_advances(self, step: int, timestep: float) -> None:
        self.seen.setdefault(step, set()).add(timestep)
        if len(self.seen[step]) > _MOST_TIMESTEPS and not self.schedule.is_sparse_step:
            warn_of("the scheduler stays at one step; enable the pipeline that runs this model")


def _length_of(prompt: object) -> int | None:
    """Of a batch of tokens, or of the longest in a list of samples."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Tensor):
        longest: int = max([x.shape[-2] for x in prompt])
        return -(-longest // _LIST_PADDING) * _LIST_PADDING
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
