"""Enters a function in the table that models call, behind a check of its arguments."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from uzaleat.graph.origin import GraphError
from uzaleat.graph.shapes import Axis
from uzaleat.graph.tensor import FUNCTIONS, Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_KINDS: dict[Any, tuple[str, Callable[[object], bool]]] = {
    Tensor: ("a tensor", lambda value: isinstance(value, Tensor)),
    Axis: ("the tokens", lambda value: isinstance(value, Axis)),
    float: ("a number", lambda value: isinstance(value, Real)),
    int: ("a whole number", lambda value: isinstance(value, Integral) and not isinstance(value, bool)),
    bool: ("true or false", lambda value: isinstance(value, bool)),
    Callable[..., object]: ("a function", callable),
    str: ("a string", lambda value: isinstance(value, str)),
    types.NoneType: ("nil", lambda value: value is None),
    object: ("anything", lambda value: True),
}


def _fits(value: object, kind: Any) -> bool:
    if known := _KINDS.get(kind):
        return known[1](value)
    if typing.get_origin(kind) is Sequence:
        return isinstance(value, list | tuple) and all(_fits(item, *typing.get_args(kind)) for item in value)
    return any(_fits(value, option) for option in typing.get_args(kind))


def _describe_kind(kind: Any) -> str:
    if kind in _KINDS:
        return _KINDS[kind][0]
    if typing.get_origin(kind) is Sequence:
        return f"a list in which each item is {_describe_kind(*typing.get_args(kind))}"
    return " or ".join(_describe_kind(option) for option in typing.get_args(kind) if option is not types.NoneType)


def _describe_value(value: object, depth: int = 0) -> str:
    if isinstance(value, list | tuple):
        items = [] if depth else [_describe_value(item, 1) for item in value[:6]]
        return f"[{', '.join(items + ['...'] * (len(items) < len(value)))}]"
    if isinstance(value, Tensor | Axis | Real | str):
        return repr(value)[:60]
    if hasattr(value, "shape"):
        return f"an array of {type(value).__module__}; pass it through `tensor`"
    return "nil" if value is None else f"a {type(value).__name__.lower()}"


def _plain(value: object) -> object:
    """NumPy's numbers as Python's, which is how shapes tell a length from a symbolic axis."""
    if isinstance(value, list | tuple):
        return [item.item() if isinstance(item, np.number) else item for item in value]
    return value.item() if isinstance(value, np.number) else value


def checked(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`function`, refusing the arguments that its annotations do not accept.

    Called with plain numbers, a function whose result is then a plain number returns it as one.
    """
    signature = inspect.signature(function)
    kinds = {parameter.name: parameter.annotation for parameter in signature.parameters.values()}
    required = {parameter.name for parameter in signature.parameters.values() if parameter.default is parameter.empty}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(kinds, args, strict=False)) | kwargs
        if len(arguments) < len(args) + len(kwargs) or not required <= arguments.keys() <= kinds.keys():
            signature.bind(*args, **kwargs)  # slow, so it is asked only to say what is wrong
        for parameter, value in arguments.items():
            kind = kinds[parameter]
            if not _fits(value, kind):
                raise GraphError(f"{name}: `{parameter}` must be {_describe_kind(kind)}, not {_describe_value(value)}")
            if kind is not object:
                arguments[parameter] = _plain(value)
        result = function(**arguments)
        if isinstance(result, Tensor) and not any(isinstance(value, Tensor) for value in arguments.values()):
            return getattr(result.node.op, "number", result)
        return result

    call.__name__ = name
    return call


def public(function: Function) -> Function:
    """Enters `function`, `checked`, under its name, less a trailing underscore."""
    name = function.__name__.rstrip("_")
    FUNCTIONS[name] = checked(function, name)
    return function
