"""Opens a model file. Tensors are read a piece at a time, or mapped, when they are asked for."""

import copy
import json
import math
import shlex
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.modelfile.container import (
    CODES,
    LENGTH_BYTES,
    MAX_AXES,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    PIECE_BYTES,
    Content,
    Entry,
    byte_count,
    parse_header,
)
from uzaleat.system.files import OpenFile

FORMAT_VERSION = 8
VERSION_KEY, FACTS_KEY = "uzaleat.format", "uzaleat.facts"
SLOTS = "checkpoint.0", "checkpoint.1"
STAMP = struct.Struct("<QQI")  # that ends a slot: its number, and the length and CRC-32 of its content


def is_ours(path: Path) -> bool:
    """By its opening, so that one of our files that was cut short is told from a file that never was one."""
    with path.open("rb") as file:
        opening = file.read(2**16)
    return opening[8:9] == b"{" and (b'"uzaleat.' in opening or b'{"__metadata__":{"uzaleat.'.startswith(opening[8:]))


def _unreadable(path: Path) -> UzaleatError:
    if not (size := path.stat().st_size):
        return UzaleatError(f"{path} is empty, so it holds no model; delete it, or name another --model")
    if is_ours(path):
        return UzaleatError(f"{path} is cut off or damaged, at {size:,} bytes; copy it again")
    if path.suffix in (".gutr", ".py", ".so"):
        flag = "--model-so" if path.suffix == ".so" else "--plugin"
        return UzaleatError(f"{path} is not a uzaLEAT model file, but a model's code; use {flag} {path}")
    with path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return UzaleatError(
                f"{path} is a GGUF file, which is only ever read; to tune it, give it as --from, and name a new --model"
            )
    return UzaleatError(f"{path} is not a uzaLEAT model file; {_instead(path, ', or its plugin with --model-so')}")


def _instead(path: Path, more: str = "") -> str:
    is_part = path.suffix in (".json", ".safetensors") and path.with_name("config.json").is_file()
    return f"name its folder, {path.parent}" if is_part else f"name another --model{more}"


