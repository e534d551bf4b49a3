"""The values that a program declares with `setting`, and that its user may override."""

import contextlib
import copy
import math
import re
from collections.abc import Mapping

from uzaleat.errors import UzaleatError
from uzaleat.gutr import limits
from uzaleat.gutr.diagnostics import quoted
from uzaleat.gutr.values import Value, describe
from uzaleat.options import Setting as Setting

_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


class Settings:
    """As one file sees them. `in_force` has those of all files, by their full names."""

    def __init__(self, overrides: Mapping[str, Setting]) -> None:
        self.in_force: dict[str, Setting] = {}
        self.prefix = ""
        self._overrides = dict(overrides)
        self._given: dict[str, Setting] = {}  # by importers
        self._defaults: dict[str, Setting] = {}

    @property
    def declared(self) -> list[str]:
        return [name.removeprefix(self.prefix) for name in self.in_force if name.startswith(self.prefix)]

    @property
    def unclaimed(self) -> dict[str, Setting]:
        """The overrides of settings that have not been declared yet."""
        waiting = (name for name in self._overrides if name.startswith(self.prefix) and name not in self.in_force)
        return {name.removeprefix(self.prefix): self._overrides[name] for name in waiting}

    def within(self, prefix: str, given: Mapping[str, Value]) -> "Settings":
        """Those of an import. What the importer gives it yields to what the user sets."""
        inner = copy.copy(self)
        inner.prefix = self.prefix + prefix
        for name, value in given.items():
            if not isinstance(value, bool | int | float | str):
                raise UzaleatError(f"the setting {quoted(name)} cannot be {describe(value)}")
            full_name = inner.prefix + name
            if (earlier := self._given.get(full_name, self._defaults.get(full_name, value))) != value:
                raise UzaleatError(
                    f"the setting {quoted(full_name)} is already {describe(earlier)}. "
                    "A file with no `forward` shares its importer's settings"
                )
            self._given[full_name] = value
            self._overrides.setdefault(full_name, value)
        return inner

    def declare(self, name: str, default: Setting) -> Setting:
        if not re.fullmatch(r"[\w.-]{1,100}", name):
            raise UzaleatError(f"a setting's name is up to 100 letters, digits, `_`, `.` and `-`, not {quoted(name)}")
        name = self.prefix + name
        first = self._defaults.setdefault(name, default)
        if (type(first), first) != (type(default), default):
            raise UzaleatError(f"the setting {quoted(name)} already has {describe(first)} as its default")
        self.in_force[name] = _convert(name, self._overrides[name], default) if name in self._overrides else default
        return self.in_force[name]


def _convert(name: str, given: Setting, default: Setting) -> Setting:
    """`given` in the type of `default`. It is text if it was typed on the command line."""
    text = str(given).lower() if isinstance(given, bool) else str(given)

    def refusal(expected: str, advice: str = "") -> UzaleatError:
        return UzaleatError(f"the setting {quoted(name)} must be {expected}, but was set to {quoted(text)}{advice}")

    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        truth = _TRUTHS.get(text.strip().lower())
        if truth is None:
            raise refusal("true or false")
        return truth
    number = _number(text)
    if number is None:
        raise refusal("a number" if isinstance(default, float) else "a whole number")
    if isinstance(default, float):
        return float(number)
    if number != int(number):
        raise refusal("a whole number", f". If it may be a fraction, write its default as a float: {default}.0")
    if abs(number) >= limits.INTEGER:
        raise refusal("a whole number that fits in 64 bits")
    return int(number)


def _number(text: str) -> int | float | None:
    try:
        approximate = float(text)
    except ValueError:
        return None
    if not math.isfinite(approximate):
        return None
    with contextlib.suppress(ValueError):
        return int(text)  # a float would round a long seed
    return approximate
