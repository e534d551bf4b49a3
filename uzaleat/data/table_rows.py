"""CSV and TSV as a stream of rows, under the names of the header."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TextIO

from uzaleat.data.records import BadRecordError
from uzaleat.data.rows import MOST_ROW_CHARS, BadFileError, Row, check_is_text, check_size, lines

# An empty row, the line that tells Excel the separator, or the fence of text that was copied from a chat.
_BEFORE_HEADER = re.compile(r'[,;"\s]*|"?sep=."?\n|```\w*\s*')


def table_rows(file: TextIO) -> Iterator[Row]:
    csv.field_size_limit(2 * MOST_ROW_CHARS)  # the limit is checked as the lines are read
    rest = enumerate(lines(file), 1)
    is_fenced = False
    for number, first in rest:  # noqa: B007
        if not _BEFORE_HEADER.fullmatch(first):
            break
        is_fenced |= first.startswith("```")
    else:
        return
    check_is_text(first)
    # The header alone decides the separator: cells of prose hold more commas than any row does separators.
    separator = max(",;\t", key=lambda candidate: len(next(csv.reader([first], delimiter=candidate))))
    header: list[str] = []
    for line, cells in _cells(itertools.chain([(number, first)], rest), separator, f"{separator} " in first):
        if isinstance(cells, BadRecordError):
            if not header:
                raise BadFileError(f"its header has {cells}. Mend line {line}.")
            yield line, cells
        elif not any(map(str.strip, cells)) or (is_fenced and cells == ["```"]):
            continue
        elif not header:
            header = cells
            if twice := [name for name, count in Counter(header).items() if name.strip() and count > 1]:
                raise BadFileError(
                    f"two columns are named {twice[0][:40]!r}. The first row must name each column once."
                )
        elif cells == header or cells == ["\ufeff" + header[0], *header[1:]]:  # as in files joined with `cat`
            yield line, BadRecordError("it repeats the header")
        elif len(header) == 1:  # a lone column has no separator, so its commas may come unquoted
            yield line, {header[0]: separator.join(cells)}
        elif any(map(str.strip, cells[len(header) :])):
            yield line, BadRecordError(f"{len(cells)} cells under a header of {len(header)}")
        else:
            yield line, dict(zip(header, cells, strict=False))


def _cells(
    numbered: Iterable[tuple[int, str]], separator: str, spaced: bool
) -> Iterator[tuple[int, list[str] | BadRecordError]]:
    taken: list[tuple[int, str]] = []  # the lines of the row in hand

    def feed() -> Iterator[str]:
        chars = 0
        for number, text in numbered:
            chars = chars * bool(taken) + len(text)
            check_size(chars)
            taken.append((number, text))
            yield text

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True)
    width = 0
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Only spreadsheets quote in a TSV. Elsewhere a quote is text, and each line is a whole row.
            plain = [(number, text.removesuffix("\n").split("\t")) for number, text in taken if separator == "\t"]
            if plain and all(len(cells) == width for _, cells in plain if cells != [""]):
                yield from plain
            else:
                first, last = taken[0][0], taken[-1][0]
                yield first, BadRecordError(f"a misplaced or unclosed quote, up to line {last} ({error})")
        else:
            width = width or len(cells)
            yield taken[0][0], cells
