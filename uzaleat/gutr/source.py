"""A program's text, and places in it."""

import codecs
import os
import unicodedata
from pathlib import Path
from typing import NamedTuple

from uzaleat.errors import UzaleatError
from uzaleat.gutr import limits

_SHOWN_EACH_SIDE = 100  # characters of a very long line around the mark


def read_source(path: str | os.PathLike[str]) -> str:
    """The text of a `.gutr` file, the same whichever editor saved it."""
    most_bytes = 4 * limits.SOURCE_CHARACTERS
    try:
        with Path(path).open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UzaleatError(f"cannot read the GUTR program {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise UzaleatError(f"{path} is too large: a GUTR program has at most {limits.SOURCE_CHARACTERS:,} characters")
    try:
        # UTF-16 is what `>` writes in Windows PowerShell.
        return normalise(data.decode("utf-16" if data[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UzaleatError(f"{path}:{line}: this is not UTF-8 text. Save the GUTR program as UTF-8") from None


def normalise(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """`text` without the control characters by which a program could take over the terminal."""
    return "".join("\ufffd" if unicodedata.category(c) in ("Cc", "Cs") and c not in "\n\t" else c for c in text)


class Source(NamedTuple):
    filename: str
    text: str


class Place(NamedTuple):
    """The characters `start` to `end` of a source. Lines and columns are counted only if someone asks."""

    source: Source
    start: int
    end: int

    def __str__(self) -> str:
        return f"{self.source.filename}:{self._line}:{self.start - self._line_start + 1}"

    def excerpt(self) -> str:
        """The source line, and under it a mark on this place."""
        text = self.source.text
        before = text[max(self._line_start, self.start - _SHOWN_EACH_SIDE) : self.start]
        rest = text[self.start : self.start + _SHOWN_EACH_SIDE].partition("\n")[0]
        indent = _width(before)
        marked = _width(before + rest[: self.end - self.start]) - indent
        gutter = f"  {self._line} "
        line = f"{gutter}| {(before + rest).expandtabs(4)}".rstrip()
        return f"{line}\n{' ' * len(gutter)}| {' ' * indent}{'^' * max(marked, 1)}"

    @property
    def _line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def _line_start(self) -> int:
        return self.source.text.rfind("\n", 0, self.start) + 1


def _width(text: str) -> int:
    """The terminal cells that `text` fills."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text.expandtabs(4))
