"""Numbering the layers of a model by the names of its attention modules."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

_BLOCK = re.compile(r"(.*\.\d+)(\.|$)")  # up to the last index, as in "blocks.3" of "blocks.3.attn"


def attention_modules(
    model: Module, attends: Callable[[Module], bool]
) -> Iterator[tuple[Module, str | None]]:
    """Each with the name of its block. Refiners of the prompt or the noise count as no block."""
    for name, module in model.named_modules():
        if attends(module):
            block = _BLOCK.match(name.replace("._orig_mod", ""))
            yield module, block[1] if block and "refiner" not in name else None


def layer_names(model: Module, attends: Callable[[Module], bool]) -> list[str]:
    return list(dict.fromkeys(block for _, block in attention_modules(model, attends) if block))


def numbered(model: Module, attends: Callable[[Module], bool]) -> list[tuple[Any, int | None]]:
    names = layer_names(model, attends)
    modules = attention_modules(model, attends)
    return [(module, names.index(block) if block else None) for module, block in modules]
