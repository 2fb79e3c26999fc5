"""All that the `sageattention` and `spas_sage_attn` packages use beyond the public names."""

from typing import Any

import torch
from torch import Tensor

from .._api.keywords import for_dense
from .._backends.native import library
from .._core import checks, settings
from .._core.checks import check_dense, choice, finite_number, probability, regular
from .._core.shapes import swapped
from .._core.types import scale_of
from .._ops import into

__all__ = [
    "architecture_of",
    "check_dense",
    "choice",
    "finite_number",
    "probability",
    "regular",
    "scale_of",
    "swapped",
    "with_fp16_values",
]


def architecture_of(device: torch.device) -> str:
    return library.hardware_of(device).name


def with_fp16_values(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    tensor_layout: str,
    is_causal: bool,
    scale: float | None,
    return_lse: bool,
    /,
    window_size: tuple[int, int] | None = None,
    out: Tensor | None = None,
    **keywords: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """`auto` with "accurate" for its recipe. precision="accurate" would refuse to fall back."""
    recipe = "exact" if settings.unchecked_precision() == "exact" else "accurate"
    options = checks.options(
        tensor_layout, is_causal, scale, return_lse, window_size, "auto", "int8"
    )._replace(auto_precision=recipe)
    q, k, v, mask = checks.inputs(q, k, v, mask)
    options = for_dense(q, k, v, tensor_layout, options, keywords)
    return into.run(out, q, k, v, mask, tensor_layout, options)
