"""Showing a call of the stand-in to torch function modes and tensor subclasses, once each.

Such a hook knows SDPA by identity. Under the patch that is torch's function for a hook that looked
it up earlier, and the stand-in for one that looks it up later. A call can carry only one of them,
and a second call would make a hook that goes by name act twice. So each hook gets the function that
its own code refers to, and torch's if it refers to neither.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from ._sdpa import torch_sdpa

Function = Callable[..., Any]

SDPA_FUNCTIONS: list[Function] = [torch_sdpa]  # and then each stand-in
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType)
_TABLE_TYPES = (dict, list, tuple, set, frozenset)
_DEPTH = 4  # enough for a method, its helper, a table and the table's entry


def are_active(arguments: tuple[Any, ...]) -> bool:
    return _has_mode() or (torch._C._is_torch_function_enabled() and has_torch_function(arguments))


def dispatch(stand_in: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give the call to the first hook. If that passes it on, it comes back to the stand-in."""
    arguments = (*args, *kwargs.values())
    types = tuple({type(x): None for x in arguments if _is_hooked_subclass(type(x))})
    if not _has_mode():
        index = max([0, *(_index_known_to(each, {}) for each in types)])
        if index == 0:
            return torch_sdpa(*args, **kwargs)
        return handle_torch_function(SDPA_FUNCTIONS[index], arguments, *args, **kwargs)

    mode = torch._C._pop_torch_function_stack()
    try:
        if isinstance(mode, _Relay):
            return stand_in(*args, **kwargs)
        if index := _index_known_to(type(mode), _attributes_of(mode)):
            return mode.__torch_function__(SDPA_FUNCTIONS[index], types, args, kwargs)
        with _Relay(stand_in):
            return mode.__torch_function__(torch_sdpa, types, args, kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


class _Relay(TorchFunctionMode):
    """Lies under a mode that was shown torch's function, and takes back what that passes on."""

    def __init__(self, stand_in: Function) -> None:
        super().__init__()
        self.stand_in = stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.stand_in if func is torch_sdpa else func)(*args, **(kwargs or {}))


def _has_mode() -> bool:
    return (
        torch._C._len_torch_function_stack() > 0 and not torch._C._is_torch_function_all_disabled()
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hooked_subclass(cls: type) -> bool:
    disabled = torch._C._disabled_torch_function_impl
    return cls is not torch.Tensor and getattr(cls, "__torch_function__", disabled) is not disabled


def _attributes_of(mode: TorchFunctionMode) -> dict[str, Any]:
    """torch.compile can hand only constants to the search, so it gets only the functions."""
    if not torch.compiler.is_dynamo_compiling():
        return vars(mode)
    return {
        name: [x for x in value if isinstance(x, _FUNCTION_TYPES)]
        if isinstance(value, _TABLE_TYPES)
        else value
        for name, value in mode.__dict__.items()
        if isinstance(value, _FUNCTION_TYPES + _TABLE_TYPES)
    }


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _index_known_to(hook: type, attributes: dict[str, Any]) -> int:
    """In SDPA_FUNCTIONS. The first that the code names counts, as a test precedes its action."""

    def reachable(x: Any, depth: int) -> Iterator[Any]:
        yield x
        if isinstance(x, (MethodType, classmethod, staticmethod)):
            x = x.__func__
        if depth and isinstance(x, (FunctionType, *_TABLE_TYPES)):
            for each in _loaded_by(x, hook, attributes) if isinstance(x, FunctionType) else [*x]:
                yield from reachable(each, depth - 1)

    indices = {id(function): index for index, function in enumerate(SDPA_FUNCTIONS)}
    methods = [vars(base).get("__torch_function__") for base in hook.__mro__]
    return next((indices[id(x)] for x in reachable(methods, _DEPTH + 1) if id(x) in indices), 0)


def _loaded_by(function: FunctionType, hook: type, attributes: dict[str, Any]) -> Iterator[Any]:
    """The value of each dotted name in a function, with the hook for `self`, `cls` or any local."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for first, *names in _dotted_names(code):
        if first in cells:
            value = getattr(cells[first], "cell_contents", None)
        elif first not in code.co_varnames + code.co_cellvars:
            value = function.__globals__.get(first)
        elif names and names[0] in attributes:
            value = attributes[names.pop(0)]
        else:
            value = hook
        for name in names:
            value = inspect.getattr_static(value, name, None)
        yield value


@functools.cache
def _dotted_names(code: CodeType) -> list[list[str]]:
    names: list[list[str]] = []
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and names:
            names[-1].append(name)
        elif instruction.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            names.append([name[-1] if isinstance(name, tuple) else name])  # some load two
    return names
