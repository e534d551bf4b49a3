"""Schema detection: finds a file's usual shape from its first rows, and reads each row by its own."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from uzaleat.data.readers.rows import Row
from uzaleat.data.records import BadRecordError, Record
from uzaleat.data.schema.choices import is_pointer
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.fields import KEPT_CHARS, filled, fold, is_blank, is_long, leaves, listed, lookup, parsed
from uzaleat.data.schema.matching import Match
from uzaleat.data.schema.messages import is_turns
from uzaleat.data.schema.recognising import Recogniser, Reread
from uzaleat.data.schema.shapes import DIALOGUE_KEYS

SAMPLE_ROWS = 100
MAX_ROWS = 10_000  # read while none has had a shape
MAX_CHARS = 1 << 22
LEAF_CHARS = 32  # what any value costs to hold
MAX_LISTED = 20
COMPARED_ROWS, COMPARED_LEAVES = 20, 200  # in which the text that is left out is compared with what is read
WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "samples", "dataset", "train")
NESTING_KEYS = ("paragraphs", "qas", "instances", "questions", "question")  # SQuAD's, Self-Instruct's and ARC's


def as_row(value: Any) -> dict[str, Any]:
    """A parsed value as columns: a bare string is a text, and a bare list of turns a dialogue."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BadRecordError):
        raise value
    if isinstance(value, str):
        return {"text": value}
    if is_turns(value):
        return {"messages": value}
    raise BadRecordError("not an object, a string or a list of messages")


