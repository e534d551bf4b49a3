"""JSON as a stream of rows: a value per line, an array, or indented objects. The content decides, not the name."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from uzaleat.data.readers.rows import MAX_DEPTH, MAX_ROW_CHARS, BadFileError, Row, check_is_text, check_size, lines
from uzaleat.data.records import BadRecordError

CHUNK_CHARS = 1 << 18

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string does no harm
_REMARK = r"(?://|```)[^\n]*+"  # a comment, or the fence of text that was copied from a chat
_SKIPPED = rf"(?:[\s,\ufeff]++|{_REMARK}\n)*+"  # files joined with `cat` keep their byte-order marks
_GAP = re.compile(_SKIPPED)
_INDENTED_OBJECT = re.compile(r'\{(?![^\n]*\}[ \t,]*\n)[^\n]*\n\s*"|\{[^\n]*[\[{][ \t]*\n')
_ARRAY_PER_LINE = re.compile(r"\[[^\n]*\][ \t]*\n\s*\[")
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
_KEPT_OR_SLIP = re.compile(rf"({_STRING}|{_REMARK}\Z)|{_REMARK}|,(?=(?:\s++|{_REMARK}\n)*+[\]}}])", re.DOTALL)
_UNFINISHED_REMARK = re.compile(_REMARK + r"\Z")
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def json_rows(file: TextIO) -> Iterator[Row]:
    head = file.read(CHUNK_CHARS)
    check_is_text(head)
    start = _after_gap(head, 0)
    if _INDENTED_OBJECT.match(head, start) or (head.startswith("[", start) and not _ARRAY_PER_LINE.match(head, start)):
        return _values(head, file)
    rest = lines(file)
    return _line_values(itertools.chain((head + next(rest, "")).removesuffix("\n").split("\n"), rest))


def parse(text: str) -> Any:
    """The JSON value in the text. For invalid JSON it returns, and does not raise, a BadRecordError."""
    try:
        return _if_shallow(_DECODER.decode(text), text, 0, len(text))
    except (ValueError, RecursionError) as error:
        return BadRecordError(_cause(error))


def _line_values(file: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(file, 1):
        if (line := line.strip(" \t\n,\ufeff")) and not line.startswith(("//", "```")):
            value = parse(line)
            yield number, parse(_without_slips(line + "\n")) if isinstance(value, BadRecordError) else value


def _values(text: str, file: TextIO) -> Iterator[Row]:
    """The elements of top-level arrays and any other top-level values, parsed from a window that slides."""
    at, line, in_array = 0, 1, False
    while True:
        start = _after_gap(text, at)
        line += text.count("\n", at, start)
        at = start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if not _is_in_string(error) and len(mended := _without_slips(text[at:])) < len(text) - at:
                text, at = mended, 0
                continue
            if not _wants_more(error):
                line += text.count("\n", at, getattr(error, "pos", at))
                raise BadFileError(f"line {line} is {_cause(error)}. Mend that line.") from error
            check_size(held := len(text) - at)
            # Doubling keeps the retries of a huge value linear.
            if not (more := file.read(max(CHUNK_CHARS, min(held, MAX_ROW_CHARS + 1 - held)))):
                if in_array or (held and not _UNFINISHED_REMARK.match(text, at)):
                    yield line, BadRecordError("the file is cut off here")
                return
            text, at = text[at:] + more, 0
        else:
            yield line, _if_shallow(value, text, at, end)
            line += text.count("\n", at, end)
            at = end


def _after_gap(text: str, at: int) -> int:
    return _GAP.match(text, at).end()  # type: ignore[union-attr]


def _without_slips(text: str) -> str:
    """Removes comments and trailing commas, which editing by hand leaves. Line numbers stay the same."""
    return _KEPT_OR_SLIP.sub(r"\1", text)


def _if_shallow(value: Any, text: str, start: int, end: int) -> Any:
    if text.count("[", start, end) + text.count("{", start, end) <= MAX_DEPTH:
        return value
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    return BadRecordError(_TOO_DEEP) if level else value


def _is_in_string(error: Exception) -> bool:
    return isinstance(error, json.JSONDecodeError) and error.msg.startswith("Unterminated string")


def _wants_more(error: Exception) -> bool:
    """Whether the error may only mean that the window ended: in a string or a comment, or within a literal."""
    return isinstance(error, json.JSONDecodeError) and (
        _is_in_string(error)
        or len(error.doc) - error.pos <= len("-Infinity")
        or bool(_UNFINISHED_REMARK.match(error.doc, error.pos))
    )


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting').lower()})"
    return _TOO_DEEP if isinstance(error, RecursionError) else "not valid JSON (a number is too long)"
