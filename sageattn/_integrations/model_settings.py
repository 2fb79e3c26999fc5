"""The settings of one model, which `enable` and the ComfyUI node share, and their errors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks, settings
from .._core.recipes import PRECISIONS
from .._core.sparsity import DEFAULT_MAX_ERROR
from .._core.types import Options

PLAN_STEPS = 4
SPARSE_STEPS = (0.2, 1.0)  # the early steps lay out the picture, and suffer most from sparsity
_HALF = (torch.float16, torch.bfloat16)


class ModelSettings(NamedTuple):
    precision: str | None  # None follows SAGEATTN_PRECISION
    sparse: bool | float
    max_error: float | None
    sparse_steps: tuple[float, float]
    dense_layers: frozenset[int]
    exact_layers: frozenset[int]
    plan_steps: int
    min_tokens: int

    @classmethod
    def checked(
        cls,
        *,
        precision: str | None = None,
        sparse: bool | float | None = None,
        max_error: float | None = None,
        sparse_steps: tuple[float, float] = SPARSE_STEPS,
        dense_layers: Iterable[int] = (),
        exact_layers: Iterable[int] = (),
        plan_steps: int = PLAN_STEPS,
        min_tokens: int = 8192,
    ) -> "ModelSettings":
        if max_error is not None:
            max_error = checks.probability("max_error", max_error)
            sparse = True if sparse is None else sparse
            if not sparse:
                raise ValueError("max_error is the budget of sparse calls; leave out sparse=False")
        level = settings.sparse_level(settings.spelled(sparse) or settings.sparse())
        if precision is not None:
            checks.choice("precision", precision, PRECISIONS)
        if precision == "exact" and sparse:
            raise ValueError('only quantized calls can be sparse; leave out precision="exact"')
        return cls(
            precision,
            bool(level) if level in (0, 1) else level,
            max_error,
            _checked_steps(sparse_steps),
            _checked_layers("dense_layers", dense_layers),
            _checked_layers("exact_layers", exact_layers),
            checks.at_least(1, "plan_steps", plan_steps),
            checks.at_least(1, "min_tokens", min_tokens),
        )

    @property
    def rule(self) -> dict[str, Any]:
        """The keywords of a sparse call. Left out, the budget would need regrouped tokens."""
        if self.sparse is not True:
            return {"topk": self.sparse, "max_error": self.max_error}
        budget = DEFAULT_MAX_ERROR if self.max_error is None else self.max_error
        return {"topk": None, "max_error": budget}

    def check_layers(self, count: int) -> None:
        """Raise ValueError if a layer is named that a model with so many does not have."""
        if missing := sorted(x for x in self.dense_layers | self.exact_layers if x >= count):
            raise ValueError(
                f"the model has {count} layers, counted from 0, so it has no layer {missing[0]}"
            )

    def why_exact(self, layer: int | None) -> str | None:
        if self.precision == "exact":
            return "the precision is 'exact'"
        return "its layer is kept exact" if layer in self.exact_layers else None

    def applied(self, options: Options, is_exact: bool, q: Tensor) -> Options:
        """The options of a dense call."""
        options = options._replace(auto_sparse=settings.DENSE)
        if is_exact:
            return options._replace(auto_precision="exact")
        # On the CPU "auto" never quantizes, so a recipe that was named would have no effect.
        if self.precision in ("fast", "accurate") and q.is_cpu and q.dtype in _HALF:
            return options._replace(precision=self.precision)
        return options._replace(auto_precision=self.precision)

    def __str__(self) -> str:
        rule = " and ".join(f"{name} {x}" for name, x in self.rule.items() if x is not None)
        sparsity = f"sparse with {rule}" if self.sparse else "dense"
        return f"precision {self.precision or settings.precision()}, {sparsity}"


def _checked_steps(steps: Any) -> tuple[float, float]:
    if not (isinstance(steps, (tuple, list)) and len(steps) == 2):
        raise TypeError(f"sparse_steps must be two fractions (start, end); got {steps!r}")
    start, end = (checks.probability("sparse_steps", each) for each in steps)
    if start >= end:
        raise ValueError(f"the sparse steps must start before they end; got {start} and {end}")
    return start, end


def _checked_layers(name: str, layers: object) -> frozenset[int]:
    if not isinstance(layers, Iterable) or isinstance(layers, str):
        raise TypeError(f"{name} must be a list of layers' numbers; got {layers!r}")
    return frozenset(checks.at_least(0, f"each of {name}", each) for each in layers)