class Checkpoint:
    """It keeps the file open, so its tensors stay the same when a run replaces the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            if not path.is_file():
                what = "is not a file" if path.exists() else "does not exist; train it first, or name another --model"
                if path.name and (near := path.with_name(f"{path.name}.uleat")).is_file():
                    what = f"is not a model file; did you mean {near}?"
                elif path.suffix == ".gguf" and not path.exists():
                    what = "does not exist"
                elif (path / "config.json").exists():
                    what += f". For a Hugging Face model, first run: uzaleat import {shlex.quote(str(path))}"
                elif path.is_dir():
                    what += ", and has no config.json, as a Hugging Face folder would"
                raise UzaleatError(f"{path} {what}")
            self._file = OpenFile(path.open("rb"))
            self._size = self._file.size()
        self._entries: dict[str, Entry] = {}  # their bytes count from the start of the file
        self._open(0, self._size)
        if SLOTS[0] in self:
            self._file.lock_shared()
            self._open(*self._latest_slot())

    def _latest_slot(self) -> tuple[int, int]:
        stamped = []
        for name in SLOTS:
            if math.prod(self.shape(name, "uint8")) >= STAMP.size:
                _, _, start, stop = self._entries[name]
                stamped.append((*STAMP.unpack(self._file.read(stop - STAMP.size, STAMP.size)), start, stop))
        for _, length, checksum, start, stop in sorted(stamped, reverse=True):
            pieces = self._pieces(start, min(start + length, stop), "uint8")
            if 0 < length < stop - start and reduce(lambda crc, x: zlib.crc32(x.data, crc), pieces, 0) == checksum:
                return start, start + length
        raise self.damaged("neither of its checkpoints is whole")

    def nested(self, name: str) -> "Checkpoint":
        """The model file that one of this file's tensors holds. Any weight that it lacks is this one's."""
        self.shape(name, "uint8")
        inner, entry = copy.copy(self), self._entries[name]
        inner._open(entry.start, entry.stop)
        return inner

    def _open(self, start: int, stop: int) -> None:
        path, self._start, self._stop = self.path, start, stop
        with self._reading():
            metadata = self._read_header()
        if VERSION_KEY not in metadata:
            raise UzaleatError(f"{path} is a safetensors file, but not a uzaLEAT model; {_instead(path)}")
        if metadata[VERSION_KEY] not in map(str, range(1, FORMAT_VERSION + 1)):
            raise UzaleatError(
                f"{path} has format version {metadata[VERSION_KEY][:20]}, and this uzaLEAT reads up to version "
                f"{FORMAT_VERSION}; upgrade uzaLEAT"
            )
        self.version = int(metadata[VERSION_KEY])
        self.is_current = self.version == FORMAT_VERSION
        try:
            self.facts: dict[str, Any] = json.loads(metadata[FACTS_KEY])
        except (KeyError, ValueError, RecursionError) as error:
            raise self.damaged("its header cannot be read") from error

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UzaleatError(f"cannot read {self.path}: {error.strerror or error}") from error

    def _read_header(self) -> dict[str, str]:
        length = int.from_bytes(self._file.read(self._start, LENGTH_BYTES), "little")
        first = self._start + LENGTH_BYTES + length
        data_bytes = self._stop - first
        if data_bytes < 0 or (length > MAX_HEADER_BYTES and not is_ours(self.path)):
            raise _unreadable(self.path)
        if length > MAX_HEADER_BYTES:
            raise UzaleatError(f"{self.path} has a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        try:
            header = self._file.read(self._start + LENGTH_BYTES, length)
            metadata, entries = parse_header(header, data_bytes)
        except ValueError as error:
            raise _unreadable(self.path) from error
        if len(entries) > MAX_TENSORS:
            raise UzaleatError(f"{self.path} has {len(entries):,} tensors, and the limit is {MAX_TENSORS:,}")
        self._entries = {name: entry for name, entry in self._entries.items() if name.startswith("weights.")}
        self._entries |= {name: e._replace(start=first + e.start, stop=first + e.stop) for name, e in entries.items()}
        return metadata

    def damaged(self, reason: str) -> UzaleatError:
        return UzaleatError(f"{self.path} is damaged: {reason}")

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def shape(self, name: str, dtype: str, expected: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """That of a tensor, which must be there, and be of this kind."""
        if name not in self._entries:
            raise self.damaged(f"it has no tensor {name!r}")
        code, shape, start, stop = self._entries[name]
        if code != CODES[dtype] or expected not in (None, shape):
            wanted = CODES[dtype] + (f" {list(expected)}" if expected else "")
            raise self.damaged(f"{name!r} is {code[:20]} {list(shape[:MAX_AXES])}, not {wanted}")
        if len(shape) > MAX_AXES or stop - start != byte_count(dtype, shape):
            raise self.damaged(f"the bytes of {name!r} do not make its shape")
        return shape

    def pieces(self, name: str, dtype: str, shape: tuple[int, ...] | None = None) -> Iterator[Array]:
        """A tensor's values, flat and in order."""
        self.shape(name, dtype, shape)
        entry = self._entries[name]
        return self._pieces(entry.start, entry.stop, dtype)

    def contents(self) -> dict[str, Content]:
        """All its tensors, to be written to another file."""
        dtypes = {code: dtype for dtype, code in CODES.items()}
        return {
            name: Content(dtypes[entry.code], entry.shape, self.pieces(name, dtypes[entry.code]))
            for name, entry in self._entries.items()
            if entry.code in dtypes
        }

    def as_tensor(self) -> Content:
        """The whole file, to be nested in another."""
        return Content("uint8", (self._stop - self._start,), self._pieces(self._start, self._stop, "uint8"))

    def _pieces(self, first: int, stop: int, dtype: str) -> Iterator[Array]:
        for start in range(first, stop, PIECE_BYTES):
            size = min(PIECE_BYTES, stop - start)
            with self._reading():
                piece = self._file.read(start, size)
            if len(piece) < size:
                raise self.damaged("it was cut off while it was being read")
            yield np.frombuffer(piece, dtype)

    def tensor(self, name: str, dtype: str, shape: tuple[int, ...] | None = None, rows: slice = slice(None)) -> Array:
        """Or that range of its first axis."""
        shape = self.shape(name, dtype, shape)
        first, stop, _ = rows.indices(math.prod(shape[:1]))
        values = np.empty((stop - first, *shape[1:]) if shape else (), dtype)
        self.read_into(name, first * byte_count(dtype, shape[1:]), values)
        return values

    def read_into(self, name: str, offset: int, values: Array) -> None:
        """Fills a dense array with a tensor's bytes from `offset` on."""
        with self._reading():
            count = self._file.read_into(self._entries[name].start + offset, values.reshape(-1).data)
        if count < values.nbytes:
            raise self.damaged("it was cut off while it was being read")

    def mapped(self, tensors: Iterable[tuple[str, tuple[int, ...], str]]) -> Iterator[Array]:
        """For each name, shape and type, the file's own pages. Writing to them changes only this process's copy."""
        with self._reading():
            if self._file.size() != self._size:
                raise self.damaged("it was cut off while it was being read")
            pages = self._file.mapped(copy_on_write=True)
        for name, shape, dtype in tensors:
            self.shape(name, dtype, shape)
            yield np.require(np.ndarray(shape, dtype, pages, self._entries[name].start), None, "A")
