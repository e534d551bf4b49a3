"""The functions that every program can call: those of the op table, and the language's own."""

import json
from collections.abc import Callable

from uzaleat.errors import UzaleatError
from uzaleat.graph import FUNCTIONS
from uzaleat.gutr import limits, operators
from uzaleat.gutr.interpreter import Interpreter
from uzaleat.gutr.learning import Learning
from uzaleat.gutr.numerics import Numerics
from uzaleat.gutr.source import printable
from uzaleat.gutr.values import Builtin, Record, Value, expect, show
from uzaleat.gutr.weights import Weights

_Values = list[Value]  # within `_Core`, `list` is a method


def builtins(interpreter: Interpreter, weights: Weights, output: Callable[[str], None]) -> dict[str, Value]:
    """All but the few that top_level.py binds to each file."""
    table: dict[str, Value] = {name: Builtin(name, function, foreign=True) for name, function in FUNCTIONS.items()}
    for group in (
        _Core(interpreter, output),
        Numerics(interpreter, weights.workspace),
        Learning(interpreter.tensors, weights),
    ):
        table |= {name: Builtin(name, getattr(group, name)) for name in vars(type(group)) if not name.startswith("_")}
    return table


class _Core:
    """Each public method is the builtin of its name."""

    def __init__(self, interpreter: Interpreter, output: Callable[[str], None]) -> None:
        self._interpreter = interpreter
        self._budget = interpreter.budget
        self._output = output

    def print(self, *values: Value) -> None:
        self._budget.spend(limits.STEPS_PER_PRINT)
        self._output(printable(" ".join([self.string(value) for value in values])))

    def string(self, value: Value) -> str:
        return show(value, self._budget, self._interpreter.tensors.show)

    def list(self, *items: Value) -> _Values:
        return [*items]

    def append(self, items: Value, item: Value) -> _Values:
        grown = expect(items, list, "`append` needs a list")
        limits.check_length(len(grown) + 1)
        grown.append(item)
        return grown

    def list_len(self, items: Value) -> int:
        return len(items if isinstance(items, str) else expect(items, list, "`list_len` needs a list or a string"))

    def list_nth(self, items: Value, index: Value) -> Value:
        return operators.get_item(expect(items, list, "`list_nth` needs a list"), [index], self._budget)

    def slice(self, value: Value, start: Value, end: Value = None) -> Value:
        part = operators.get_item(value, [slice(start, end)], self._budget)
        self._interpreter.tensors.pay_for(part)
        return part

    def sect_get(self, record: Value, name: Value, default: Value = None) -> Value:
        fields = expect(record, Record, "`sect_get` needs a record").fields
        return fields.get(expect(name, str, "a field's name is a string"), default)

    def sect_keys(self, record: Value) -> _Values:
        fields = expect(record, Record, "`sect_keys` needs a record").fields
        self._budget.allocate(len(fields))
        return [*fields]

    def json_parse(self, text: Value) -> Value:
        document = expect(text, str, "`json_parse` needs a string")
        self._budget.spend(len(document))
        try:
            return self._interpreter.foreign.from_python(json.loads(document))
        except json.JSONDecodeError as error:
            raise UzaleatError(f"this is not JSON, at its character {error.pos + 1}: {error.msg}") from None
        except ValueError:  # Python's guard against numbers of thousands of digits
            raise UzaleatError("a number in this JSON is too large") from None

    def require(self, condition: Value, message: Value) -> None:
        if not self._interpreter.is_true(condition):
            raise UzaleatError(self.string(message))
