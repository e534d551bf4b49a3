"""CSV and TSV as a stream of rows, under the names of the header."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TextIO

from uzaleat.data.readers.rows import MAX_ROW_CHARS, BadFileError, Row, check_is_text, check_size, lines
from uzaleat.data.readers.tables import HEAD_ROWS, Head, header_index, is_empty, named_rows
from uzaleat.data.records import BadRecordError

# An empty row, the line that tells Excel the separator, or the fence of text that was copied from a chat.
_BEFORE_TABLE = re.compile(r'[,;"\s]*|"?sep=."?\n|```\w*\s*')

LOOKAHEAD_CHARS = 1 << 18  # that are searched for the header, and for a sign that a program has quoted the table
LINE_CHARS = 256  # what holding any line costs
MIN_ROW_SHARE = 0.75  # of the lines within quotes, for those to pass for rows of their own


class _Parsed(NamedTuple):
    """One row as a strict CSV parser reads it."""

    lines: list[tuple[int, str]]  # each with its number
    cells: list[str] | csv.Error


def table_rows(file: TextIO, columns: frozenset[str] = frozenset()) -> Iterator[Row]:
    csv.field_size_limit(2 * MAX_ROW_CHARS)  # the limit is checked as the lines are read
    rest = enumerate(lines(file), 1)
    is_fenced = False
    for number, first in rest:  # noqa: B007
        if not _BEFORE_TABLE.fullmatch(first):
            break
        is_fenced |= first.startswith("```")
    else:
        return
    check_is_text(first)
    head, chars = [first], 0
    while chars < LOOKAHEAD_CHARS and (line := next(rest, None)):
        head.append(line[1])
        chars += len(line[1]) + LINE_CHARS
    # The header alone decides the separator: cells of prose hold more commas than any row does separators.
    headers = {separator: _header(head, separator, columns) for separator in ",;\t"}
    separator = max(headers, key=headers.__getitem__)
    title_lines, _ = headers[separator]
    table = itertools.chain(enumerate(head[title_lines:], number + title_lines), rest)
    rows = _cells(table, separator, f"{separator} " in head[title_lines])
    yield from named_rows((row for row in rows if not (is_fenced and row[1] == ["```"])), separator)


def _header(head: list[str], separator: str, columns: frozenset[str]) -> tuple[int, int]:
    """How many of the lines stand above the header if this is the separator, and how many cells it has."""
    reader = csv.reader(head, delimiter=separator)
    starts, rows, start = [], Head(), 0
    for number, cells in enumerate(reader):
        if not rows or not (is_empty(cells) or _BEFORE_TABLE.fullmatch(head[start])):
            starts.append(start)
            rows.append((number, cells))
        if len(rows) == HEAD_ROWS:
            break
        start = reader.line_num
    index = header_index(rows, columns)
    return starts[index], len(rows[index][1])


def _cells(
    numbered: Iterable[tuple[int, str]], separator: str, spaced: bool
) -> Iterator[tuple[int, list[str] | BadRecordError]]:
    """The cells of each row. A stray quote never joins rows: they are read apart, or the file is refused."""
    rows = _parse(numbered, separator, spaced)
    width, is_quoted, has_looked = 0, False, False

    def joins_rows(row: _Parsed) -> bool:
        texts = [text for _, text in row.lines if text.strip()]
        alike = sum(_is_like_a_row(text, separator, spaced, width) for text in texts)
        return alike > 1 and alike >= MIN_ROW_SHARE * len(texts)

    def shows_quoting(row: _Parsed) -> bool:
        """Whether it has what only a program's quoting gives: a doubled quote, or a cell of several lines."""
        if isinstance(row.cells, csv.Error):
            return False
        undoubled = sum(text.count('""') for _, text in row.lines) > sum(cell.count('""') for cell in row.cells)
        return (undoubled and '"' in "".join(row.cells)) or (len(row.lines) > 1 and not joins_rows(row))

    while row := next(rows, None):
        first, last = row.lines[0][0], row.lines[-1][0]
        is_quoted = is_quoted or shows_quoting(row) or (not width and row.lines[0][1].startswith('"'))
        if isinstance(row.cells, list):
            if last > first and not is_quoted and not has_looked:
                ahead, has_looked = list(_first_rows(rows)), True
                rows, is_quoted = itertools.chain(ahead, rows), any(map(shows_quoting, ahead))
            if last == first or is_quoted:
                width = width or len(row.cells)
                yield first, row.cells
                continue
        # Only spreadsheets quote in a TSV. Elsewhere a quote is text, and each line is a whole row.
        plain = [(number, text.removesuffix("\n").split(separator)) for number, text in row.lines if text.strip()]
        if separator == "\t" and all(len(cells) == width for _, cells in plain):
            yield from plain
        elif len(plain) == 1:
            yield first, BadRecordError(f"a misplaced or unclosed quote ({row.cells})")
        else:
            raise BadFileError(
                f"a quote that opens on line {first} takes in the lines up to {last}, which would be lost as rows. "
                'Close it, or write a quote that is text as "" within a quoted cell.'
            )


def _is_like_a_row(line: str, separator: str, spaced: bool, width: int) -> bool:
    """Whether the line could be a row itself. In prose a space follows a comma; in code a tab starts the line."""
    cells = line.split(separator)
    is_prose = separator != "\t" and not spaced and any(cell.startswith(" ") for cell in cells)
    return len(cells) == width > 1 and bool(cells[0].strip()) and not is_prose


def _first_rows(rows: Iterator[_Parsed]) -> Iterator[_Parsed]:
    chars = 0
    while chars < LOOKAHEAD_CHARS and (row := next(rows, None)):
        chars += sum(len(text) for _, text in row.lines)
        yield row


def _parse(numbered: Iterable[tuple[int, str]], separator: str, spaced: bool) -> Iterator[_Parsed]:
    taken: list[tuple[int, str]] = []  # the lines of the row in hand

    def feed() -> Iterator[str]:
        chars = 0
        for number, text in numbered:
            chars = chars * bool(taken) + len(text)
            taken.append((number, text))
            check_size(chars, quote_line=taken[0][0])
            yield text

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        taken = []
        try:
            yield _Parsed(taken, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            yield _Parsed(taken, error)
