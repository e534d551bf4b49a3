"""The rows of a file in each format, each with the line where it starts."""

import io
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TextIO

from uzaleat.data.readers.json_rows import json_rows
from uzaleat.data.readers.parquet_rows import parquet_rows
from uzaleat.data.readers.rows import BadFileError, Row, check_is_text, is_compressed, open_text
from uzaleat.data.readers.table_rows import table_rows

TEXT_RECORD_CHARS = 1 << 22  # a longer text file becomes several records

_SUFFIXES = {
    "text": ".txt .text .md .markdown .rst",
    "json": ".json .jsonl .ndjson .jsonlines",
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
_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*+")


def format_of(path: Path) -> str | None:
    if is_compressed(path):
        path = path.with_suffix("")
    return _FORMATS.get(path.suffix.lower())


def read_rows(raw: io.BufferedReader, kind: str, encoding: str | None) -> Generator[Row, None, None]:
    if raw.peek().startswith(b"version https://git-lfs"):
        raise BadFileError("this is a Git LFS pointer: the data was never downloaded. Run `git lfs pull`.")
    if kind in _UNREADABLE:
        raise BadFileError(_UNREADABLE[kind])
    if kind == "parquet":
        if is_compressed(Path(raw.name)):
            raise BadFileError("Parquet cannot be read through another compression. Unpack it first.")
        yield from parquet_rows(raw)
    else:
        with open_text(raw, encoding) as text:
            yield from {"text": _text_rows, "json": json_rows, "csv": table_rows}[kind](text)


def _text_rows(file: TextIO) -> Iterator[Row]:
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
