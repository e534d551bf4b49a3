"""Reads a GGUF file's keys and its list of tensors, and then rows of a tensor as they are asked for.

The file is only ever read, and never mapped, so its pages do not count as this process's memory. No count or length
in it is believed before it has been checked against the file's size.
"""

import math
import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.system.files import OpenFile
from uzaleat.untrusted import visible

MAGIC = b"GGUF"
SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
# Many times what the largest published files have.
MAX_HEADER, MAX_KEYS, MAX_TENSORS, MAX_ITEMS, MAX_NAME, MAX_AXES = 2**28, 2**14, 2**16, 2**22, 2**16, 4

_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?", 10: "<u8", 11: "<i8", 12: "<f8"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_AHEAD = 2**20  # bytes of the header that are read at once


def is_gguf(path: Path) -> bool:
    """By its first bytes, whatever its name."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        return False


def damaged(title: str, reason: str) -> UzaleatError:
    return UzaleatError(f"{title} is a damaged GGUF file: {visible(reason)}")


def _cut_off(title: str, reason: str) -> UzaleatError:
    return UzaleatError(f"{title} is cut off or damaged: {visible(reason)}. Download or copy it again")


@dataclass(frozen=True)
class GgufTensor:
    """It keeps its file open, and not the file's keys."""

    name: str
    type: str  # as GGUF names it, such as "Q4_K" or "F32"
    shape: tuple[int, ...]  # in NumPy's order, so a row is along the last axis
    start: int  # in the file
    row_bytes: int
    file: OpenFile
    title: str

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def read(self, rows: slice = slice(None)) -> Array:
        """The bytes of a range of its rows, [rows, bytes of a row]."""
        first, stop, _ = rows.indices(self.rows)
        raw = np.empty((max(stop - first, 0), self.row_bytes), np.uint8)
        try:
            count = self.file.read_into(self.start + first * self.row_bytes, raw.data)
        except OSError as error:
            raise UzaleatError(f"cannot read {self.title}: {error.strerror}") from error
        if count < raw.nbytes:
            raise _cut_off(self.title, f"it now ends within the tensor {self.name:.100}")
        return raw

    def values(self, rows: slice = slice(None)) -> Array:
        """A range of its rows in fp32, [rows, columns]."""
        return self.values_of(self.read(rows))

    def values_of(self, raw: Array) -> Array:
        import gguf

        try:
            with np.errstate(all="ignore"):
                values: Array = gguf.dequantize(raw, gguf.GGMLQuantizationType[self.type])
        except NotImplementedError:
            raise UzaleatError(
                f"{self.title} has the tensor {visible(self.name):.100} in the type {self.type}, which cannot be read"
            ) from None
        if not np.isfinite(values).all():
            raise self.not_finite()
        return values

    def not_finite(self) -> UzaleatError:
        return damaged(self.title, f"the tensor {self.name:.100} has numbers that are not finite")


