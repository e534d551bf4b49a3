"""What a row of the table of shapes says, and how a row of data is matched against that table."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from uzaleat.data.records import Record
from uzaleat.data.schema.columns import Column
from uzaleat.data.schema.fields import fold, is_prose, leaves
from uzaleat.data.schema.messages import check_no_media

DETAIL_KEYS = ("input", "context")  # Alpaca's and Dolly's: they follow the prompt
PASSAGE_KEYS = ("passage", "paragraph", "article", "story", "premise", "sentence")  # as these do, if they hold prose
QUESTION_KEYS = ("question", "query", "problem")  # which follow an instruction
JUDGED_VALUES = 100
MAX_LAYOUTS = 256  # sets of keys in one file, for which the shapes that they allow are remembered

_FOLLOWERS = frozenset((*PASSAGE_KEYS, *QUESTION_KEYS))

ColumnTest = Callable[[Iterator[Any]], bool]  # of all the values that a column has in its file
Holds = Callable[[ColumnTest, Column], bool]  # applies one


@dataclass(frozen=True)
class Slot:
    """One part of a shape. It is filled by the first of its columns that a row has, and that passes the tests."""

    names: tuple[str, ...] | Callable[[tuple[str, ...]], list[Column]]  # or what finds columns among a row's keys
    fits: Callable[[Any], bool] | None = None  # a test of the row's value
    holds: ColumnTest | None = None
    role: str = ""  # "text", "prompt" or "answer": the column that a flag gives for that overrules the names
    otherwise: "Slot | None" = None

    def __or__(self, other: "Slot") -> "Slot":
        return replace(self, otherwise=other)

    def candidates(self, keys: tuple[str, ...], flagged: dict[str, Column]) -> list[tuple[Column, "Slot"]]:
        if self.role in flagged:
            return [(flagged[self.role], self)]
        taken = {key for column in flagged.values() for path in column.keys for key in (path, path.partition(".")[0])}
        free = {fold(key): key for key in keys if fold(key) not in taken}
        names = self.names
        columns = names(tuple(free.values())) if callable(names) else [Column(name) for name in names if name in free]
        others = self.otherwise.candidates(keys, flagged) if self.otherwise else []
        return [*((column, self) for column in columns), *others]


class Cells(NamedTuple):
    """A row, as a shape's function gets it."""

    row: dict[str, Any]
    fields: dict[str, Any]  # the filled ones, under folded keys
    details: tuple[str, ...]  # the keys of those that follow the prompt
    holds: Holds


@dataclass(frozen=True, eq=False)
class Shape:
    name: str
    read: Callable[..., Record | list[Record]]  # given the Cells, and a Column for each slot
    slots: tuple[Slot, ...]
    has_details: bool = False  # other columns may follow the first slot's, unless a flag gave that
    also: tuple[str, ...] = ()  # columns that are read too, if they are there
    unless: tuple[str, ...] = ()  # columns that make a row something else
    is_exchange: bool = False  # its first two slots are a prompt and an answer, whose names alone may mislead
    allows_media: bool = False  # it makes sense without the row's image or audio


class Match(NamedTuple):
    """A shape, with the columns that fill its slots."""

    shape: Shape
    columns: tuple[Column, ...]
    details: tuple[str, ...]

    def __str__(self) -> str:
        columns = ", ".join(map(str, self.columns))
        return self.shape.name if columns == self.shape.name else f"{self.shape.name} ({columns})"

    @property
    def needed(self) -> tuple[str, ...]:
        return tuple(path for column in self.columns for path in column.paths)

    @property
    def keys(self) -> tuple[str, ...]:
        """All that it reads."""
        return (*self.needed, *self.details, *self.shape.also)

    def read(self, row: dict[str, Any], fields: dict[str, Any], holds: Holds) -> list[Record]:
        if not self.shape.allows_media and not self.columns[0].flag:
            check_no_media(fields)
        records = self.shape.read(Cells(row, fields, self.details, holds), *self.columns)
        return records if isinstance(records, list) else [records]


class Matcher:
    """Finds the first shape of a table that a row has. With flags, only a shape that has a slot for each will do."""

    def __init__(self, shapes: tuple[Shape, ...], flagged: dict[str, Column], holds: Holds) -> None:
        self._shapes = [shape for shape in shapes if flagged.keys() <= {slot.role for slot in shape.slots}]
        self._flagged, self._holds = flagged, holds
        self._allowed = functools.lru_cache(MAX_LAYOUTS)(self._allowed_by)

    def _allowed_by(self, keys: tuple[str, ...]) -> list[tuple[Shape, list[list[tuple[Column, Slot]]]]]:
        shapes = ((shape, [slot.candidates(keys, self._flagged) for slot in shape.slots]) for shape in self._shapes)
        return [(shape, slots) for shape, slots in shapes if all(slots)]

    def match(self, row: dict[str, Any], fields: dict[str, Any]) -> Match | None:
        """`fields` are those to choose among."""
        for shape, slots in self._allowed(tuple(row)):
            columns: list[Column] = []
            for candidates in slots:
                for column, slot in candidates:
                    if column.is_in(row, fields) and column not in columns and self._passes(column, slot, row):
                        columns.append(column)
                        break
                else:
                    break
            else:
                if columns[0].flag or fields.keys().isdisjoint(shape.unless):
                    return Match(shape, tuple(columns), self._details(columns, fields) if shape.has_details else ())
        return None

    def _passes(self, column: Column, slot: Slot, row: dict[str, Any]) -> bool:
        return (not slot.fits or slot.fits(column.value(row))) and (not slot.holds or self._holds(slot.holds, column))

    def _details(self, columns: list[Column], fields: dict[str, Any]) -> tuple[str, ...]:
        """The columns that follow the prompt. A question or a passage does not, if the prompt has it already."""
        if (prompt := columns[0]).flag:
            return ()
        taken = frozenset().union(*(column.keys for column in columns))
        details = [key for key in DETAIL_KEYS if key not in taken]
        if others := _FOLLOWERS.intersection(fields) - taken:
            new = {key for key in others if str(fields[key]).strip() not in str(fields[prompt.name])}
            details += [key for key in PASSAGE_KEYS if key in new and self._holds(_has_prose, Column(key))]
            if prompt.name in ("instruction", "prompt"):
                details += [key for key in QUESTION_KEYS if key in new and isinstance(fields[key], str)][:1]
        return tuple(details)


def _has_prose(values: Iterator[Any]) -> bool:
    return any(is_prose(leaf) for value in itertools.islice(values, JUDGED_VALUES) for _, leaf in leaves(value))
