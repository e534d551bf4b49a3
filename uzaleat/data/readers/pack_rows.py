"""Readers found by entry point, ours and those of packs: their interface, and the checks on their rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from importlib.machinery import EXTENSION_SUFFIXES, SOURCE_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from uzaleat.data.readers.rows import MAX_DEPTH, BadFileError, Row, check_expansion, check_size
from uzaleat.data.records import BadRecordError
from uzaleat.errors import UzaleatError
from uzaleat.packs import HOST, Entry
from uzaleat.system.cache import file_hash

_CODE_SUFFIXES = (*SOURCE_SUFFIXES, *EXTENSION_SUFFIXES)
_LIBRARIES = "mammoth", "pypdfium2", "python-calamine", "selectolax"  # of the built-in readers


class Reader(ABC):
    """Reads one format of data. Its entry point, in `uzaleat.readers`, is named as the files' ending, with no dot."""

    @abstractmethod
    def rows(self, path: Path, encoding: str | None) -> Iterable[Mapping[str, Any] | str | UzaleatError]:
        """Yields the file's rows, the same on each call: dicts of columns, or texts. `encoding` is --encoding.

        Yield a UzaleatError in place of a bad row to skip it, and raise one to give up the file.
        """

    def write_sample(self, path: Path) -> list[Mapping[str, Any] | str] | None:
        """For `uzaleat check`: writes a small file, and returns the rows that it holds. None if it cannot write one."""
        return None


class NumberingReader(Reader):
    """A reader that knows where in its file each row lies."""

    @abstractmethod
    def numbered_rows(self, path: Path, columns: frozenset[str]) -> Iterator[Row]:
        """`columns` are those that flags name."""

    def rows(self, path: Path, encoding: str | None) -> Iterator[Any]:
        return (row for _, row in self.numbered_rows(path, frozenset()))


def load_reader(entry: Entry) -> Reader:
    kind = entry.load_class(Reader)
    with entry.blamed("as it was made"):
        reader: Reader = kind()
    return reader


def pack_rows(entry: Entry, path: Path, encoding: str | None, columns: frozenset[str] = frozenset()) -> Iterator[Row]:
    """Numbered from 1. Whatever goes wrong in the pack counts against this file alone."""
    packed, unpacked = path.stat().st_size, 0
    try:
        reader = load_reader(entry)
        with entry.blamed("in rows", passing=(UzaleatError, BadFileError, MemoryError)):
            if isinstance(rows := reader.rows(path, encoding), str | Mapping):
                raise entry.fault("in rows", f"returned one {type(rows).__name__}; it must yield its rows")
            numbered = (
                reader.numbered_rows(path, columns) if isinstance(reader, NumberingReader) else enumerate(rows, 1)
            )
            for number, row in numbered:
                if not isinstance(row, Mapping | str | UzaleatError):
                    raise entry.fault("in rows", f"yielded a {type(row).__name__}; a row must be a dict or a str")
                copy = PlainCopy(row)
                check_expansion(unpacked := unpacked + copy.size, packed)
                yield number, copy.value
    except UzaleatError as error:
        raise BadFileError(str(error) or f"{entry} refuses it.") from error


class PlainCopy:
    """A row in JSON's types and bytes, within the limits. It is a copy, since a reader may fill one dict many times."""

    def __init__(self, row: object) -> None:
        self.size = 0  # its characters, and one for each value
        try:
            self.value = BadRecordError(str(row)) if isinstance(row, UzaleatError) else self._of(row, 0)
        except BadRecordError as error:
            self.value = error
        self.size = max(self.size, 1)

    def _of(self, value: Any, depth: int) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, bytearray | memoryview):
            value = bytes(value)
        self.size += 1 + (len(value) if isinstance(value, str | bytes) else 0)
        check_size(self.size)
        if not isinstance(value, Mapping | list | tuple):
            return value if isinstance(value, str | bytes | int | float | Decimal) else None
        if depth == MAX_DEPTH:
            raise BadRecordError(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            return {str(key): self._of(item, depth + 1) for key, item in value.items()}
        return [self._of(item, depth + 1) for item in value]


def code_key(entry: Entry) -> tuple[object, ...]:
    """Names the reader's code in the cache's key, without importing it. An editable install keeps its version."""
    if entry.pack == HOST:  # the cache's own version stands for our code
        from importlib.metadata import distributions

        return entry.full_name, *(found.version for name in _LIBRARIES for found in distributions(name=name))
    files: set[Path] = set()
    with suppress(ImportError, ValueError):  # reading will say what is wrong
        if spec := find_spec(entry.module.partition(".")[0]):
            files = {Path(spec.origin)} if spec.origin else set()
            for folder in spec.submodule_search_locations or ():
                files.update(file for file in Path(folder).rglob("*") if file.name.endswith(_CODE_SUFFIXES))
    return entry.full_name, entry.version, entry.module, entry.attribute, *map(file_hash, sorted(files))
