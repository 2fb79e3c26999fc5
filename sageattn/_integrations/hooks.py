"""Showing a call of the stand-in to torch function modes and tensor subclasses, once each.

Such a hook knows SDPA by identity. Under the patch that is torch's function for a hook that looked
it up earlier, and the stand-in for one that looks it up later. A call can carry only one of them,
and a second call would make a hook that goes by name act twice. So each hook gets the function that
its own code refers to, and torch's if it refers to neither.
"""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, has_torch_function

from .._core import torch_private
from . import references

Function = Callable[..., Any]

SDPA_FUNCTIONS: list[Function] = [torch_private.sdpa]  # and then each stand-in
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType)


def are_active(arguments: tuple[Any, ...]) -> bool:
    return torch_private.has_function_mode() or (
        torch_private.are_subclass_hooks_enabled() and has_torch_function(arguments)
    )


def dispatch(stand_in: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give the call to the first hook. If that passes it on, it comes back to the stand-in."""
    arguments = (*args, *kwargs.values())
    if not torch_private.has_function_mode():
        return _dispatch_to_subclasses(_subclasses_in(arguments), args, kwargs)

    mode = torch_private.pop_function_mode()
    try:
        if isinstance(mode, (_Relay, torch_private.DefaultDeviceMode)):  # neither acts on SDPA
            return stand_in(*args, **kwargs)
        types = _subclasses_in(arguments)
        if index := _index_known_to(type(mode), _attributes_of(mode)):
            return mode.__torch_function__(SDPA_FUNCTIONS[index], types, args, kwargs)
        with _Relay(stand_in):
            return mode.__torch_function__(torch_private.sdpa, types, args, kwargs)
    finally:
        torch_private.push_function_mode(mode)


def _dispatch_to_subclasses(types: tuple[type, ...], args: Any, kwargs: dict[str, Any]) -> Any:
    """As torch.overrides.handle_torch_function, which torch 2.10 cannot compile."""
    if index := max([0, *(_index_known_to(each, {}) for each in types)]):
        for each in types:
            if any(other is not each and issubclass(other, each) for other in types):
                continue  # the derived class speaks for both
            result = each.__torch_function__(SDPA_FUNCTIONS[index], types, args, kwargs)  # type: ignore[attr-defined]
            if result is not NotImplemented:
                return result
    return torch_private.sdpa(*args, **kwargs)


class _Relay(TorchFunctionMode):
    """Lies under a mode that was shown torch's function, and takes back what that passes on."""

    def __init__(self, stand_in: Function) -> None:
        super().__init__()
        self.stand_in = stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.stand_in if func is torch_private.sdpa else func)(*args, **(kwargs or {}))


def _subclasses_in(arguments: tuple[Any, ...]) -> tuple[type, ...]:
    return tuple({type(x): None for x in arguments if _is_hooked_subclass(type(x))})


def _attributes_of(mode: TorchFunctionMode) -> dict[str, Any]:
    """torch.compile can hand only constants to the search, so it gets only the functions."""
    if not torch.compiler.is_dynamo_compiling():
        return vars(mode)
    attributes: dict[str, Any] = {}
    for name in _attribute_names(type(mode)):
        value = getattr(mode, name, None)
        if isinstance(value, _FUNCTION_TYPES):
            attributes[name] = value
        elif isinstance(value, references.TABLE_TYPES):
            attributes[name] = [x for x in value if isinstance(x, _FUNCTION_TYPES)]
    return attributes


# torch.compile runs these three while it traces, and keeps their results.


@torch_private.assume_constant_result
def _is_hooked_subclass(cls: type) -> bool:
    disabled = torch_private.DISABLED_FUNCTION_HOOK
    return cls is not torch.Tensor and getattr(cls, "__torch_function__", disabled) is not disabled


@torch_private.assume_constant_result
def _attribute_names(cls: type) -> tuple[str, ...]:
    return references.attribute_names(cls)


@torch_private.assume_constant_result
def _index_known_to(hook: type, attributes: dict[str, Any]) -> int:
    """In SDPA_FUNCTIONS. The first that the code names counts, as a test precedes its action."""
    indices = {id(function): index for index, function in enumerate(SDPA_FUNCTIONS)}
    found = references.of_method(hook, attributes, "__torch_function__")
    return next((indices[id(x)] for x in found if id(x) in indices), 0)
