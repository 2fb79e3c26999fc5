"""The checks of calls in which a query sees only some keys: masked, packed and sparse."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import explain, reference, sageattn, sageattn_varlen, sparse_sageattn
from .._core.recipes import Recipe
from . import measure
from .check_decoding import Outcome
from .shapes import Shape

SHAPE = Shape(1, 2, 700, 900, 128)
_CLUSTERED_SHAPE = Shape(1, 2, 768, 1024, 128)  # each half fills whole blocks in every kernel
_BLOCK = 128


def try_mask(recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    return _under(_gaussian(shape.queries, shape.keys) > 0, recipe, shape, dtype, device)


def try_bias(recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    """One for each key, with padding at the end."""
    bias = _gaussian(1, shape.keys).to(dtype) / 2
    bias[:, -shape.keys // 4 :] = torch.finfo(dtype).min
    return _under(bias, recipe, shape, dtype, device)


def try_packed(recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    """Three sequences of unequal lengths."""
    inputs = shape.inputs(device, dtype)
    cuts = [[0, length // 7, length // 2, length] for length in (shape.queries, shape.keys)]
    mask = torch.zeros(shape.queries, shape.keys, dtype=torch.bool)
    for rows, columns in zip(*map(itertools.pairwise, cuts), strict=True):
        mask[slice(*rows), slice(*columns)] = True
    q, k, v = (x[0].transpose(0, 1) for x in inputs)
    of_queries, of_keys = torch.tensor(cuts, dtype=torch.int32, device=device)
    options: dict[str, Any] = recipe.keywords
    out: Any = sageattn_varlen(q, k, v, of_queries, of_keys, None, None, **options)
    return judge(out.transpose(0, 1), inputs, mask, recipe)


def try_blocks(recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    inputs, (blocks, mask) = shape.inputs(device, dtype), chessboard(shape)
    options: dict[str, Any] = recipe.keywords
    out = sparse_sageattn(*inputs, block_mask=blocks.to(device), **options)
    return judge(out, inputs, mask, recipe)


def try_sparse(recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    """Even tokens attend to even ones, and odd to odd. Once regrouped, half the blocks suffice."""
    q, k, v = shape.inputs(device, dtype)
    for x in (q, k):
        x *= 0.7  # so that the rows end up no longer than Gaussian ones
        x[:, :, 0::2] += 0.5
        x[:, :, 1::2] -= 0.5
    options: dict[str, Any] = {"topk": 0.5, "regroup": True, **recipe.keywords}
    out, densities = sparse_sageattn(q, k, v, return_density=True, **options)
    passed, backend, details = judge(out, (q, k, v), None, recipe)
    density = float(densities.max())
    return passed and density == 0.5, backend, f"{details}  density {density:.2f}"


CHECKS: dict[str, tuple[Shape, Callable[..., Outcome]]] = {
    "mask": (SHAPE, try_mask),
    "bias": (SHAPE, try_bias),
    "packed": (SHAPE, try_packed),
    "blocks": (SHAPE, try_blocks),
    "sparse": (_CLUSTERED_SHAPE, try_sparse),
}


def chessboard(shape: Shape) -> tuple[Tensor, Tensor]:
    """A block mask, and the same with an entry for each query and key."""
    rows, columns = (torch.arange(length) // _BLOCK for length in (shape.queries, shape.keys))
    mask = (rows[:, None] + columns) % 2 == 0
    return mask[::_BLOCK, ::_BLOCK], mask


def judge(
    out: Tensor, inputs: tuple[Tensor, Tensor, Tensor], mask: Tensor | None, recipe: Recipe
) -> Outcome:
    """Compares the output of a call that named its recipe with exact attention on the CPU."""
    q, k, v = (x.cpu().float() for x in inputs)
    error = measure.error(out.cpu(), reference.exact(q, k, v, attn_mask=mask)[0])
    options: dict[str, Any] = recipe.keywords
    return (
        error.relative_l1 <= math.sqrt(2 - 2 * recipe.lowest_cosine),  # a cosine ignores size
        explain(*inputs, **options).backend,
        f"cosine {error.cosine:.6f}  relative L1 {error.relative_l1:.2%}",
    )


def _under(mask: Tensor, recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    inputs = shape.inputs(device, dtype)
    options: dict[str, Any] = recipe.keywords
    out: Any = sageattn(*inputs, attn_mask=mask.to(device), **options)
    return judge(out, inputs, mask, recipe)


def _gaussian(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