class _Cursor:
    """Reads the header from its start to its end."""

    def __init__(self, file: OpenFile, title: str) -> None:
        self.file, self.title, self.size = file, title, file.size()
        self._buffer, self._start, self._at = b"", 0, 0

    @property
    def place(self) -> int:
        return self._start + self._at

    def expect(self, count: int, what: str) -> None:
        if self.place + count > self.size:
            raise _cut_off(self.title, f"it has {self.size:,} bytes, and ends within {what}")
        if self.place + count > MAX_HEADER:
            raise damaged(self.title, f"{what} would make its header longer than {MAX_HEADER >> 20} MiB")

    def take(self, count: int, what: str) -> bytes:
        if self._at + count > len(self._buffer):
            self.expect(count, what)
            self._buffer, self._start, self._at = self.file.read(self.place, max(count, _AHEAD)), self.place, 0
            if len(self._buffer) < count:
                raise _cut_off(self.title, f"it ends within {what}")
        self._at += count
        return self._buffer[self._at - count : self._at]

    def whole(self, size: int, what: str, most: int | None = None) -> int:
        number = int.from_bytes(self.take(size, what), "little")
        if most is not None and number > most:
            raise damaged(self.title, f"{what} is {number:,}, and can be at most {most:,}")
        return number

    def name(self, what: str) -> str:
        name = self.take(self.whole(8, f"the length of {what}", MAX_NAME), what).decode(errors="replace")
        if not name.isprintable():
            raise damaged(self.title, f"{what} is no text: {name!a:.80}")
        return name

    def strings(self, count: int, what: str) -> list[str]:
        """A vocabulary has a million of them, so those that lie within the buffer are taken without a call."""
        self.expect(8 * count, what)
        found: list[str] = []
        while len(found) < count:
            found.append(self.take(self.whole(8, what), what).decode(errors="replace"))
            buffer, at, last, length_at = self._buffer, self._at, len(self._buffer) - 8, _LENGTH.unpack_from
            for _ in range(count - len(found)):
                if at > last or (end := at + 8 + length_at(buffer, at)[0]) > last:
                    break
                found.append(buffer[at + 8 : end].decode("utf-8", "replace"))
                at = end
            self._at = at
        return found

    def value(self, what: str) -> Any:
        kind, count = self.whole(4, what), None
        if kind == _ARRAY:
            kind, count = self.whole(4, what), self.whole(8, f"the length of {what}", MAX_ITEMS)
        if kind == _STRING:
            return self.strings(1, what)[0] if count is None else self.strings(count, what)
        if kind not in _NUMBERS:
            raise damaged(self.title, f"{what} has the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[kind])
        numbers = np.frombuffer(self.take(dtype.itemsize * (1 if count is None else count), what), dtype)
        if count is not None:
            return numbers
        return float(str(numbers[0])) if dtype.kind == "f" else numbers[0].item()  # 1e-05, and not 9.99999974e-06


class _Shard(NamedTuple):
    keys: dict[str, Any]
    tensors: list[GgufTensor]


def _read_shard(path: Path, title: str) -> _Shard:
    try:
        cursor = _Cursor(OpenFile(path.open("rb", buffering=0)), title)
        if cursor.file.read(0, len(MAGIC)) != MAGIC:
            raise UzaleatError(f"{title} is no GGUF file: it does not begin with the letters GGUF")
        version = int.from_bytes(cursor.take(8, "its header")[4:], "little")
        if version not in (2, 3):
            kind = "for big-endian machines" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise UzaleatError(f"{title} is a GGUF file {kind}, and only little-endian versions 2 and 3 can be read")
        tensors, keys = cursor.whole(8, "its count of tensors", MAX_TENSORS), dict[str, Any]()
        for _ in range(cursor.whole(8, "its count of keys", MAX_KEYS)):
            if (key := cursor.name("a key's name")) in keys:
                raise damaged(title, f"it has the key {key!r:.100} twice")
            keys[key] = cursor.value(f"the key {key:.100}")
        return _Shard(keys, _tensors(cursor, tensors, keys.get("general.alignment", 32)))
    except OSError as error:
        raise UzaleatError(f"cannot read {title}: {error.strerror}") from error


def _tensors(cursor: _Cursor, count: int, alignment: object) -> list[GgufTensor]:
    import gguf

    title, listed = cursor.title, []
    if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
        raise damaged(title, f"its general.alignment is {alignment!r:.40}, and must be a power of two")
    for _ in range(count):
        name = cursor.name("a tensor's name")
        what = f"the tensor {name:.100}"
        axes = cursor.whole(4, f"the number of axes of {what}", MAX_AXES)
        shape = tuple(reversed([cursor.whole(8, what) for _ in range(axes)])) or (1,)
        number, offset = cursor.whole(4, what), cursor.whole(8, what)
        if number not in gguf.GGML_QUANT_SIZES:
            raise UzaleatError(
                f"{title} has {visible(what)} in the unknown type {number}. It is damaged, or for a fork of llama.cpp, "
                "or newer than the package gguf, which `pip install -U gguf` mends"
            )
        kind, (block, size) = gguf.GGMLQuantizationType(number).name, gguf.GGML_QUANT_SIZES[number]
        if shape[-1] % block or not all(shape):
            raise damaged(title, f"{what} has the shape {list(shape)}, which the type {kind} cannot have")
        if offset % alignment:
            raise damaged(title, f"{what} does not begin at a multiple of {alignment} bytes")
        listed.append((name, kind, shape, offset, shape[-1] // block * size))
    data = cursor.place + -cursor.place % alignment
    tensors = [GgufTensor(name, kind, shape, data + at, n, cursor.file, title) for name, kind, shape, at, n in listed]
    for one, after in pairwise(sorted(tensors, key=lambda tensor: tensor.start)):
        if one.start + one.nbytes > after.start:
            raise damaged(title, f"the tensors {one.name:.100} and {after.name:.100} overlap")
    if (end := max((tensor.start + tensor.nbytes for tensor in tensors), default=0)) > cursor.size:
        raise _cut_off(title, f"it has {cursor.size:,} bytes, and its tensors need {end:,}")
    return tensors


def shard_paths(path: Path) -> list[Path]:
    """All the files that this one's name says it belongs with, in order; or itself alone."""
    if not (match := SHARD_NAME.fullmatch(path.name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [path]
    return [path.with_name(f"{match[1]}-{i + 1:05}-of-{match[3]}.gguf") for i in range(int(match[3]))]


class GgufFile:
    """A file, or all the shards of a split one, of which `path` may be any. `title` names it in errors.

    In `keys`, an array of strings is a list, and one of numbers is a NumPy array.
    """

    def __init__(self, path: Path, title: str) -> None:
        self.title, self.paths = title, [path]
        shards = [named := _read_shard(path, title)]
        count = named.keys.get("split.count", 1)
        if type(count) is not int:
            raise damaged(title, "its split.count is no whole number")
        if count > 1:
            self.paths = shard_paths(path)
            if len(self.paths) != count:
                raise UzaleatError(
                    f"{title} is one of {count:,} shards, which are found by their names: "
                    f"NAME-00001-of-{count:05}.gguf and so on"
                )
            if missing := [one.name for one in self.paths if not one.exists()]:
                raise UzaleatError(f"{title} is one of {count:,} shards, and {visible(missing[0])} is not beside it")
            shards = [named if one == path else _read_shard(one, visible(one.name)) for one in self.paths]
            for number, (one, shard) in enumerate(zip(self.paths, shards, strict=True)):
                if [str(shard.keys.get(f"split.{key}")) for key in ("no", "count")] != [str(number), str(count)]:
                    raise damaged(title, f"{one.name} is not shard {number + 1} of {count}")
        self.keys: dict[str, Any] = shards[0].keys
        self.tensors: dict[str, GgufTensor] = {}
        for tensor in (tensor for shard in shards for tensor in shard.tensors):
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(title, f"it has the tensor {tensor.name:.100} twice")
        if count > 1 and str(self.keys.get("split.tensors.count", len(self.tensors))) != str(len(self.tensors)):
            raise damaged(title, f"its shards have {len(self.tensors):,} tensors, which is not its split.tensors.count")
