"""Excel and OpenDocument spreadsheets. Each sheet is a table, and gives the rows that its CSV file would."""

import datetime
import itertools
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineSheet, CalamineWorkbook, PasswordError, SheetTypeEnum, SheetVisibleEnum

from uzaleat.data.readers.containers import ENCRYPTED, check_zip, read_as
from uzaleat.data.readers.pack_rows import NumberingReader
from uzaleat.data.readers.rows import BadFileError, Row, SheetLine, check_room
from uzaleat.data.readers.tables import HEAD_ROWS, header_index, is_empty, named_rows
from uzaleat.data.records import BadRecordError
from uzaleat.errors import UzaleatError

COST_OF_XML_BYTE, COST_OF_BINARY_BYTE = 3, 12  # in memory: calamine holds a sheet whole


class SheetReader(NumberingReader):
    """Reads every visible sheet of a workbook, each under its own header."""

    def numbered_rows(self, path: Path) -> Iterator[Row]:
        with read_as("a spreadsheet"), _open(path) as book:
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            for about in sheets:
                rows = _table(book.get_sheet_by_name(about.name, load_merged_cells=False))
                if len(sheets) > 1:
                    rows = _among_several(rows, about.name, is_hidden=about.visible != SheetVisibleEnum.Visible)
                for line, row in rows:
                    yield line, UzaleatError(str(row)) if isinstance(row, BadRecordError) else row


def _open(path: Path) -> CalamineWorkbook:
    with path.open("rb") as file:
        xml_bytes = check_zip(path) if file.read(2) == b"PK" else 0
    check_room(max(COST_OF_XML_BYTE * xml_bytes, COST_OF_BINARY_BYTE * path.stat().st_size * (not xml_bytes)))
    try:
        return CalamineWorkbook.from_path(path)
    except PasswordError as error:
        raise BadFileError(ENCRYPTED) from error


def _table(sheet: CalamineSheet) -> Iterator[Row]:
    if sheet.start is None:
        return
    numbered = ((line, list(map(_cell_text, row))) for line, row in enumerate(sheet.iter_rows(), 1))
    filled = ((line, cells) for line, cells in numbered if not is_empty(cells))
    head = list(itertools.islice(filled, HEAD_ROWS))
    if len(head) == 1:
        yield head[0][0], BadRecordError("it is a header with no rows below it")
    yield from named_rows(itertools.chain(head[header_index([cells for _, cells in head]) :], filled))


def _among_several(rows: Iterator[Row], name: str, is_hidden: bool) -> Iterator[Row]:
    """The rows of one sheet of several. A sheet that is left out counts as one skipped row, so it is reported."""

    def place(number: int) -> SheetLine:
        line = SheetLine(number)
        line.sheet = name
        return line

    try:
        for number, row in rows:
            if is_hidden:
                raise BadFileError("it is hidden. Unhide it to read it.")
            yield place(number), row
    except BadFileError as error:
        yield place(1), BadRecordError(f"the whole sheet, as {str(error).rstrip('.')}")


def _cell_text(value: object) -> str:
    """As a spreadsheet shows a cell that has no format of its own, but with dates in ISO 8601."""
    match value:
        case str():
            return value.replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return str(value).upper()
        case float():
            return f"{value:.15g}"
        case datetime.timedelta():
            minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
