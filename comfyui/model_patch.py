"""Joining a schedule to ComfyUI's sampling, through its wrappers and its attention override."""

import contextlib
import logging
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from comfy import model_management
from comfy.ldm.modules import attention as host_attention
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from sageattn import Report, Schedule

_OVERRIDE = "optimized_attention_override"
_JOINED_PROMPTS = ("txt_byt5", "clip_fea")  # beside the text; HunyuanVideo 1.5 has both
_log = logging.getLogger("sageattn")


class ModelPatch:
    """One node's settings, with the state of the sampling that is under way."""

    def __init__(self, schedule: Schedule, frees_inputs: bool, is_reported: bool) -> None:
        self.schedule, self.is_reported = schedule, is_reported
        self.report: Report | None = None  # of the last sampling
        self._layers, self._is_checked = _Layers(), False
        self._other_override: Any = None
        # Each is made once, because compiled code guards on it, and runs outside the graph,
        # because it depends on the step.
        self._override = torch.compiler.disable(lambda _, *a, **k: self._of_tensors(*a, **k))
        if frees_inputs:
            self._override.container_function = torch.compiler.disable(self._of_containers)
        self._chained = torch.compiler.disable(self._after_the_other)

    def applied_to(self, model: Any, key: str) -> Any:
        """A clone of the ModelPatcher, in which this replaces any earlier patch of ours."""
        model = model.clone()
        wrappers = {WrappersMP.OUTER_SAMPLE: self._sample, WrappersMP.APPLY_MODEL: self._pass}
        for kind, wrapper in wrappers.items():
            model.remove_wrappers_with_key(kind, key)
            model.add_wrapper_with_key(kind, key, wrapper)
        model.set_attachments(key, self)
        _log.info(
            "sageattn is enabled for %s: %s", type(model.model).__name__, self.schedule.settings
        )
        return model

    def _sample(self, executor: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.report, self._is_checked = Report() if self.is_reported else None, False
        try:
            with self.report or contextlib.nullcontext():
                return executor(*args, **kwargs)
        finally:
            self.schedule.reset()

    def _pass(
        self,
        executor: Callable[..., Any],
        x: Tensor,
        sigma: Tensor,
        concat: Any,
        text: Any,
        control: Any,
        options: dict[str, Any],
        **conditions: Any,
    ) -> Any:
        prompts = text, *map(conditions.get, _JOINED_PROMPTS)
        self.schedule.begin(
            *_step_of(sigma, options.get("sample_sigmas")),
            branch=tuple(options.get("uuids", ())),
            prompt_lengths=[each.shape[-2] for each in prompts if torch.is_tensor(each)],
        )
        # Another node's override may change the picture, so it goes first and gets ours to call.
        self._layers, self._other_override = _Layers(), options.get(_OVERRIDE)
        options = {**options, _OVERRIDE: self._chained if self._other_override else self._override}
        out = executor(x, sigma, concat, text, control, options, **conditions)
        if not self._is_checked:  # later passes may come from a cache
            self._is_checked = True
            self._check_has_effect()
        return out

    def _check_has_effect(self) -> None:
        if self._layers.has_calls:
            self.schedule.settings.check_layers(self._layers.count)
        else:
            _log.warning(
                "The sageattn node has no effect: another attention node takes every call, "
                "or this model does not use ComfyUI's attention."
            )

    def _after_the_other(self, _own_attention: object, *args: Any, **kwargs: Any) -> Any:
        return self._other_override(self._of_tensors, *args, **kwargs)

    def _of_tensors(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self._attention([q, k, v], False, *args, **kwargs)

    def _of_containers(self, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Containers hand over the only references, so the inputs can be freed early."""
        return self._attention([q.take(), k.take(), v.take()], True, *args, **kwargs)

    def _attention(
        self,
        inputs: list[Tensor],
        is_owned: bool,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        transformer_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if not skip_reshape:
            head_dim = inputs[0].shape[2] // heads
            inputs[:] = [x.unflatten(2, (-1, head_dim)).transpose(1, 2) for x in inputs]
        if mask is not None and mask.dim() == 3:
            mask = mask[:, None]
        options, (queries, keys) = transformer_options or {}, (x.shape[2] for x in inputs[:2])

        def unquantized(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            """Not the attention that ComfyUI was started with, which may quantize."""
            has_sdpa = model_management.pytorch_attention_enabled()
            run = (
                host_attention.attention_pytorch if has_sdpa else host_attention.attention_sub_quad
            )
            return run(q, k, v, heads, mask, attn_precision, True, True, **kwargs)  # type: ignore[no-any-return]

        # Newer ComfyUI replays a pass's allocations, and leaks those that outlive it, like plans.
        keeps_plans = self.schedule.is_sparse_step
        pause = getattr(
            sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", contextlib.nullcontext
        )
        with pause() if keeps_plans else contextlib.nullcontext():
            out: Tensor = self.schedule.attention(
                inputs,
                self._layers.of_call(options, queries, keys),
                attn_mask=mask,
                sm_scale=kwargs.get("scale"),
                exact=attn_precision == torch.float32
                or not kwargs.get("low_precision_attention", True),
                exact_tokens=_text_and_audio(options.get("minimax_h3_layout"), queries),
                consume=is_owned and not keeps_plans,
                fallback=unquantized,
            )
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class _Layers:
    """Numbers the layers of one pass: by the model's blocks, or else by counting self-attention."""

    def __init__(self) -> None:
        self.has_calls = False
        self._blocks: dict[str, int] = {}  # of each kind, such as "double" and "single"
        self._self_attention: Counter[int] = Counter()  # by length, to keep audio apart from video

    @property
    def count(self) -> int:
        return sum(self._blocks.values()) or max(self._self_attention.values(), default=0)

    def of_call(self, options: dict[str, Any], queries: int, keys: int) -> int | None:
        self.has_calls = True
        if "total_blocks" in options and "block_index" in options:
            kind = options.get("block_type", "")
            self._blocks[kind] = options["total_blocks"]
            earlier = list(self._blocks.values())[: list(self._blocks).index(kind)]
            return sum(earlier) + int(options["block_index"])
        self._self_attention[queries] += queries == keys
        return self._self_attention[queries] - 1 if self._self_attention[queries] else None


def _step_of(sigma: Tensor, sigmas: Tensor | None) -> tuple[int, int]:
    """The step and their number. A sampler's passes between two sigmas belong to the first."""
    if sigmas is None:
        return 0, 1
    level, inner = float(sigma.max()), sigmas.tolist()[1:-1]
    return sum(level <= each * (1 + 1e-5) for each in inner), len(inner) + 1


def _text_and_audio(layout: Any, tokens: int) -> list[tuple[int, int]]:
    if layout is None or layout.seq_len != tokens:
        return []
    return [(a, b) for a, b, kind in layout.segments if kind == "text" or "audio" in kind]
