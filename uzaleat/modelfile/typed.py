"""From the JSON of a header to dataclasses, holding each value to its annotation."""

import dataclasses
import functools
import reprlib
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

T = TypeVar("T")

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}
_hints = functools.cache(get_type_hints)


def unexpected(where: str, value: object, wanted: str) -> ValueError:
    return ValueError(f"{where} is {reprlib.repr(value)}, not {wanted}")


def typed(kind: type[T], value: Any, where: str) -> T:
    """Raises a ValueError that names the place. A field with a default may be absent, as it is in older files."""
    result: T = _convert(kind, value, where)
    return result


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, parts = get_origin(kind) or kind, get_args(kind)
    if kind is Any or (origin is Literal and any(type(value) is type(part) and value == part for part in parts)):
        return value
    if origin is Literal:
        raise unexpected(where, value, " or ".join(map(repr, parts)))
    if origin in (Union, UnionType):
        for part in parts[1:]:
            if type(value) is part:
                return _convert(part, value, where)
        return _convert(parts[0], value, where)
    if type(value) is int and origin in (int, float):
        if abs(value) >= 2**63:
            raise ValueError(f"{where} does not fit 64 bits")
        return value
    is_record = dataclasses.is_dataclass(kind) or is_typeddict(kind)
    if type(value) is not (dict if is_record else origin):
        raise unexpected(where, value, _WORDS.get(origin, "an object"))
    if is_record:
        return _record(kind, value, where)
    if origin is list:
        return [_convert(parts[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: _convert(parts[1], item, f"{where}.{key:.40}") for key, item in value.items()}
    return value


def _record(kind: Any, value: dict[str, Any], where: str) -> Any:
    hints = _hints(kind)
    if unknown := [name for name in value if name not in hints]:
        raise ValueError(f"{where} has {reprlib.repr(unknown[0])}, which this uzaLEAT does not know")
    if missing := [name for name in _required(kind) if name not in value]:
        raise ValueError(f"{where} lacks {missing[0]}")
    return kind(**{name: _convert(hints[name], item, f"{where}.{name}") for name, item in value.items()})


def _required(kind: Any) -> list[str]:
    if is_typeddict(kind):
        return [name for name in _hints(kind) if name in kind.__required_keys__]
    return [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING]
