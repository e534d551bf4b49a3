"""What CSV files and spreadsheets share: finding the header below any title, and naming each row's cells by it."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from uzaleat.data.readers.rows import BadFileError, Row
from uzaleat.data.records import BadRecordError

MAX_TITLE_ROWS = 20
HEAD_ROWS = 2 * MAX_TITLE_ROWS  # that are enough to find the header
MIN_FITTING_SHARE = 0.75  # of the rows below a header, which must have its width

Cells = list[str]
Head = list[tuple[int, Cells]]  # the first rows that are not empty, numbered along with those that are

_USUAL_NAME = re.compile(
    r"(id|text|content|body|document|sentence|prompt|question|query|instruction|input|context|system|user|assistant"
    r"|answer|response|completion|output|solution|message|conversation|option|choice|chosen|rejected|label|category"
    r"|sentence[12]|premise|hypothesis|anchor|positive|negative|passage|score)s?"
)
_NAME = re.compile(r"(?=.*[^\W\d])[^\n\t,;]{1,64}(?<![.!:。])")  # no number, date, sentence or caption
_SENTENCE = re.compile(r"(?s).* .*[.!?]|.*[。！？]|.{65,}")


def is_empty(cells: Cells) -> bool:
    return not any(map(str.strip, cells))


def header_index(head: Head, columns: frozenset[str]) -> int:
    """Which of the rows is the header. `columns` are the folded names that flags give, which overrule its looks."""
    likely = _likely_header(head)
    indexes = (likely, *range(min(len(head), MAX_TITLE_ROWS + 1))) if head else ()
    return next((index for index in indexes if _has_columns(head[index][1], columns)), likely)


def is_record(cells: Cells, columns: frozenset[str]) -> bool:
    """Whether a row in a header's place is data: half of its cells are sentences, and it has no known name."""
    sentences = sum(bool(_SENTENCE.fullmatch(cell.strip()[:99])) for cell in cells)
    is_named = _usual_names(cells) or (columns and _has_columns(cells, columns))
    return 2 * sentences >= len(_filled(cells)) and not is_named


def _has_columns(cells: Cells, columns: frozenset[str]) -> bool:
    return columns <= {cell.strip().casefold() for cell in cells}


def _likely_header(numbered: Head) -> int:
    """In doubt it is the first row."""
    head = [cells for _, cells in numbered]
    if len(head) > 2 and _is_second_header(*head[:2]) and len(_filled(head[1])) > len(_filled(head[0])):
        return 1  # the first names groups of columns
    if not head or _usual_names(head[0]):
        return 0
    candidates = range(1, min(len(head) - 1, MAX_TITLE_ROWS + 1))
    known = (index for index in candidates if _is_known_header(head, index))
    full = (index for index in candidates if _is_full_row(head, index, numbered[index][0] > numbered[index - 1][0] + 1))
    return next(itertools.chain(known, full), 0)


def _is_second_header(header: Cells, cells: Cells) -> bool:
    """Whether the row below a header has usual names of columns too."""
    return _usual_names(header) > 0 and _usual_names(cells) > 1 and _is_names(cells)


def _is_known_header(head: list[Cells], index: int) -> bool:
    """Whether the row has the usual names of columns, and the first row is no header of one-word names itself."""
    first, width = _filled(head[0]), len(_filled(head[index]))
    may_be_header = len(first) >= width and all(map(str.isalnum, (cell.replace("_", "") for cell in first)))
    is_wide_enough = width > 1 or all(len(_filled(row)) == 1 for row in head[:index])
    return _usual_names(head[index]) >= min(width, 2) and is_wide_enough and not may_be_header


def _is_full_row(head: list[Cells], index: int, follows_gap: bool) -> bool:
    """Whether the row holds names, and those below have its width. Those above are narrower, or set apart from it."""
    first, header, below = head[0], head[index], head[index + 1 :]
    width, end = len(_filled(header)), _end(header)
    fitting = sum(_end(row) <= end <= len(row) for row in below)
    return (
        width > 1
        and _is_names(header)
        and (len(_filled(first)) == 1 or not _is_names(first))
        and all(len(_filled(row)) < width + follows_gap and _end(row) < end + follows_gap for row in head[:index])
        and fitting >= MIN_FITTING_SHARE * len(below)
        and any(len(_filled(row)) > 1 for row in below)
    )


def _filled(cells: Cells) -> Cells:
    return [cell for cell in cells if cell.strip()]


def _end(cells: Cells) -> int:
    """The column of the last cell that holds something, from 1."""
    return max((column for column, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _usual_names(cells: Cells) -> int:
    return len({name for cell in cells if _USUAL_NAME.fullmatch(name := cell[:64].strip().lower())})


def _is_names(cells: Cells) -> bool:
    names = [cell.strip() for cell in _filled(cells)]
    return len(set(names)) == len(names) and all(map(_NAME.fullmatch, names))


def named_rows(rows: Iterable[tuple[int, Cells | BadRecordError]], separator: str = "") -> Iterator[Row]:
    """The rows that follow the first, which is the header, each as a dict. `separator` is that of a CSV file."""
    header: Cells = []
    count = 0  # of the rows that are not empty
    for line, cells in rows:
        if isinstance(cells, BadRecordError):
            if not header:
                raise BadFileError(f"its header has {cells}. Mend line {line}.")
            yield line, cells
        elif is_empty(cells):
            continue
        elif (count := count + 1) == 1:
            header = cells
            if twice := [name for name, count in Counter(header).items() if name.strip() and count > 1]:
                raise BadFileError(f"two columns are named {twice[0][:40]!r}. The header must name each column once.")
        elif cells == header or cells == ["\ufeff" + header[0], *header[1:]]:  # as in files joined with `cat`
            yield line, BadRecordError("it repeats the header")
        elif count == 2 and len(header) > 1 and _is_second_header(header, cells):
            yield line, BadRecordError("it is a second row of the header")
        elif len(header) == 1:  # a lone column has no separator, so its commas may come unquoted
            yield line, {header[0]: separator.join(cells)}
        elif not is_empty(cells[len(header) :]):
            yield line, BadRecordError(f"{len(cells)} cells under a header of {len(header)}")
        else:
            yield line, dict(zip(header, cells, strict=False))
