"""Reads the values in a row: by a dotted path, as text, or as the JSON that a table's cell spells."""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from uzaleat.data.readers.json_rows import parse
from uzaleat.data.records import BadRecordError
from uzaleat.tokenizer.text import well_formed

MAX_LISTED_DEPTH = 6
KEPT_CHARS = 256  # of a value, to compare or judge it

_STRINGS = (str, bytes)
_SHORT_PHRASE = re.compile(r"(?:[^\n]{0,40}|[!-~]*)(?<![.!?。！？])")


def fold(key: str) -> str:
    return key.strip().casefold()


def lookup(value: Any, path: str) -> Any:
    """The value at a path such as `extra_info.answer` or `answers.0`, or None. A key may itself hold dots."""
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    path = fold(path)
    for key, item in value.items():
        key = fold(key)
        if key == path:
            return item
        if path.startswith(key + ".") and (found := lookup(item, path[len(key) + 1 :])) is not None:
            return found
    return None


def filled(row: dict[str, Any]) -> dict[str, Any]:
    """The fields of a row that hold something, under folded keys."""
    return {key.strip().casefold(): value for key, value in row.items() if not is_blank(value)}


def first_of(fields: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def is_blank(value: Any) -> bool:
    if isinstance(value, _STRINGS):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' null


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str) and value and not value.isspace():
        return well_formed(value)
    if is_blank(value):
        raise BadRecordError(f"{name} is {'missing or null' if value is None else 'empty'}")
    if isinstance(value, int | float | Decimal):
        return str(value).lower()  # true and false, as JSON spells them
    if isinstance(value, bytes):  # older Parquet writers do not mark their strings as text
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRecordError(f"{name} is not UTF-8 text") from None
    raise BadRecordError(f"{name} holds a {type(value).__name__}, not text")


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every plain value in a row, with its dotted path."""
    if not isinstance(value, dict | list):
        yield ".".join(path), value
    elif len(path) < MAX_LISTED_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key).strip()))


def is_prose(value: Any) -> bool:
    """Whether it is a sentence or more, and no name, address or short phrase."""
    return isinstance(value, str) and not _SHORT_PHRASE.fullmatch(value[:KEPT_CHARS])


def is_long(value: Any) -> bool:
    """Whether it is more than a title or a short sentence."""
    return isinstance(value, str) and is_prose(value[:KEPT_CHARS].strip().rstrip(".!?。！？"))


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if is_blank(value) else [value]


def parsed(value: Any) -> Any:
    """The list or object that a string spells in JSON; anything else as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    return value if isinstance(spelled := parse(value), BadRecordError) else spelled
