"""Calls Python functions that know nothing of GUTR, such as those of the op table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph import Axis, Tensor
from uzaleat.gutr.limits import ELEMENTS_PER_STEP, Budget
from uzaleat.gutr.values import Builtin, Closure, Record, Value, describe, in_range

Caller = Callable[[Closure | Builtin, list[Value]], Value]


class ForeignCalls:
    def __init__(self, budget: Budget, call_back: Caller) -> None:
        self._budget = budget
        self._call_back = call_back

    def call(self, builtin: Builtin, positional: list[Value], named: dict[str, Value]) -> Value:
        arguments = [self._to_python(value) for value in positional]
        keywords = {name: self._to_python(value) for name, value in named.items()}
        try:
            result = builtin.function(*arguments, **keywords)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
            # A function that misses a check of its arguments must still not show the user a traceback.
            given = ", ".join(describe(value) for value in [*positional, *named.values()])
            raise UzaleatError(f"`{builtin.name}` cannot be used on {given}") from None
        return self.from_python(result)

    def from_python(self, value: Any, depth: int = 0) -> Value:
        """The only way into a program for a Python object."""
        self._budget.visit(depth)
        match value:
            case np.generic():
                return self.from_python(value.item(), depth)
            case None | bool() | str() | Tensor() | Axis():
                return value
            case int() | float():
                return in_range(value)
            case list() | tuple():
                return [self.from_python(item, depth + 1) for item in value]
            case dict():
                return Record({name: self.from_python(item, depth + 1) for name, item in value.items()})
        raise UzaleatError(f"the result is a Python {type(value).__name__}, which GUTR has no value for")

    def _to_python(self, value: Value, depth: int = 0) -> Any:
        self._budget.visit(depth)
        match value:
            case str():
                self._budget.spend(len(value) // ELEMENTS_PER_STEP)
            case list():
                return [self._to_python(item, depth + 1) for item in value]
            case Record():
                return {name: self._to_python(item, depth + 1) for name, item in value.fields.items()}
            case Closure() | Builtin():
                return lambda *given: self._to_python(self._call_back(value, [self.from_python(x) for x in given]))
        return value
