"""Finding what a hook's code could compare a function with, without running that code."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch.nn import functional

TABLE_TYPES = (dict, list, tuple, set, frozenset)
_HELPERS = 3  # how many calls deep the search goes
_LOOK_UPS = ("__contains__", "get", "values")  # a table that is only written to may log the calls
_SDPA = "scaled_dot_product_attention"


class _Instance(NamedTuple):
    """Stands for an object, which torch.compile may not have made yet."""

    cls: type
    attributes: dict[str, Any]


def of_method(cls: type, attributes: dict[str, Any], name: str) -> Iterator[Any]:
    """The values that an object's method and its helpers name, in the order of their code."""
    for base in cls.__mro__:
        yield from _reached_from(vars(base).get(name), _Instance(cls, attributes), _HELPERS)


def attribute_names(cls: type) -> tuple[str, ...]:
    """Those that the class's methods read from `self`, other than methods."""
    methods = [
        x for base in cls.__mro__ for x in vars(base).values() if isinstance(x, FunctionType)
    ]
    names = [(x.__code__, each) for x in methods for each in _dotted_names(x.__code__)]
    of_self = [each[1] for code, each in names if each[1:] and each[:1] == [*code.co_varnames[:1]]]
    return tuple({name: None for name in of_self if not callable(getattr(cls, name, None))})


def _reached_from(value: Any, owner: Any, depth: int) -> Iterator[Any]:
    """`owner` is what a function's `self` or `cls` stands for."""
    yield value
    if isinstance(value, MethodType):
        owner = value.__self__
    if isinstance(value, (MethodType, classmethod, staticmethod)):
        value = value.__func__
    function = value.fget if isinstance(value, property) else value
    if isinstance(function, FunctionType) and depth >= 0:
        for first, *names in _dotted_names(function.__code__):
            yield from _followed(_variable(function, first, owner), names, depth - 1)


def _followed(value: Any, names: list[str], depth: int) -> Iterator[Any]:
    owner = None
    for name in names:
        if isinstance(value, TABLE_TYPES) and name in _LOOK_UPS:
            yield from [*value, *(value.values() if isinstance(value, dict) else ())]
            return
        if name != "__contains__":
            owner, value = value, _attribute(value, name)
    if value is None and names[-1:] == [_SDPA] and "_nn" not in names:
        value = functional.scaled_dot_product_attention  # by a local import, or by getattr
    yield from _reached_from(value, owner, depth)


def _attribute(value: Any, name: str) -> Any:
    if isinstance(value, _Instance):
        return value.attributes.get(name, inspect.getattr_static(value.cls, name, None))
    return inspect.getattr_static(value, name, None)


def _variable(function: FunctionType, name: str, owner: Any) -> Any:
    code = function.__code__
    if name in code.co_freevars and function.__closure__:
        with contextlib.suppress(ValueError):  # the variable is not bound yet
            return function.__closure__[code.co_freevars.index(name)].cell_contents
    if name in code.co_varnames + code.co_cellvars + code.co_freevars:
        return owner if code.co_varnames[:1] == (name,) else None
    return function.__globals__.get(name)


@functools.cache
def _dotted_names(code: CodeType) -> list[list[str]]:
    """`func in a.b` gives ["func"] and ["a", "b", "__contains__"]."""
    names: list[list[str]] = [[""]]
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1].append(name)
        elif operation == "CONTAINS_OP":
            names[-1].append("__contains__")
        elif operation.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            names.append([name[-1] if isinstance(name, tuple) else name])  # some load two
        elif operation == "LOAD_CONST" and name == _SDPA:
            names.append(["", name])
    return names