class Survey:
    def __init__(self, rows: Iterator[Row], flagged: dict[str, Column], reread: Reread) -> None:
        self.sample: list[Row] = []
        self.flagged, self.recogniser, self._rest = flagged, Recogniser(flagged, reread), rows
        self.keys: dict[str, None] = {}
        self.filled: set[str] = set()
        self.texts: defaultdict[str, list[str]] = defaultdict(list)  # by path, in the file's order: how each begins
        votes: Counter[Match] = Counter()
        chars = 0
        for line, value in rows:
            self.sample.append((line, value))
            try:
                row = as_row(value)
            except BadRecordError:
                row = {}
            for path, leaf in itertools.islice(leaves(row), MAX_CHARS // LEAF_CHARS):
                chars += LEAF_CHARS
                if isinstance(leaf, str | bytes) and leaf:
                    start = leaf[:KEPT_CHARS]
                    self.texts[path].append(start if isinstance(start, str) else start.decode(errors="replace"))
                    chars += len(leaf)
            self.keys |= dict.fromkeys(row)
            self.filled.update(fields := filled(row))
            if match := self.recogniser.match(row, fields):
                votes[match] += 1
            if chars > MAX_CHARS or len(self.sample) >= (SAMPLE_ROWS if votes else MAX_ROWS):
                break
        self._matches = list(votes)
        self._read_paths = tuple({fold(key) + "." for match in votes for key in match.keys})
        self.usual = usual = max(votes, key=votes.__getitem__, default=None)
        is_plain = usual and usual.shape.is_exchange and usual.columns[0].name not in DIALOGUE_KEYS
        self._plain_keys = set(map(fold, usual.needed)) if usual and is_plain else None  # which need no matching

    def rows(self) -> Iterator[Row]:
        """All of the file's, once."""
        return itertools.chain(self.sample, self._rest)

    def read(self, value: Any) -> tuple[Match, list[Record]]:
        """Reads a row by its own shape, unless it has the file's usual shape with a part missing."""
        usual, row, holds = self.usual, as_row(value), self.recogniser.holds
        assert usual
        if row.keys() == self._plain_keys:
            return usual, usual.read(row, row, holds)
        fields = filled(row)
        if not (own := self.recogniser.match(row, fields)) or own == usual:
            return usual, usual.read(row, fields, holds)
        has_columns = set(map(fold, row)).issuperset(map(fold, usual.needed))
        is_usual = has_columns and not all(is_blank(lookup(row, key)) for key in usual.needed)
        if own.shape.is_exchange and len(usual.columns) > 2:  # a choice or a thumb, with only its mark left
            mark = own.columns[1]
            is_usual |= is_pointer(mark.value(row)) if usual.shape.name == "choice" else mark == usual.columns[-1]
        if is_usual and not set(own.columns) > set(usual.columns):
            usual.read(row, fields, holds)  # which raises if a part is missing
        return own, own.read(row, fields, holds)

    def columns(self, taken: bool) -> list[str]:
        """The columns that are read if `taken`, else the text columns that are not."""
        needed = {fold(key) for match in self._matches for key in match.needed}
        has_text = {path.partition(".")[0] for path in self.texts}
        numeric = [key for key in self.keys if fold(key) in needed and key.strip() not in has_text]
        return _names(path for path in (*self.texts, *numeric) if self._is_read(path) == taken)

    def lost_columns(self) -> list[str]:
        """Those left out for no known reason, though most of their texts are long and no copy of what is read."""
        votes: Counter[str] = Counter()
        for _, row in self.sample[:COMPARED_ROWS]:
            pairs = itertools.islice(leaves(row), COMPARED_LEAVES) if isinstance(row, dict) else ()
            texts = {path: leaf.strip() for path, leaf in pairs if isinstance(leaf, str) and not is_blank(leaf)}
            read = [texts.pop(path) for path in list(texts) if self._is_read(path)]
            for path, text in texts.items():
                is_copy = any(text in other for other in read) or all(other in text for other in read)
                votes[path] += 1 if is_long(text) and not is_copy else -1
        return _names(path for path in +votes if fold(path) not in self.recogniser.remarks)

    def _is_read(self, path: str) -> bool:
        return (fold(path) + ".").startswith(self._read_paths)


def _names(paths: Iterator[str]) -> list[str]:
    names = dict.fromkeys(re.sub(r"\.[0-9]+(\..*)?$", "", path)[:60] for path in paths)  # a list counts once
    return list(filter(None, names))[:MAX_LISTED]


def survey_of(rows: Iterator[Row], reread: Reread, flagged: dict[str, Column], are_hints: bool = False) -> Survey:
    """Where rows have no shape, those nested in them are tried. Hints are dropped if they do not fit."""
    survey = Survey(rows, flagged, reread)
    if not survey.usual and flagged and are_hints:
        survey = Survey(survey.rows(), {}, reread)
    if survey.usual:
        return survey
    if inner := _wrapped(survey.sample):
        return survey_of(enumerate(inner, 1), lambda: nullcontext(enumerate(inner, 1)), flagged, are_hints)
    for key in NESTING_KEYS:
        if key in survey.filled and any(_nested(row, key) for _, row in survey.sample):
            flatten = functools.partial(_flattened, key)
            return survey_of(flatten(survey.rows()), _through(flatten, reread), flagged, are_hints)
    return survey


def _wrapped(sample: list[Row]) -> list[Any]:
    """The records of a file that is one object around their list, as in {"data": [...]}."""
    whole = sample[0][1] if len(sample) == 1 else None
    lists = [value for key in WRAPPER_KEYS if isinstance(value := lookup(whole, key), list)]
    return lists[0] if len(lists) == 1 else []


def _nested(row: Any, key: str) -> list[dict[str, Any]]:
    items = listed(parsed(lookup(row, key)))
    return items if all(isinstance(item, dict) for item in items) else []


def _flattened(key: str, rows: Iterator[Row]) -> Iterator[Row]:
    """A row for each object under the key, with the other columns of the row that holds it."""
    for line, row in rows:
        if items := _nested(row, key):
            outer = {name: value for name, value in row.items() if fold(name) != key}
            yield from ((line, outer | item) for item in items)
        else:
            yield line, row


def _through(change: Callable[[Iterator[Row]], Iterator[Row]], reread: Reread) -> Reread:
    @contextmanager
    def changed() -> Iterator[Iterator[Row]]:
        with reread() as rows:
            yield change(rows)

    return changed
