"""Values in a row, reached by dotted paths in any letter case."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from uzaleat.data.records import BadRecordError, well_formed

MOST_LISTED_DEPTH = 6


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
    return {fold(key): value for key, value in row.items() if not is_blank(value)}


def is_blank(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' null


def as_text(value: Any, name: str) -> str:
    if is_blank(value):
        raise BadRecordError(f"{name} is {'missing or null' if value is None else 'empty'}")
    if isinstance(value, str):
        return well_formed(value)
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
    elif len(path) < MOST_LISTED_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key).strip()))
