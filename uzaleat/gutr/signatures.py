"""Checks a call's arguments against a function's parameters, in the same words for closures and builtins."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.gutr.diagnostics import choices, quoted
from uzaleat.gutr.values import Builtin, Closure
from uzaleat.options import counted


class _Signature(NamedTuple):
    names: list[str]
    optional: set[str]
    variadic: bool


def check_arguments(function: Closure | Builtin, count: int, named: Collection[str]) -> None:
    """Refuse a call with `count` positional arguments and these named ones, unless they fit."""
    signature = _of_closure(function) if isinstance(function, Closure) else _of_python(function.like)
    names = signature.names

    def refusal(problem: str) -> UzaleatError:
        shown = [f"{name} = ..." if name in signature.optional else name for name in names]
        return UzaleatError(f"`{function.name}({', '.join(shown)})` {problem}")

    if count > len(names) and not signature.variadic:
        most = "at most " if signature.optional else ""
        raise refusal(f"takes {most}{counted(len(names), 'argument')}, but got {count}")
    for name in named:
        if name not in names:
            raise UzaleatError(f"`{function.name}` has no parameter {quoted(name)}{choices(name, names)}")
        if name in names[:count]:
            raise refusal(f"got {quoted(name)} twice, by position and by name")
    for name in names[count:]:
        if name not in named and name not in signature.optional:
            raise refusal(f"is missing its argument {quoted(name)}")


def _of_closure(closure: Closure) -> _Signature:
    parameters = closure.definition.parameters
    optional = {parameter.name for parameter in parameters if parameter.default}
    return _Signature([parameter.name for parameter in parameters], optional, variadic=False)


def _of_python(function: Callable[..., Any]) -> _Signature:
    # Caching by a bound method would keep its whole interpreter alive.
    if inspect.ismethod(function):
        signature = _inspect(function.__func__)
        return signature._replace(names=signature.names[1:])
    return _inspect(function)


@functools.lru_cache(maxsize=512)
def _inspect(function: Callable[..., Any]) -> _Signature:
    parameters = inspect.signature(function).parameters.values()
    return _Signature(
        names=[each.name for each in parameters if each.kind is not each.VAR_POSITIONAL],
        optional={each.name for each in parameters if each.default is not each.empty},
        variadic=any(each.kind is each.VAR_POSITIONAL for each in parameters),
    )
