"""Multiple choice: the options of a question, in a list or a column each, and which of them an answer means."""

import ast
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from uzaleat.batch import MAX_OPTIONS
from uzaleat.data.readers.json_rows import parse
from uzaleat.data.records import BadRecordError
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.fields import as_text, filled, fold, is_blank, lookup, parsed
from uzaleat.data.schema.matching import Holds

_QUOTED_LIST = re.compile(r"""\s*(\[\s*['"]|\[?\{['"](text|label|A)['"]:)""")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\[\\'nrtxuU])*+'|"(?:[^"\\\n]|\\[\\nrtxuU])*+")"""
_PYTHON_LIST = re.compile(rf"\[{_QUOTED}(?:, {_QUOTED}){{,{MAX_OPTIONS}}}\]")
_INDEX = re.compile(r"([0-9]{1,9})(\.0*)?")
_POINTER = re.compile(rf"{_INDEX.pattern}|\(?[A-Za-z][.)]?")
_LABEL = re.compile(r"(|(?:option|opt|op|choice|ending|alternative|answer|ans|sol)[ _-]?)\(?([a-z]|[0-9]{1,2})[.)]?")
_FROM_0, _FROM_1 = (tuple(str(first + n) for n in range(MAX_OPTIONS + 1)) for first in (0, 1))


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
        for labels in (string.ascii_lowercase, _FROM_0, _FROM_1)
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
    if is_blank(items) or items == {}:
        raise BadRecordError(f"{name} is missing or empty")
    if not isinstance(items, list):
        raise BadRecordError(f'{name} is not a list; write it as ["one", "two"], or as the columns A, B, C and so on')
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
    if not meant and named and label.isalpha() and not any(map(str.isalpha, labels)):
        meant = {ord(label) - ord("a")} & {*range(len(texts))}
    if len(meant) > 1:
        either = " or ".join(labels[number] if labels else str(number) for number in sorted(meant))
        raise BadRecordError(f"{name} {text[:40]!r} could mean option {either}; give it as a letter, A for the first")
    if not meant:
        expected = f"label from {labels[0]} to {labels[-1]}" if labels else f"index from 0 to {len(texts) - 1}"
        raise BadRecordError(f"{name} {text[:40]!r} is no {expected}, nor an option as text")
    return meant.pop()


def is_pointer(answer: Any) -> bool:
    """Whether it is an index or a letter, which means nothing without its options."""
    return bool(_POINTER.fullmatch(str(answer).strip()))


def numbered(options: Options, column: Column, answer: Column, row: dict[str, Any], holds: Holds) -> Options:
    """The options under the labels that the row's answer refers to: a number counts as it does in the whole file."""
    if not _INDEX.fullmatch(str(answer.value(row)).strip()):
        return options
    if holds(_count_from_one, _Answers(answer.name, options=column)):
        has_numbers = any(map(str.isdigit, options.labels))
        return options if has_numbers else options._replace(labels=_FROM_1[: len(options.texts)])
    return options._replace(labels=()) if options.labels[:1] == ("1",) else options  # choice1 and choice2, with 0 and 1


@dataclass(frozen=True, kw_only=True)
class _Answers(Column):
    """Each answer that is a number, with its options."""

    options: Column

    def value(self, row: dict[str, Any]) -> tuple[int, Options] | None:
        with suppress(BadRecordError):
            if index := _INDEX.fullmatch(str(super().value(row)).strip()):
                return int(index[1]), read_options(self.options.value(row), self.options.name)
        return None


def _count_from_one(answers: Iterator[tuple[int, Options]]) -> bool:
    """Whether none is 0, while the options are numbered from 1, or some answer is just past the last index."""
    is_shown = False
    for number, (texts, labels) in answers:
        if not number:
            return False
        is_shown |= labels[:1] == ("1",) or (number == len(texts) and str(number) not in texts)
    return is_shown
