"""The safetensors layout: a length, a JSON table of tensors, and their bytes.

The safetensors library takes and gives only whole tensors, all at once when it saves, and reads through a mapping whose
pages stay resident. Here a tensor of any size passes through memory a piece at a time.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from uzaleat.graph.tensor import Array

PIECE_BYTES = 2**20
LENGTH_BYTES = 8
ALIGNMENT = 64  # a cache line
METADATA = "__metadata__"
CODES = {"float32": "F32", "int32": "I32", "uint8": "U8"}
HALF_CODES = {"float16": "F16", "uint16": "BF16"}  # for exports. NumPy has no bf16, so that comes as its bits

MAX_HEADER_BYTES = 2**24
MAX_TENSORS = 2**16
MAX_AXES = 32
MAX_TOKENIZER_BYTES = 2**27


class Content(NamedTuple):
    """A tensor that is to be written. Its pieces are taken once, in order."""

    dtype: str
    shape: tuple[int, ...]
    pieces: Iterable[Array]

    @property
    def size(self) -> int:
        return byte_count(self.dtype, self.shape)

    @classmethod
    def of(cls, values: Array) -> "Content":
        return cls(values.dtype.name, values.shape, [values])

    @classmethod
    def of_file(cls, path: Path) -> "Content":
        def pieces() -> Iterator[Array]:
            with path.open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    yield np.frombuffer(piece, np.uint8)

        return cls("uint8", (path.stat().st_size,), pieces())


class Entry(NamedTuple):
    """A tensor in a file. Its bytes count from the end of the header."""

    code: str
    shape: tuple[int, ...]
    start: int
    stop: int


def byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def header_of(metadata: Mapping[str, str], tensors: Mapping[str, Content]) -> bytes:
    table: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, (dtype, shape, _) in _widest_first(tensors):
        start, end = end, end + byte_count(dtype, shape)
        table[name] = {"dtype": (CODES | HALF_CODES)[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    return text + b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)


def _widest_first(tensors: Mapping[str, Content]) -> list[tuple[str, Content]]:
    """So that each lies aligned when the file is mapped, and large ones most likely at a cache line."""

    def order(named: tuple[str, Content]) -> tuple[int, bool]:
        dtype, shape, _ = named[1]
        return -np.dtype(dtype).itemsize, byte_count(dtype, shape) % ALIGNMENT > 0

    return sorted(tensors.items(), key=order)


def container_pieces(header: bytes, tensors: Mapping[str, Content]) -> Iterator[Array]:
    """The bytes of a whole file."""
    yield np.frombuffer(len(header).to_bytes(LENGTH_BYTES, "little") + header, np.uint8)
    for name, content in _widest_first(tensors):
        size = 0
        for piece in content.pieces:
            yield (data := np.ascontiguousarray(piece, content.dtype).reshape(-1).view(np.uint8))
            size += len(data)
        assert size == content.size, f"the pieces of {name} do not add up to its shape"


def write_container(file: BinaryIO, header: bytes, tensors: Mapping[str, Content]) -> None:
    file.writelines(piece.data for piece in container_pieces(header, tensors))


def parse_header(header: bytes, data_bytes: int) -> tuple[dict[str, str], dict[str, Entry]]:
    """The metadata and the tensors. Raises ValueError unless those fill the `data_bytes` that follow, end to end."""
    try:
        table = json.loads(header.decode())
        metadata = {key: text + "" for key, text in (table.pop(METADATA, None) or {}).items()}
        entries = {name: Entry(t["dtype"] + "", tuple(t["shape"]), *t["data_offsets"]) for name, t in table.items()}
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError("not a table of tensors") from error
    if not all(type(n) is int and n >= 0 for e in entries.values() for n in (*e.shape, e.start, e.stop)):
        raise ValueError("a shape or an offset is not a count")
    end = 0
    for start, stop in sorted((entry.start, entry.stop) for entry in entries.values()):
        if not end == start <= stop:
            raise ValueError("the tensors overlap, or leave a gap")
        end = stop
    if end != data_bytes:
        raise ValueError("the tensors do not end where the file does")
    return metadata, entries
