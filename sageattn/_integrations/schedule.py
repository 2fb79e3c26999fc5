"""`Schedule`: which attention each layer of a model runs at each step, whatever the host."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._api.sparse import SparsePlan, checked_ends, sparse_sageattn
from .._api.two_calls import attend, quantize
from .._core import checks, masks
from .._core.types import MAX_COUNT, NO_WINDOW, Options, Plan, SparseCall
from .._ops import attention, dispatch, into, recording
from .._ops.recording import Measurement, Place
from .model_settings import ModelSettings
from .prompt_tokens import PromptTokens

_MOST_PASSES = 4  # of one step that keep plans. A host whose step is stuck would fill the memory.


@dataclass
class _Call:
    inputs: list[Tensor]  # q, k and v
    mask: Tensor | None
    options: Options
    plan: Plan

    def measured(self) -> Measurement:
        q, k, v = self.inputs
        return Measurement.of(self.plan, q, k, v, self.mask, self.options)

    def sparse_plan(self) -> Plan:
        """A recipe that loses to SDPA when dense may win with the blocks that it leaves out."""
        q, k, v = self.inputs
        return dispatch.regular_route(q, k, v, self.mask, self.options, SparseCall()).plan

    def keywords(self) -> dict[str, Any]:
        return {
            "is_causal": self.options.is_causal,
            "sm_scale": self.options.scale,
            "attn_mask": self.mask,
            "precision": self.plan.precision,
        }


class Schedule:
    """Runs one model's attention under the settings of `enable`, which it takes by keyword.

    A host calls `begin` before each pass of a denoiser, and `attention` for each call. Without
    `begin` there are no steps: each long call may be sparse, and no plan is kept.
    """

    def __init__(self, **keywords: Any) -> None:
        self.settings = ModelSettings.checked(**keywords)
        self._longest = 0  # self-attention of this run
        self.reset()

    def reset(self) -> None:
        """End a run, and free its plans."""
        self._warn_if_short()
        self._step: int | None = None
        self._steps = 0
        self._branch: Hashable = None
        self._prompts = PromptTokens()
        self._plans: dict[Hashable, tuple[int, SparsePlan | None]] = {}  # and the step of each
        self._uses: Counter[Hashable] = Counter()  # in this step
        self._passes = 0  # likewise
        self._longest = 0

    @property
    def is_sparse_step(self) -> bool:
        return self._is_sparse_at(self._step)

    def begin(
        self,
        step: int,
        steps: int,
        *,
        branch: Hashable = None,
        prompt_lengths: Iterable[int] = (),
        shards: int = 1,
    ) -> None:
        """Start one pass of the model. A step before the last one starts a new run.

        Args:
            step, steps: the pass belongs to this denoising step, counted from 0, of so many.
            branch: names the guidance branch. Passes of one name are told apart by their order.
            prompt_lengths: the lengths of the text and other prompts that the model was given.
            shards: the number of parts, each with its own text, that a sequence is joined from.
        """
        if not (checks.is_integer(step) and checks.is_integer(steps) and 0 <= step < steps):
            raise ValueError(f"begin needs integers with 0 <= step < steps; got {step}, {steps}")
        shards = checks.at_least(1, "shards", shards)
        if steps != self._steps or step < (self._step or 0):
            self.reset()
            self._steps = steps
            if self.settings.sparse and not any(map(self._is_sparse_at, range(steps))):
                warn_of(f"none of the {steps} steps is within {self.settings.sparse_steps}")
        self._warn_if_short()
        if step != self._step:
            self._uses.clear()
            self._passes = 0
            self._plans = {x: y for x, y in self._plans.items() if self._serves(y[0], step)}
        self._step, self._branch, self._passes = step, branch, self._passes + 1
        self._prompts.describe(prompt_lengths, shards)

    def attention(
        self,
        inputs: list[Tensor],
        layer: int | None,
        *,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        sm_scale: float | None = None,
        return_lse: bool = False,
        exact: bool = False,
        exact_tokens: Sequence[tuple[int, int]] = (),
        consume: bool = False,
        fallback: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> Any:
        """`sageattn` on the HND tensors `inputs` = [q, k, v], for this layer of the current pass.

        Args:
            exact: the model asks for this call not to be quantized.
            exact_tokens: the (start, stop) ranges of text and audio, if the host knows them.
            consume: let a long dense call empty `inputs` before it allocates its output.
            fallback: the host's own attention of q, k and v, for the calls that go to SDPA.
        """
        options = checks.options("HND", is_causal, sm_scale, return_lse, NO_WINDOW, "auto", "int8")
        if fallback and return_lse:
            raise TypeError("a fallback returns no log-sum-exp; leave out one of them")
        why_exact = "the model asks for it" if exact else self.settings.why_exact(layer)
        call = self._planned(inputs, attn_mask, options, bool(why_exact))
        is_long = self._is_long(*call.inputs[:2])
        why_dense = self._why_dense(layer, is_long)
        wants_sparse = self.settings.sparse and not why_dense and not why_exact
        sparse_plan = call.sparse_plan() if wants_sparse else None
        if sparse_plan and not sparse_plan.qk_dtype:
            warn_of(f"only quantized calls can be sparse, and {sparse_plan.reason}")

        reason = why_dense if call.plan.qk_dtype else why_exact
        with recording.at(Place(self._step, layer, reason)):
            if sparse_plan and sparse_plan.qk_dtype:
                with contextlib.suppress(torch.OutOfMemoryError):  # a dense call needs less
                    return self._sparsely(replace(call, plan=sparse_plan), layer, exact_tokens)
            if fallback and call.plan.backend == "sdpa":
                with call.measured():
                    return fallback(*call.inputs)
            # Rounds of heads have a lower peak than quantizing all of q, k and v beside them.
            if consume and is_long and call.plan.qk_dtype and not call.plan.round_heads:
                inputs.clear()
                return _in_two_calls(call)
            return _in_one_call(call)

    def _planned(
        self, inputs: list[Tensor], mask: Tensor | None, options: Options, is_exact: bool
    ) -> _Call:
        q, k, v = inputs
        q, k, v, mask = checks.inputs(q, k, v, mask)
        if not q.dim() == k.dim() == v.dim() == 4:
            raise ValueError(f"q, k and v must be 4-D; got {q.shape}, {k.shape} and {v.shape}")
        q, k, v = checks.regular(q, k, v, mask, "HND")
        options = self.settings.applied(options, is_exact, q)
        return _Call([q, k, v], mask, options, attention.explain(q, k, v, mask, "HND", options))

    def _is_long(self, q: Tensor, k: Tensor) -> bool:
        """Whether it is long self-attention. What it shows of the model is noted.

        A stream's keys include its past, so it may have as few as half of `min_tokens` queries.
        """
        queries, keys, least = q.shape[2], k.shape[2], self.settings.min_tokens
        is_long = least <= keys and least / 2 <= queries <= keys
        if is_long or queries == keys:
            self._longest = max(self._longest, keys)
        else:
            self._prompts.note_cross_attention(keys)
        return is_long

    def _warn_if_short(self) -> None:
        if self.settings.sparse and 0 < self._longest < self.settings.min_tokens:
            warn_of(f"self-attention has {self._longest} tokens, which is below min_tokens")

    def _why_dense(self, layer: int | None, is_long: bool) -> str | None:
        """None also if no call is to be sparse."""
        if not self.settings.sparse:
            return None
        if not is_long:
            return f"it is not self-attention of at least {self.settings.min_tokens} tokens"
        if not self.is_sparse_step:
            return "its step is kept dense"
        return "its layer is kept dense" if layer in self.settings.dense_layers else None

    def _sparsely(self, call: _Call, layer: int | None, known: Sequence[tuple[int, int]]) -> Any:
        (q, k, v), mask = call.inputs, call.mask
        checked_ends("exact_tokens", known, MAX_COUNT)  # a pass may have calls of several lengths
        exact_queries, exact_keys = (self._prompts.ranges(x.shape[2], known) for x in (q, k))
        has_rows = mask is not None and masks.has_rows(mask.shape, mask.stride())
        # All that a plan depends on, but for the values of q, k and v.
        kind = self._branch, layer, q.shape, k.shape, q.device, tuple(exact_keys)
        key = kind, self._uses[kind], has_rows or call.options.is_causal
        self._uses[kind] += 1
        step = self._step or 0
        made, plan = self._plans.pop(key, (step, None))
        keeps = 0 < self._passes <= _MOST_PASSES and self._serves(made, step + 1)
        choices = {"exact_queries": exact_queries, "exact_keys": exact_keys, **self.settings.rule}

        count = sum(stop - start for start, stop in exact_keys)
        reason = f"{'a new' if plan is None else 'a reused'} plan, and {count} exact tokens"
        call.plan = replace(call.plan, is_sparse=True, reason=reason)
        with call.measured() as measured:
            results = sparse_sageattn(
                q,
                k,
                v,
                plan=plan,
                return_lse=call.options.with_lse,
                return_density=measured.is_on,
                return_plan=keeps,
                **call.keywords(),
                **(choices if plan is None else {}),
            )
            out, *others = results if isinstance(results, tuple) else (results,)
            if keeps:
                self._plans[key] = made, others.pop()
            measured.out, measured.density = out, others.pop() if measured.is_on else None
        return (out, *others) if others else out

    def _is_sparse_at(self, step: int | None) -> bool:
        start, end = self.settings.sparse_steps
        return bool(self.settings.sparse) and (step is None or start <= step / self._steps < end)

    def _serves(self, made: int, step: int) -> bool:
        """Whether a plan from the step `made` is of use at this one."""
        return step - made < self.settings.plan_steps and self._is_sparse_at(step)


def _in_one_call(call: _Call) -> Any:
    q, k, v = call.inputs
    return into.run(None, q, k, v, call.mask, "HND", call.options)


def _in_two_calls(call: _Call) -> Any:
    with call.measured() as measured:
        with contextlib.suppress(torch.OutOfMemoryError):  # one call can run a head at a time
            quantized = quantize(call.inputs[0], call.inputs[1], call.inputs[2], **call.keywords())
            call.inputs.clear()
        with_lse = call.options.with_lse
        result: Any = _in_one_call(call) if call.inputs else attend(quantized, return_lse=with_lse)
        measured.out = result[0] if with_lse else result
    return result


def warn_of(reason: str) -> None:
    warnings.warn(f"sageattn's `sparse` has no effect: {reason}", stacklevel=2)
