"""The file formats by their endings, and the rows of a file in each, with the line where each row starts."""

import io
import os
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TextIO

from uzaleat.data.readers.json_rows import json_rows
from uzaleat.data.readers.pack_rows import pack_rows
from uzaleat.data.readers.rows import (
    BadFileError,
    Row,
    check_expansion,
    check_is_text,
    check_size,
    is_compressed,
    open_text,
)
from uzaleat.data.readers.table_rows import table_rows
from uzaleat.packs import Entry, lookup

TEXT_RECORD_CHARS = 1 << 22  # a longer text file becomes several records

DOCUMENT_FORMATS = "docx", "pdf", "epub", "html", "htm", "xhtml"  # whose readers give running text
TABLE_FORMATS = "csv", "xlsx", "xlsm", "xls", "xlsb", "ods"  # which have a header

_SUFFIXES = {
    "text": ".txt .text .md .markdown .rst",
    "json": ".json .jsonl .ndjson .jsonlines",
    "csv": ".csv .tsv",
    "parquet": ".parquet .pq",
    "document": ".doc .odt .rtf .pages",
    "spreadsheet": ".numbers",
    "archive": ".zip .tar .tgz .7z .rar",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_UNREADABLE = {
    "document": "this kind of document cannot be read. Save or export it as .docx, or as plain text (UTF-8).",
    "spreadsheet": "this kind of spreadsheet cannot be read. Export it as .xlsx, or as CSV (UTF-8).",
    "archive": "an archive cannot be read. Unpack it, and name the folder.",
}
_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*+")
BATCH_BYTES = 1 << 20  # of Parquet, read at a time
MAX_BATCH_ROWS = 256


@dataclass(frozen=True)
class DataFile:
    path: Path
    format: str  # a built-in one, or the name of `reader`
    named: bool  # by the user, so a fault in it is an error; a file found in a folder or by a glob is skipped instead
    reader: Entry | None = None  # found by entry point, and ours or a pack's
    is_code: bool = False  # text that is learned as it is written, whatever it spells
    columns: frozenset[str] = frozenset()  # that flags name, folded; they show which row is a table's header

    @property
    def is_parsed_text(self) -> bool:
        """Whether a built-in parser reads it as decoded text."""
        return not self.reader and self.format in (*_PARSERS, "csv")


def format_of(path: Path) -> tuple[str | None, Entry | None]:
    """By the file's ending: its format, and any `Reader` for it. A pack cannot take text, JSON, CSV or Parquet."""
    suffix = (path.with_suffix("") if is_compressed(path) else path).suffix.lower()
    built_in = _FORMATS.get(suffix)
    if suffix and built_in in (None, *_UNREADABLE) and (reader := lookup("reader", suffix[1:])):
        return suffix[1:], reader
    return built_in, None


def read_rows(raw: io.BufferedReader, file: DataFile, encoding: str | None) -> Generator[Row, None, None]:
    """`raw` is the file, opened."""
    if raw.peek().startswith(b"version https://git-lfs"):
        raise BadFileError("this is a Git LFS pointer: the data was never downloaded. Run `git lfs pull`.")
    if file.is_parsed_text:
        with open_text(raw, encoding) as text:
            yield from table_rows(text, file.columns) if file.format == "csv" else _PARSERS[file.format](text)
    elif not file.reader and file.format in _UNREADABLE:
        raise BadFileError(_UNREADABLE[file.format])
    elif is_compressed(file.path):
        kind = f"a .{file.format} file" if file.reader else "Parquet"
        raise BadFileError(f"{kind} cannot be read through another compression. Unpack it first.")
    else:
        yield from pack_rows(file.reader, file.path, encoding, file.columns) if file.reader else _parquet_rows(raw)


def text_rows(file: TextIO) -> Iterator[Row]:
    line = 1
    while text := file.read(TEXT_RECORD_CHARS) + file.readline(TEXT_RECORD_CHARS):
        check_is_text(text)
        next_line = line + text.count("\n")
        if len(text) < TEXT_RECORD_CHARS:  # the file's end, where editors differ on newlines
            text += "\n"
            text = text[: text.index("\n", len(text.rstrip(" \t\n"))) + 1]
        if not text.isspace():
            yield line, _BLANK_LINES.sub("", text, count=1) if line == 1 else text
        line = next_line


_PARSERS: dict[str, Callable[[TextIO], Iterator[Row]]] = {"text": text_rows, "json": json_rows}


def _as_written(value: Any) -> Any:
    """Parquet gives each struct the fields of all the others in its column, as null. This takes them out again."""
    if isinstance(value, dict):
        return {key: _as_written(item) for key, item in value.items() if item is not None}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _parquet_rows(raw: IO[bytes]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer and no read-ahead, a row group is read page by page, however large it is.
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        packed, unpacked = os.fstat(raw.fileno()).st_size, 0
        check_expansion(sum(group.total_byte_size for group in groups), packed)
        check_size(row_bytes := max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0))
        # A time is never text, and one that Python cannot represent would fail its whole batch.
        columns = [
            column.path
            for column in file.schema
            if column.physical_type != "INT96" and column.logical_type.type not in ("DATE", "TIME", "TIMESTAMP")
        ]
        # The sizes above count a repeated value once, so the first row is weighed too.
        if first := next(file.iter_batches(1, columns=columns, use_threads=False), None):
            row_bytes = max(row_bytes, first.nbytes)
        size = min(MAX_BATCH_ROWS, 1 + BATCH_BYTES // (row_bytes + 1))
        number = 1
        for batch in file.iter_batches(size, columns=columns, use_threads=False):
            unpacked += (held := batch.get_total_buffer_size())
            check_expansion(unpacked, packed)
            if held > 16 * BATCH_BYTES:
                check_size(max(batch.slice(row, 1).nbytes for row in range(len(batch))))
            for at, row in enumerate(batch.to_pylist(), number):
                yield at, {key: _as_written(value) for key, value in row.items()}
            number += len(batch)
    except MemoryError:  # Arrow's own is an ArrowException too, and no fault of the file
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadFileError(f"it cannot be read as Parquet ({cause}). Download or export it again.") from error
