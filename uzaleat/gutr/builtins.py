"""The functions that every program can call: those of the op table, and the language's own."""

import json
from collections.abc import Callable
from typing import TypeVar

from uzaleat.errors import UzaleatError
from uzaleat.graph import FUNCTIONS
from uzaleat.gutr import limits, operators
from uzaleat.gutr.interpreter import Interpreter
from uzaleat.gutr.settings import Settings
from uzaleat.gutr.source import printable
from uzaleat.gutr.values import Builtin, Record, Value, describe, show

_Kind = TypeVar("_Kind")
_Values = list[Value]  # within `_Core`, `list` is a method


def builtins(interpreter: Interpreter, settings: Settings, output: Callable[[str], None]) -> dict[str, Value]:
    core = _Core(interpreter, settings, output)
    table: dict[str, Value] = {name: Builtin(name, function, foreign=True) for name, function in FUNCTIONS.items()}
    return table | {name: Builtin(name, getattr(core, name)) for name in vars(_Core) if not name.startswith("_")}


class _Core:
    """Each public method is the builtin of its name."""

    def __init__(self, interpreter: Interpreter, settings: Settings, output: Callable[[str], None]) -> None:
        self._interpreter = interpreter
        self._budget = interpreter.budget
        self._settings = settings
        self._output = output

    def print(self, *values: Value) -> None:
        self._budget.spend(limits.STEPS_PER_PRINT)
        self._output(printable(" ".join([self.string(value) for value in values])))

    def string(self, value: Value) -> str:
        return show(value, self._budget, self._interpreter.tensors.show)

    def list(self, *items: Value) -> _Values:
        return [*items]

    def append(self, items: Value, item: Value) -> _Values:
        grown = _expect(items, list, "`append` needs a list")
        limits.check_length(len(grown) + 1)
        grown.append(item)
        return grown

    def list_len(self, items: Value) -> int:
        return len(items if isinstance(items, str) else _expect(items, list, "`list_len` needs a list or a string"))

    def list_nth(self, items: Value, index: Value) -> Value:
        return operators.get_item(_expect(items, list, "`list_nth` needs a list"), [index], self._budget)

    def slice(self, value: Value, start: Value, end: Value = None) -> Value:
        part = operators.get_item(value, [slice(start, end)], self._budget)
        self._interpreter.tensors.pay_for(part)
        return part

    def sect_get(self, record: Value, name: Value, default: Value = None) -> Value:
        fields = _expect(record, Record, "`sect_get` needs a record").fields
        return fields.get(_expect(name, str, "a field's name is a string"), default)

    def json_parse(self, text: Value) -> Value:
        document = _expect(text, str, "`json_parse` needs a string")
        self._budget.spend(len(document))
        try:
            return self._interpreter.foreign.from_python(json.loads(document))
        except json.JSONDecodeError as error:
            raise UzaleatError(f"this is not JSON, at its character {error.pos + 1}: {error.msg}") from None
        except ValueError:  # Python's guard against numbers of thousands of digits
            raise UzaleatError("a number in this JSON is too large") from None

    def set_global(self, name: Value, value: Value) -> None:
        self._interpreter.globals.names[_expect(name, str, "a global's name is a string")] = value

    def get_global(self, name: Value) -> Value:
        return self._interpreter.look_up(_expect(name, str, "a global's name is a string"), self._interpreter.globals)

    def setting(self, name: Value, default: Value) -> Value:
        if not isinstance(default, bool | int | float | str):
            raise UzaleatError(f"a setting's default is a number, a string, true or false, not {describe(default)}")
        return self._settings.declare(_expect(name, str, "a setting's name is a string"), default)

    def require(self, condition: Value, message: Value) -> None:
        if not self._interpreter.is_true(condition):
            raise UzaleatError(self.string(message))


def _expect(value: Value, kind: type[_Kind], expectation: str) -> _Kind:
    if not isinstance(value, kind):
        raise UzaleatError(f"{expectation}, not {describe(value)}")
    return value
