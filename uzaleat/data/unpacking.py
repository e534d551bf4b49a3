"""A file's bytes as text, through its compression if it has one."""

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

from uzaleat.data.rows import ENCODING_ADVICE, BadFileError, check_expansion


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
