"""What a program computes with. It can hold nothing but a `Value`, which is what keeps Python out of its reach."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeGuard, TypeVar

from uzaleat.errors import UzaleatError
from uzaleat.graph import Axis, Tensor
from uzaleat.gutr import limits, syntax
from uzaleat.gutr.diagnostics import choices, quoted
from uzaleat.gutr.source import Place

_Kind = TypeVar("_Kind")


class Record:
    def __init__(self, fields: "dict[str, Value]", places: dict[str, Place] | None = None) -> None:
        self.fields = fields
        self.places = places or {}  # where each field was set, for the host to point at one that it refuses

    def read(self, name: str) -> "Value":
        if name not in self.fields:
            raise UzaleatError(f"this record has no field {quoted(name)}{choices(name, self.fields)}")
        return self.fields[name]


class Scope:
    """The variables of one call, or of the top level. Braces make no scope."""

    def __init__(self, names: "dict[str, Value]", parent: "Scope | None" = None) -> None:
        self.names = names
        self.parent = parent

    def outwards(self) -> "Iterator[Scope]":
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent


class Closure:
    def __init__(self, definition: syntax.Function, scope: Scope) -> None:
        self.name = definition.name
        self.definition = definition
        self.scope = scope


class Builtin:
    """A Python function, which a program calls by the function's own signature, or by that of `like`.

    A foreign one knows nothing of GUTR, so it is handed copies of lists, and closures as Python callables.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], foreign: bool = False, like: Callable[..., Any] | None = None
    ) -> None:
        self.name = name
        self.function = function
        self.foreign = foreign
        self.like = like or function


Value: TypeAlias = bool | int | float | str | list["Value"] | Record | Closure | Builtin | Tensor | Axis | None


def is_int(value: object) -> TypeGuard[int]:
    return type(value) is int  # to Python a bool is an int too


def is_number(value: object) -> TypeGuard[int | float]:
    return type(value) in (int, float)


def in_range(number: int | float) -> int | float:
    if is_int(number) and not -limits.INTEGER <= number < limits.INTEGER:
        raise UzaleatError("the result is too large for an int, which has 64 bits. Compute it with floats")
    if not math.isfinite(number):
        raise UzaleatError("the result is not a finite number")
    return number


def expect(value: Value, kind: type[_Kind], expectation: str) -> _Kind:
    if not isinstance(value, kind):
        raise UzaleatError(f"{expectation}, not {describe(value)}")
    return value


def describe(value: Value) -> str:
    """A value's kind, for a message."""
    match value:
        case None:
            return "nil"
        case bool():
            return str(value).lower()
        case int() | float():
            return f"the {type(value).__name__} {value}"
        case str():
            return f'the string "{value}"' if len(value) <= 30 else "a string"
        case list():
            return f"a list of {len(value):,}"
        case Record():
            return "a record"
        case Tensor():
            return f"a tensor {list(value.shape)}"
        case Axis():
            return "the number of tokens (which is not known until the model runs)"
    return "a function"


def show(value: Value, budget: limits.Budget, show_tensor: Callable[[Tensor], str], depth: int = 0) -> str:
    """A value as `print` and `string` write it."""
    budget.visit(depth)
    match value:
        case None:
            text = "nil"
        case bool():
            text = str(value).lower()
        case str():
            text = json.dumps(value, ensure_ascii=False) if depth else value
        case list():
            text = f"[{', '.join([show(item, budget, show_tensor, depth + 1) for item in value])}]"
        case Record():
            fields = [f"{name} = {show(item, budget, show_tensor, depth + 1)};" for name, item in value.fields.items()]
            text = " ".join(["sect {", *fields, "}"])
        case Closure() | Builtin():
            text = "<fn>" if value.name == "fn" else f"<fn {value.name}>"
        case Tensor():
            text = show_tensor(value)
        case _:
            text = str(value)
    budget.allocate(len(text))
    return text
