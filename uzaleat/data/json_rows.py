"""JSON as a stream of rows: a value per line, an array, or indented objects. The content decides, not the name."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from uzaleat.data.records import BadRecordError
from uzaleat.data.rows import BadFileError, Row, check_size, lines

CHUNK_CHARS = 1 << 20

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string does no harm
_INDENTED_OBJECT = re.compile(r'\s*\{[^\n]*(?<!\})\n\s*"')
_ARRAY_PER_LINE = re.compile(r"\s*\[[^\n]*\][ \t]*\n\s*\[")
_GAP = re.compile(r"[\s,\ufeff]*")


def json_rows(file: TextIO) -> Iterator[Row]:
    head = file.read(CHUNK_CHARS)
    if _INDENTED_OBJECT.match(head) or (head.lstrip().startswith("[") and not _ARRAY_PER_LINE.match(head)):
        return _values(head, file)
    rest = lines(file)
    return _line_values(itertools.chain((head + next(rest, "")).removesuffix("\n").split("\n"), rest))


def _line_values(file: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if line := line.strip(" \t\n,\ufeff"):  # files joined with `cat` keep their byte-order marks
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, BadRecordError(f"not valid JSON ({_cause(error)})")


def _values(text: str, file: TextIO) -> Iterator[Row]:
    """The elements of top-level arrays and any other top-level values, parsed from a window that slides."""
    at, line, in_array = 0, 1, False
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if not _wants_more(error):
                line += text.count("\n", at, getattr(error, "pos", at))
                raise BadFileError(f"line {line} is not valid JSON ({_cause(error)}). Mend that line.") from error
            check_size(len(text) - at)
            more = file.read(max(CHUNK_CHARS, len(text) - at))  # doubling keeps the retries of a huge value linear
            if not more:
                if in_array or at < len(text):
                    yield line, BadRecordError("the file is cut off here")
                return
            text, at = text[at:] + more, 0
        else:
            yield line, value
            line += text.count("\n", at, end)
            at = end


def _wants_more(error: Exception) -> bool:
    """Whether the parser may only have met the window's end: in a string, or within a literal's length of it."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or len(error.doc) - error.pos <= len("-Infinity")
    )


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting").lower()
    return "nested too deeply" if isinstance(error, RecursionError) else "a number is too long"
