"""Multiple choice: the options of a question, in a list or a column each, and which of them an answer means."""

import ast
import re
import string
import unicodedata
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from uzaleat.batch import MAX_OPTIONS
from uzaleat.data.readers.json_rows import parse
from uzaleat.data.records import BadRecordError
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.fields import as_text, filled, fold, is_blank, lookup, parsed

_QUOTED_LIST = re.compile(r"""\s*(\[\s*['"]|\[?\{['"](text|label|A)['"]:)""")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\[\\'nrtxuU])*+'|"(?:[^"\\\n]|\\[\\nrtxuU])*+")"""
_PYTHON_LIST = re.compile(rf"\[{_QUOTED}(?:, {_QUOTED}){{,{MAX_OPTIONS}}}\]")
_INDEX = re.compile(r"([0-9]{1,9})(\.0*)?")
_LABEL = re.compile(r"(|(?:option|opt|op|choice|ending|alternative|answer|ans|sol)[ _-]?)\(?([a-z]|[0-9]{1,2})[.)]?")
_SEQUENCES = (list(string.ascii_lowercase), *([str(n + first) for n in range(MAX_OPTIONS + 1)] for first in (0, 1)))


class Options(NamedTuple):
    texts: tuple[str, ...]
    labels: tuple[str, ...]  # such as a, b, c or 1, 2, 3; empty if the data gives none


@dataclass(frozen=True)
class OptionColumns(Column):
    """A column for each option, such as A to D, or choice1 and choice2."""

    labelled: tuple[tuple[str, str], ...] = ()  # each label, with its column

    @cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(key.strip() for _, key in self.labelled)

    def value(self, row: dict[str, Any]) -> dict[str, Any]:
        options = {label: lookup(row, key) for label, key in self.labelled}
        while options and is_blank(next(reversed(options.values()))):  # a question with fewer options than others
            options.popitem()
        return options


def option_columns(keys: tuple[str, ...]) -> list[Column]:
    families: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if found := _LABEL.fullmatch(fold(key)):
            families[found[1]][found[2]] = key
    return [
        OptionColumns("options", labelled=tuple((label, family[label]) for label in labels[: len(family)]))
        for prefix, family in families.items()
        for labels in _SEQUENCES
        if len(family) > 1 and family.keys() == set(labels[: len(family)])
        if prefix or len(family) > 2 or family.get("a", "").isupper()  # a and b alone are as often two operands
    ]


def is_options(value: Any) -> bool:
    """Whether it holds options. Broken JSON counts, so that the file is not quietly read without them."""
    items, _ = _items(value)
    if isinstance(items, str):
        return bool(_QUOTED_LIST.match(items))
    return isinstance(items, list) and not all(isinstance(item, dict | list) for item in items)


def read_options(value: Any, name: str) -> Options:
    items, labels = _items(value)
    if isinstance(items, str) and items.lstrip().startswith(("[", "{")):
        raise BadRecordError(f"{name} is {parse(items)}")
    if not isinstance(items, list) or not items:
        raise BadRecordError(f"{name} is {'missing or empty' if is_blank(items) or items == {} else 'not a list'}")
    if not 2 <= len(items) <= MAX_OPTIONS:
        raise BadRecordError(f"a choice takes 2 to {MAX_OPTIONS} options, and {name} has {len(items):,}")
    names = tuple(fold(str(label)) for label in labels) if len(labels) == len(items) and all(labels) else ()
    return Options(tuple(as_text(item, f"{name}.{names[n] if names else n}") for n, item in enumerate(items)), names)


def _items(value: Any) -> tuple[Any, list[Any]]:
    """The options and their labels, from a list, {"A": ...}, [{"label", "text"}] or {"label": [], "text": []}."""
    value = parsed(value)
    if isinstance(value, str) and _PYTHON_LIST.fullmatch(value):  # as pandas writes a list into a cell
        with suppress(SyntaxError, ValueError):
            return ast.literal_eval(value), []
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, dict) and "text" in item for item in value):
        return [item["text"] for item in value], [str(item.get("label", "")) for item in value]
    if isinstance(value, dict):
        if isinstance(texts := (fields := filled(value)).get("text"), list):
            return texts, list(map(str, labels)) if isinstance(labels := fields.get("label"), list) else []
        if len(value) > 1 and all(_LABEL.fullmatch(fold(key)) for key in value):
            return list(value.values()), list(value)
    return value, []


def read_answer(value: Any, options: Options, name: str) -> int:
    """The index of the right option. Text may be a label, an index, a letter or an option, if that is unambiguous."""
    text, (texts, labels) = as_text(value, name).strip(), options
    plain = fold(unicodedata.normalize("NFKC", text))
    index, named = _INDEX.fullmatch(plain), _LABEL.fullmatch(plain)
    label = str(int(index[1])) if index else named[2] if named else plain
    if label in labels and (index or len(text) == 1 or text not in texts):
        meant = {labels.index(label)}
    else:
        meant = {int(index[1])} & {*range(len(texts))} if index and not (labels and labels[0].isdigit()) else set()
    if isinstance(value, str | bytes | bool) and (index or not meant):
        meant |= {number for number, option in enumerate(texts) if option.strip() == text}
    if not meant and not labels and named and label.isalpha():
        meant = {ord(label) - ord("a")} & {*range(len(texts))}
    if len(meant) > 1:
        raise BadRecordError(f"{name} {text[:40]!r} could mean option {' or '.join(map(str, sorted(meant)))}")
    if not meant:
        expected = f"label from {labels[0]} to {labels[-1]}" if labels else f"index from 0 to {len(texts) - 1}"
        raise BadRecordError(f"{name} {text[:40]!r} is no {expected}, nor an option as text")
    return meant.pop()


def is_pointer(answer: Any) -> bool:
    """Whether it is an index or a letter, which means nothing without its options."""
    return bool(re.fullmatch(f"{_INDEX.pattern}|[A-Za-z]", str(answer).strip()))


def count_from_one(answers: list[tuple[Any, Options]]) -> bool:
    """Whether these answers, each with its options, are never 0 and more than once just past the last index."""
    numbers = [
        (int(index[1]), len(texts))
        for value, (texts, labels) in answers
        if value not in texts and "1" not in labels[:1] and (index := _INDEX.fullmatch(str(value).strip()))
    ]
    return all(number for number, _ in numbers) and sum(number == count for number, count in numbers) > 1
