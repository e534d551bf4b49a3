"""Where in a row one part of a record is: a column, or text that a format builds from several."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from uzaleat.data.schema.fields import as_text, fold, lookup
from uzaleat.errors import UzaleatError
from uzaleat.tokenizer.text import well_formed

_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_SPECIAL = re.compile(r"(\{\{|\}\}|\\[nt\\]|\{[^{}]*\}|[{}])")


@dataclass(frozen=True)
class Column:
    name: str  # a folded key, or the dotted path that a flag gave
    flag: str = ""  # which gave it, such as --input-key

    @cached_property
    def paths(self) -> tuple[str, ...]:
        return (self.name,)

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(map(fold, self.paths))

    def __str__(self) -> str:
        return ", ".join(self.paths)

    def is_in(self, row: dict[str, Any], fields: dict[str, Any]) -> bool:
        """`fields` are the row's filled ones, less those that are known to be metadata."""
        if self.flag:
            return all(lookup(row, path) is not None for path in self.paths)
        return not self.keys.isdisjoint(fields)

    def value(self, row: dict[str, Any]) -> Any:
        return row[self.name] if self.name in row else lookup(row, self.name)

    def text(self, row: dict[str, Any]) -> str:
        return as_text(self.value(row), self.name)


class Format(Column):
    """Its name is text such as `{title}: {body}`. Unlike in Python's formats, all that is in braces is a path."""

    @cached_property
    def _pieces(self) -> list[tuple[str, bool]]:
        """Each with whether it is a path."""
        pieces = []
        for piece in _SPECIAL.split(well_formed(self.name)):
            is_path = piece.startswith(("{", "}")) and piece not in _ESCAPES
            if is_path and not piece[1:-1].strip():
                raise UzaleatError(f"{self.flag} has a {piece} around no name. Write a brace that is text twice: {{{{.")
            pieces.append((piece[1:-1].strip() if is_path else _ESCAPES.get(piece, piece), is_path))
        return pieces

    @cached_property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(piece for piece, is_path in self._pieces if is_path))

    def check(self) -> None:
        if not self.paths:
            raise UzaleatError(f"{self.flag} names no column. Put each in braces, as in '{{title}}: {{body}}'.")

    def value(self, row: dict[str, Any]) -> str:
        return "".join(as_text(lookup(row, piece), piece) if is_path else piece for piece, is_path in self._pieces)
