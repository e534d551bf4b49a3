"""The rows of a file in each format, each with the line where it starts."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from uzaleat.data.json_rows import json_rows
from uzaleat.data.records import BadRecordError
from uzaleat.data.rows import MOST_ROW_CHARS, BadFileError, Row, lines

TEXT_RECORD_CHARS = 1 << 22  # a longer text file becomes several records
PARQUET_BATCH_BYTES = 1 << 22

_COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
_SUFFIXES = {
    "text": ".txt .text .md .markdown .rst",
    "json": ".json .jsonl .ndjson",
    "csv": ".csv .tsv",
    "parquet": ".parquet .pq",
    "document": ".pdf .doc .docx .odt .rtf .epub .pages",
    "spreadsheet": ".xls .xlsx .ods .numbers",
    "archive": ".zip .tar .tgz .7z .rar",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_UNREADABLE = {
    "document": "this kind of document cannot be read. Save or export it as plain text (.txt, UTF-8).",
    "spreadsheet": "a spreadsheet cannot be read. Save it as CSV (UTF-8).",
    "archive": "an archive cannot be read. Unpack it, and name the folder.",
}
_BEFORE_HEADER = re.compile(r'[,;"\s]*|sep=.\n')  # an empty row, or the line that tells Excel the separator
_ENCODING_ADVICE = "Name its encoding with --encoding (such as cp1252, cp1251 or utf-16), or save it as UTF-8 text."


def format_of(path: Path) -> str | None:
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower())


def read_rows(raw: io.BufferedReader, kind: str, encoding: str | None) -> Generator[Row, None, None]:
    if raw.peek().startswith(b"version https://git-lfs"):
        raise BadFileError("this is a Git LFS pointer: the data was never downloaded. Run `git lfs pull`.")
    if kind in _UNREADABLE:
        raise BadFileError(_UNREADABLE[kind])
    if kind == "parquet":
        yield from _parquet_rows(raw)
    else:
        with _open_text(raw, encoding) as text:
            yield from {"text": _text_rows, "json": json_rows, "csv": _csv_rows}[kind](text)


def check_text(path: Path, encoding: str | None) -> None:
    """Decodes a whole file, so that one with a bad byte near its end can be skipped before any of it is used."""
    with path.open("rb") as raw, _open_text(raw, encoding) as text:
        while text.read(1 << 20):
            pass


@contextmanager
def _open_text(raw: io.BufferedReader, encoding: str | None) -> Iterator[TextIO]:
    codec = codecs.lookup(encoding or "utf-8").name
    try:
        with io.TextIOWrapper(_decompressed(raw), "utf-8-sig" if codec == "utf-8" else codec) as text:
            yield text
    except UnicodeError as error:
        raise BadFileError(f"it is not {codec.upper()} text. {_ENCODING_ADVICE}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadFileError(f"it is damaged or cut off ({error}). Copy or download it again.") from error


def _decompressed(raw: io.BufferedReader) -> Any:
    match Path(raw.name).suffix.lower():
        case ".gz":
            return gzip.open(raw)
        case ".bz2":
            return bz2.open(raw)
        case ".xz":
            return lzma.open(raw)
        case ".zst":
            import pyarrow

            return pyarrow.CompressedInputStream(raw, "zstd")
    return raw


def _text_rows(file: TextIO) -> Iterator[Row]:
    line = 1
    while text := file.read(TEXT_RECORD_CHARS) + file.readline(TEXT_RECORD_CHARS):
        if "\0" in text:
            raise BadFileError(f"it holds NUL bytes, so it is binary or UTF-16. {_ENCODING_ADVICE}")
        if len(text) < TEXT_RECORD_CHARS:  # the file's end, where editors differ on the last newline
            text = text.rstrip("\n") + "\n"
        if not text.isspace():
            yield line, text
        line += text.count("\n")


def _csv_rows(file: TextIO) -> Iterator[Row]:
    csv.field_size_limit(MOST_ROW_CHARS)
    rest = lines(file)
    before, first = next(((n, line) for n, line in enumerate(rest) if not _BEFORE_HEADER.fullmatch(line)), (0, ""))
    # The header alone decides the separator: cells of prose hold more commas than any row does separators.
    separator = max(",;\t", key=lambda candidate: len(next(csv.reader([first], delimiter=candidate))))
    spaced = f"{separator} " in first
    reader = csv.reader(itertools.chain([first], rest), delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        line = before + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield (
                line,
                BadRecordError(f"a misplaced or unclosed quote, up to line {before + reader.line_num} ({error})"),
            )
            continue
        if not any(map(str.strip, cells)):
            continue
        if not header:
            header = cells
            if twice := [name for name in header if name.strip() and header.count(name) > 1]:
                raise BadFileError(
                    f"two columns are named {twice[0][:40]!r}. The first row must name each column once."
                )
        elif cells == header:
            yield line, BadRecordError("it repeats the header")
        elif len(header) == 1:  # a lone column has no separator, so its commas may come unquoted
            yield line, {header[0]: separator.join(cells)}
        elif any(cells[len(header) :]):
            yield line, BadRecordError(f"{len(cells)} cells under a header of {len(header)}")
        else:
            yield line, dict(zip(header, cells, strict=False))


def _parquet_rows(raw: IO[bytes]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer and no read-ahead, a row group is read page by page, however large it is.
        file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        # A timestamp is never text, and one that Python cannot represent would fail its whole batch.
        columns = [c.path for c in file.schema if c.physical_type != "INT96" and "TIME" not in c.logical_type.type]
        size = min(256, 1 + PARQUET_BATCH_BYTES // (row_bytes + 1))
        batches = file.iter_batches(size, columns=columns, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadFileError(f"it cannot be read as Parquet ({cause}). Download or export it again.") from error
