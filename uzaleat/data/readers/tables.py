"""What CSV files and spreadsheets share: finding the header below any title, and naming each row's cells by it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from uzaleat.data.readers.rows import BadFileError, Row
from uzaleat.data.records import BadRecordError

MAX_TITLE_ROWS = 20
HEAD_ROWS = 2 * MAX_TITLE_ROWS  # that are enough to find the header
MIN_FITTING_SHARE = 0.75  # of the rows below a header, which must have its width

Cells = list[str]

_USUAL_NAME = re.compile(
    r"(id|text|content|body|document|sentence|prompt|question|query|instruction|input|context|system|user|assistant"
    r"|answer|response|completion|output|solution|message|conversation|option|choice|chosen|rejected|label|category"
    r"|sentence[12]|premise|hypothesis|anchor|positive|negative|passage|score)s?"
)
_NAME = re.compile(r"(?=.*[^\W\d])[^\n\t,;]{1,64}(?<![.!:。])")  # no number, date, sentence or caption


def is_empty(cells: Cells) -> bool:
    return not any(map(str.strip, cells))


def header_index(head: list[Cells]) -> int:
    """Which of a table's first rows, none of them empty, is its header. In doubt it is the first."""
    if not head or _usual_names(head[0]):
        return 0
    candidates = range(1, min(len(head) - 1, MAX_TITLE_ROWS + 1))
    found = (index for test in (_is_known_header, _is_first_full_row) for index in candidates if test(head, index))
    return next(found, 0)


def _is_known_header(head: list[Cells], index: int) -> bool:
    """Whether the row has the usual names of columns, and the first row is no header of one-word names itself."""
    first, width = _filled(head[0]), len(_filled(head[index]))
    may_be_header = len(first) >= width and all(map(str.isalnum, (cell.replace("_", "") for cell in first)))
    is_wide_enough = width > 1 or all(len(_filled(row)) == 1 for row in head[:index])
    return _usual_names(head[index]) >= min(width, 2) and is_wide_enough and not may_be_header


def _is_first_full_row(head: list[Cells], index: int) -> bool:
    """Whether the row holds names, the rows above it are narrower, and those below have its width."""
    first, header, below = head[0], head[index], head[index + 1 :]
    width, end = len(_filled(header)), _end(header)
    fitting = sum(_end(row) <= end <= len(row) for row in below)
    return (
        _is_names(header)
        and (len(_filled(first)) == 1 or not _is_names(first))
        and all(len(_filled(row)) < width and _end(row) < end for row in head[:index])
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
    for line, cells in rows:
        if isinstance(cells, BadRecordError):
            if not header:
                raise BadFileError(f"its header has {cells}. Mend line {line}.")
            yield line, cells
        elif is_empty(cells):
            continue
        elif not header:
            header = cells
            if twice := [name for name, count in Counter(header).items() if name.strip() and count > 1]:
                raise BadFileError(f"two columns are named {twice[0][:40]!r}. The header must name each column once.")
        elif cells == header or cells == ["\ufeff" + header[0], *header[1:]]:  # as in files joined with `cat`
            yield line, BadRecordError("it repeats the header")
        elif len(header) == 1:  # a lone column has no separator, so its commas may come unquoted
            yield line, {header[0]: separator.join(cells)}
        elif not is_empty(cells[len(header) :]):
            yield line, BadRecordError(f"{len(cells)} cells under a header of {len(header)}")
        else:
            yield line, dict(zip(header, cells, strict=False))
