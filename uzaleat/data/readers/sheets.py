"""Excel and OpenDocument spreadsheets. Each sheet is a table, and gives the rows that its CSV file would."""

import datetime
import itertools
import re
from array import array
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from zipfile import ZipFile

from python_calamine import CalamineSheet, CalamineWorkbook, PasswordError, SheetTypeEnum, SheetVisibleEnum

from uzaleat.data.readers.containers import ENCRYPTED, check_zip, read_as
from uzaleat.data.readers.pack_rows import NumberingReader
from uzaleat.data.readers.rows import BadFileError, Row, SheetLine, check_expansion, check_room
from uzaleat.data.readers.tables import HEAD_ROWS, header_index, is_empty, is_record, named_rows
from uzaleat.data.records import BadRecordError
from uzaleat.errors import UzaleatError

COST_OF_XML_BYTE, COST_OF_BINARY_BYTE = 3, 12  # in memory: calamine holds a sheet whole
CHUNK_BYTES = 1 << 20

_SHARED_STRING = re.compile(rb"<(?:\w{1,9}:)?si[\s/>]")
_SHARED_CELL = re.compile(rb"""t=["']s["'][^<>]{0,99}>\s*<(?:\w{1,9}:)?v>(\d{1,9})<""")
_ODS_DURATION = re.compile(r"(-?)PT0?(\d+)H(\d\d)M(\d\d)(?:\.\d+)?S")  # calamine parses none of a day or more


class SheetReader(NumberingReader):
    """Reads every visible sheet of a workbook, each under its own header."""

    def numbered_rows(self, path: Path, columns: frozenset[str]) -> Iterator[Row]:
        with read_as("a spreadsheet"), _open(path) as book:
            sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            for about in sheets:
                cells = _cells(
                    book.get_sheet_by_name(about.name, load_merged_cells=False), path.suffix.lower() == ".ods"
                )
                rows = _table(cells, columns, is_alone=len(sheets) == 1)
                if len(sheets) > 1:
                    rows = _among_several(rows, about.name, is_hidden=about.visible != SheetVisibleEnum.Visible)
                for line, row in rows:
                    yield line, UzaleatError(str(row)) if isinstance(row, BadRecordError) else row


def _open(path: Path) -> CalamineWorkbook:
    with path.open("rb") as file:
        xml_bytes = check_zip(path) if file.read(2) == b"PK" else 0
    if xml_bytes:
        _check_shared_strings(path)
    check_room(max(COST_OF_XML_BYTE * xml_bytes, COST_OF_BINARY_BYTE * path.stat().st_size * (not xml_bytes)))
    try:
        return CalamineWorkbook.from_path(path)
    except PasswordError as error:
        raise BadFileError(ENCRYPTED) from error


def _check_shared_strings(path: Path) -> None:
    """An .xlsx file stores a string once, and calamine copies it for each cell that has it."""
    with ZipFile(path) as book:

        def chunks(part: str) -> Iterator[bytes]:
            for name in book.namelist():
                if part in name.lower() and name.lower().endswith(".xml"):
                    with book.open(name) as xml:
                        held = b""  # the start of a tag that a chunk's end has cut
                        while chunk := xml.read(CHUNK_BYTES):
                            end = at if (at := chunk.rfind(b"<", -16)) >= 0 else len(chunk)
                            yield held + chunk[:end]
                            held = chunk[end:]

        sizes, unpacked = array("Q", [0]), 0  # the first is of what precedes the strings
        for chunk in chunks("sharedstrings"):
            rest, *strings = map(len, _SHARED_STRING.split(chunk))
            sizes[-1] += rest
            sizes.extend(strings)
        for chunk in chunks("worksheets/"):
            unpacked += sum(sizes[min(int(index) + 1, len(sizes) - 1)] for index in _SHARED_CELL.findall(chunk))
            check_expansion(unpacked, path.stat().st_size)


def _cells(sheet: CalamineSheet, is_ods: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, with their numbers."""
    for line, row in enumerate(sheet.iter_rows() if sheet.start else (), 1):
        if not is_empty(cells := [_cell_text(value, is_ods) for value in row]):
            yield line, cells


def _table(filled: Iterator[tuple[int, list[str]]], columns: frozenset[str], is_alone: bool) -> Iterator[Row]:
    head = list(itertools.islice(filled, HEAD_ROWS))
    head = head[header_index(head, columns) :]
    if len(head) == 1:
        yield head[0][0], BadRecordError("it is a header with no rows below it")
    elif head and not is_alone and is_record(head[0][1], columns):  # alone, it is refused with advice, as CSV is
        for line, _ in itertools.chain(head, filled):
            yield line, BadRecordError("its sheet has no header; name the columns in a first row")
    else:
        yield from named_rows(itertools.chain(head, filled))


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


def _cell_text(value: object, is_ods: bool) -> str:
    """As a spreadsheet shows a cell that has no format of its own, but with dates in ISO 8601."""
    match value:
        case str() if is_ods and (duration := _ODS_DURATION.fullmatch(value)):
            return duration.expand(r"\1\2:\3:\4")
        case str():
            return value.replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return str(value).upper()
        case float() if 1e-15 <= abs(value) < 1e-4:  # which Python would write with an exponent
            return f"{Decimal(f'{value:.15g}'):f}"
        case float():
            return f"{value:.15g}"
        case datetime.timedelta():
            minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
