"""The checks of the two compatibility packages: whose each one is, and whether it runs."""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch

from .._core.recipes import Recipe
from .check_decoding import Outcome
from .check_patterns import chessboard, judge
from .shapes import Shape

_MARK = "+sageattn"  # ends the version of each of ours


def try_sageattention(recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    inputs = shape.inputs(device, dtype)
    out = importlib.import_module("sageattention").sageattn(*inputs, **recipe.keywords)
    return judge(out, inputs, None, recipe)


def try_spas_sage_attn(recipe: Recipe, shape: Shape, dtype: torch.dtype, device: str) -> Outcome:
    """It cannot be told a recipe, so a call this short has a block mask on unquantized inputs."""
    importlib.import_module("spas_sage_attn._qattn")  # which needs our sageattention
    attend = importlib.import_module("spas_sage_attn").block_sparse_sage2_attn_cuda
    inputs, (blocks, mask) = shape.inputs(device, dtype), chessboard(shape)
    passed, backend, details = judge(attend(*inputs, blocks.to(device)), inputs, mask, recipe)
    return passed, "sdpa" if backend == "reference" else backend, details


CHECKS: dict[str, Callable[..., Outcome]] = {
    "sageattention": try_sageattention,
    "spas_sage_attn": try_spas_sage_attn,
}


def is_ours(name: str) -> bool:
    """By its files, which are not imported, since a stranger's could crash the check."""
    source = _source_of(name)
    return source is not None and _MARK.encode() in source.read_bytes()


def absence(name: str) -> str | None:
    if _source_of(name):
        return None
    return f"{name} is not installed. Programs that import it need our {name}-*.whl."


def conflict(name: str) -> str | None:
    """What is wrong and what to do, if programs would find another project's files or version."""
    source, records = _source_of(name), importlib.metadata.distributions(name=name)
    others = [record.version for record in records if not record.version.endswith(_MARK)]
    if source and not is_ours(name):
        fault = f"Another {name} is installed, in {source.parent}. Programs that import it do not "
        fault += "use sageattn."
    elif source and others:
        fault = f"Our {name} is mixed with version {others[0]} of another, so programs that look "
        fault += "up its version may refuse it."
    else:
        return None
    return (
        f"{fault} To use ours, run `python -m pip uninstall {name}` until pip finds none, delete "
        f"any folder that is left, and install our {name}-*.whl."
    )


def _source_of(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin) if spec and spec.origin else None
