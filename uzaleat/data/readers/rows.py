"""What all readers share: the row that each gives, the limits on a file, and decompression."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

MAX_ROW_CHARS = 1 << 27
MAX_DEPTH = 100
MAX_EXPANSION = 500  # of a compressed file, once it has given more than FREE_BYTES
FREE_BYTES = 1 << 28

ENCODING_ADVICE = "Name its encoding with --encoding (such as cp1252, cp1251 or utf-16), or save it as UTF-8 text."

Row = tuple[int, Any]  # the line, and the parsed value or a BadRecordError


class SheetLine(int):
    """The number of a row in a workbook that has several sheets."""

    sheet = ""


def in_sheet(line: int) -> str:
    """What a message about this line must add, to say where it is."""
    return f" (sheet {line.sheet})" if isinstance(line, SheetLine) else ""


class BadFileError(Exception):
    """A file cannot be read on. The text gives the cause and the next step, but not the path."""


def check_size(chars: int, quote_line: int | None = None) -> None:
    if chars > MAX_ROW_CHARS:
        advice = f"Split it up, or close the quote on line {quote_line}" if quote_line else "Split it up"
        raise BadFileError(f"one record is longer than the limit of {MAX_ROW_CHARS:,} characters. {advice}.")


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(FREE_BYTES, MAX_EXPANSION * packed):
        raise BadFileError(
            f"it unpacks to more than the limit of {MAX_EXPANSION} times its size. "
            "If that is meant, save it without compression."
        )


def check_room(size: int) -> None:
    """Raises MemoryError unless `size` more bytes fit. Native libraries that run out would abort the process."""
    bytes(size)  # whose pages are never touched


def check_is_text(text: str) -> None:
    """Refuses binary and UTF-16 content by its NUL bytes. A stray NUL is allowed."""
    if text.count("\0") > 1 + len(text) // 100:
        raise BadFileError(f"it holds NUL bytes, so it is binary or UTF-16. {ENCODING_ADVICE}")


def lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARS + 1):
        check_size(len(line))
        yield line


def _open_zstd(raw: io.BufferedReader) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(raw, "zstd")


_OPENERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".zst": _open_zstd, ".bz2": bz2.open, ".xz": lzma.open}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


class _Unpacked(io.RawIOBase):
    def __init__(self, raw: io.BufferedReader) -> None:
        self._raw, self._stream = raw, _OPENERS[Path(raw.name).suffix.lower()](raw)
        self._given = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self._given += count
        check_expansion(self._given, self._raw.tell())
        return count


@contextmanager
def open_text(raw: io.BufferedReader, encoding: str | None) -> Iterator[TextIO]:
    codec = codecs.lookup(encoding or "utf-8").name
    try:
        stream = io.BufferedReader(_Unpacked(raw), 1 << 16) if is_compressed(Path(raw.name)) else raw
        with io.TextIOWrapper(stream, "utf-8-sig" if codec == "utf-8" else codec) as text:
            yield text
    except UnicodeError as error:
        raise BadFileError(f"it is not {codec.upper()} text. {ENCODING_ADVICE}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadFileError(f"it is damaged or cut off ({error}). Copy or download it again.") from error


def text_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    with path.open("rb") as raw, open_text(raw, encoding) as text:
        while chunk := text.read(1 << 18):
            yield chunk
