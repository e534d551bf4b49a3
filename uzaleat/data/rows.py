"""A row: what a format's parser finds in a file, before its shape is known."""

from collections.abc import Iterator
from typing import Any, TextIO

MOST_ROW_CHARS = 1 << 27

Row = tuple[int, Any]  # the line, and the parsed value or a BadRecordError


class BadFileError(Exception):
    """A file cannot be read on. The text gives the cause and the next step, but not the path."""


def check_size(chars: int) -> None:
    if chars > MOST_ROW_CHARS:
        raise BadFileError(f"one record is longer than the limit of {MOST_ROW_CHARS:,} characters. Split it up.")


def lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MOST_ROW_CHARS + 1):
        check_size(len(line))
        yield line
