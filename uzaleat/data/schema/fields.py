"""Reads the values in a row: text by a dotted path, and lists of options."""

import ast
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from uzaleat.batch import MAX_OPTIONS
from uzaleat.data.readers.json_rows import parse
from uzaleat.data.records import BadRecordError
from uzaleat.tokenizer.text import well_formed

MAX_LISTED_DEPTH = 6

_QUOTED_LIST = re.compile(r"""\s*\[\s*['"]""")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\[\\'nrtxuU])*+'|"(?:[^"\\\n]|\\[\\nrtxuU])*+")"""
_PYTHON_LIST = re.compile(rf"\[{_QUOTED}(?:, {_QUOTED}){{,{MAX_OPTIONS}}}\]")
_INDEX = re.compile(r"([0-9]{1,9})(\.0*)?")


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


def first_of(fields: dict[str, Any], *keys: str) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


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
    elif len(path) < MAX_LISTED_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, str(key).strip()))


def is_options(value: Any) -> bool:
    """Whether it is a list of options. Broken JSON counts, so that the file is not quietly read without them."""
    items = _parsed_list(value)
    if isinstance(items, BadRecordError):
        return bool(_QUOTED_LIST.match(value))
    return isinstance(items, list) and not all(isinstance(item, dict | list) for item in items)


def read_options(value: Any, name: str) -> tuple[str, ...]:
    items = _parsed_list(value)
    if isinstance(items, BadRecordError):
        raise BadRecordError(f"{name} is {items}")
    if is_blank(items) or not isinstance(items, list):
        raise BadRecordError(f"{name} is {'missing or empty' if is_blank(items) else 'not a list'}")
    if not 2 <= len(items) <= MAX_OPTIONS:
        raise BadRecordError(f"a choice takes 2 to {MAX_OPTIONS} options, and {name} has {len(items):,}")
    return tuple(as_text(item, f"{name}.{number}") for number, item in enumerate(items))


def read_answer(value: Any, options: tuple[str, ...], name: str) -> int:
    """The index of the right option. Text may be an index, a letter or an option, if that is unambiguous."""
    text = as_text(value, name).strip()
    index = _INDEX.fullmatch(text)
    meant = {int(index[1])} & {*range(len(options))} if index else set()
    if isinstance(value, str | bytes | bool):
        meant |= {number for number, option in enumerate(options) if option.strip() == text}
    if not meant and re.fullmatch("[A-Za-z]", text):
        meant = {ord(text.upper()) - ord("A")} & {*range(len(options))}
    if len(meant) > 1:
        raise BadRecordError(f"{name} {text[:40]!r} could mean option {' or '.join(map(str, sorted(meant)))}")
    if not meant:
        raise BadRecordError(f"{name} {text[:40]!r} is no index from 0 to {len(options) - 1}, nor an option as text")
    return meant.pop()


def is_pointer(answer: Any) -> bool:
    """Whether it is an index or a letter, which means nothing without its options."""
    return bool(re.fullmatch(f"{_INDEX.pattern}|[A-Za-z]", str(answer).strip()))


def count_from_one(answers: list[tuple[Any, tuple[str, ...]]]) -> bool:
    """Whether these answers, each with its options, are never 0 and more than once just past the last index."""
    numbers = [
        (int(index[1]), len(options))
        for value, options in answers
        if value not in options and (index := _INDEX.fullmatch(str(value).strip()))
    ]
    return all(number for number, _ in numbers) and sum(number == count for number, count in numbers) > 1


def _parsed_list(value: Any) -> Any:
    """Parses a list in a CSV cell, which is JSON, or Python as pandas writes it."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    if isinstance(items := parse(value), BadRecordError) and _PYTHON_LIST.fullmatch(value):
        with suppress(SyntaxError, ValueError):
            return ast.literal_eval(value)
    return items
