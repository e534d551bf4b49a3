"""A checkpoint's weights, as safetensors or pickled. They are read in pieces, and no file is mapped."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.quantization import Rows, RowsOf
from uzaleat.graph.tensor import Array
from uzaleat.interop.hf.pickles import RefusedError, Strided, is_pickled, pickled_tensors
from uzaleat.interop.hf.repository import Repository
from uzaleat.modelfile.container import LENGTH_BYTES, MAX_AXES, MAX_HEADER_BYTES, PIECE_BYTES, parse_header
from uzaleat.system.files import OpenFile

WHOLE, PICKLED = "model.safetensors", "pytorch_model.bin"  # the first is preferred
INDEX = ".index.json"  # after either name, for the list of its shards
TYPES = {code: np.dtype(name) for code, name in {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}.items()}


class WeightFile:
    def __init__(self, path: Path, title: str) -> None:
        self.title, self._path = title, path
        try:
            self._file = OpenFile(path.open("rb"))
        except OSError as error:
            raise UzaleatError(f"cannot read {title}: {error.strerror}") from error
        if (opening := self._bytes(0, LENGTH_BYTES + 1)).startswith(b"version "):
            raise UzaleatError(f"{title} is only a pointer of Git LFS; fetch the weights with `git lfs pull`")
        try:
            self.metadata, self.entries = ({}, pickled_tensors(path)) if is_pickled(opening) else self._table(opening)
        except ValueError as error:
            raise self._damaged() from error
        except RefusedError as error:
            raise UzaleatError(f"{title} {error}") from error

    def _table(self, opening: bytes) -> tuple[dict[str, str], dict[str, Strided]]:
        """Of safetensors."""
        length = int.from_bytes(opening[:LENGTH_BYTES], "little")
        header = self._bytes(LENGTH_BYTES, length) if length <= MAX_HEADER_BYTES else b""
        metadata, entries = parse_header(header, self._file.size() - LENGTH_BYTES - length)
        tensors = {}
        for name, (code, shape, start, stop) in entries.items():
            width = TYPES[code].itemsize if code in TYPES else 0
            if len(shape) > MAX_AXES or max(shape, default=0) >= 2**63:
                raise ValueError("no tensor has such a shape")
            if width and stop - start != math.prod(shape) * width:
                raise ValueError("a tensor's bytes do not fill its shape")
            strides = tuple(width * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            tensors[name] = Strided(code, shape, strides, LENGTH_BYTES + length + start)
        return metadata, tensors

    def _damaged(self) -> UzaleatError:
        return UzaleatError(f"{self.title} is cut off or damaged; delete {self._path.resolve()}, and fetch it again")

    def _bytes(self, start: int, count: int) -> bytes:
        try:
            data = self._file.read(start, count)
        except OSError as error:
            raise UzaleatError(f"cannot read {self.title}: {error.strerror}") from error
        if len(data) < count:
            raise self._damaged()
        return data

    def _readable(self, name: str) -> Strided:
        """Each number has bytes of its own, so a small file cannot hold a huge tensor."""
        code, shape, strides, _ = tensor = self.entries[name]
        if code not in TYPES:
            raise UzaleatError(f"{self.title} holds {name} as {code:.20}; only fp32, fp16 and bf16 can be imported")
        if not all(shape):
            raise UzaleatError(f"{self.title} is damaged: {name} is empty")
        span = TYPES[code].itemsize
        for stride, length in sorted(zip(strides, shape, strict=True)):
            if length > 1 and stride < span:
                raise UzaleatError(f"{self.title} holds {name} as a view that repeats its numbers; save a clone of it")
            span += (length - 1) * stride
        return tensor

    def dtype(self, name: str) -> str:
        """The precision that a tensor came in: float32, bfloat16 or float16."""
        return {"F16": "float16", "BF16": "bfloat16"}.get(self._readable(name).code, "float32")

    def shape(self, name: str) -> tuple[int, ...]:
        return self.entries[name].shape

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Axes of length 1 before the others do not count."""
        if _without_unit_axes(found := self.shape(name)) != _without_unit_axes(shape):
            raise UzaleatError(f"{self.title} holds {name} as {list(found)!s:.80}, and its config needs {list(shape)}")
        self._readable(name)

    def unstack(self, name: str, names: list[str]) -> None:
        """Gives each row of a matrix a name of its own."""
        self.check(name, (len(names), *self.shape(name)[-1:]))
        whole = self.entries.pop(name)
        self.entries |= {one: _part(whole, -2, slice(row, row + 1)) for row, one in enumerate(names)}

    def pieces(self, name: str) -> Iterator[Array]:
        """A tensor in fp32, some rows at a time."""
        tensor = self._readable(name)
        rows = max(PIECE_BYTES // (4 * math.prod(tensor.shape[1:])), 1)
        for first in range(0, math.prod(tensor.shape[:1]), rows):
            yield self._values(name, _part(tensor, 0, slice(first, first + rows)))

    def read(self, name: str, transposed: bool = False, columns: slice = slice(None)) -> Array:
        """A tensor in fp32, or those columns of its last axis. If `transposed`, the axes are then reversed."""
        tensor = _part(self._readable(name), -1, columns)
        if transposed:
            tensor = tensor._replace(shape=tensor.shape[::-1], strides=tensor.strides[::-1])
        return self._values(name, tensor)

    def rows(self, name: str, columns: slice) -> Rows:
        """A matrix, or those columns of it, that is read only as its rows are asked for."""
        tensor = _part(self._readable(name), -1, columns)
        return RowsOf(tensor.shape, lambda rows: self._values(name, _part(tensor, 0, rows)))

    def _values(self, name: str, tensor: Strided) -> Array:
        self._copy(name, tensor, values := np.empty(tensor.shape, np.float32))
        return values

    def _copy(self, name: str, tensor: Strided, into: Array) -> None:
        """Halves the axis that reaches furthest in the file, until a part lies within one piece."""
        code, shape, strides, start = tensor
        reaches, kind = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)], TYPES[code]
        if 4 * sum(reaches) > PIECE_BYTES * kind.itemsize:
            axis = reaches.index(max(reaches))
            for half in slice(shape[axis] // 2), slice(shape[axis] // 2, None):
                self._copy(name, _part(tensor, axis, half), into[(slice(None),) * axis + (half,)])
        elif into.size:
            steps = [stride * (n > 1) for n, stride in zip(shape, strides, strict=True)]
            raw = np.ndarray(shape, kind, self._bytes(start, sum(reaches) + kind.itemsize), strides=steps)
            with np.errstate(over="ignore", invalid="ignore"):
                piece = (raw.astype(np.uint32) << 16).view(np.float32) if code == "BF16" else raw.astype(np.float32)
            if not np.isfinite(piece).all():
                raise UzaleatError(f"{self.title} is damaged: {name} holds numbers that are not finite")
            into[...] = piece


def _without_unit_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.dropwhile(lambda length: length == 1, shape))


def _part(tensor: Strided, axis: int, part: slice) -> Strided:
    """A slice along one axis. A single number has no axes, and stays whole."""
    if not tensor.shape:
        return tensor
    shape, strides, kept = list(tensor.shape), list(tensor.strides), range(tensor.shape[axis])[part]
    start = tensor.start + kept.start * strides[axis]
    shape[axis], strides[axis] = len(kept), strides[axis] * kept.step
    return Strided(tensor.code, tuple(shape), tuple(strides), start)


def weight_files(repository: Repository, names: list[str]) -> dict[str, WeightFile]:
    """The file of each tensor."""
    files: dict[str, WeightFile] = {}
    for name in names:
        if not (path := repository.file(name)):
            raise repository.lacks(name, "its index lists that shard, so fetch it too")
        file = WeightFile(path, repository.title_of(name))
        files |= dict.fromkeys(file.entries, file)
    return files


def weight_file_names(repository: Repository) -> list[str]:
    """The names of the shards, without fetching them."""
    if repository.single:
        return [repository.single]
    for whole in WHOLE, PICKLED:
        if repository.has(whole):
            return [whole]
        if repository.file(index := whole + INDEX):
            names, ending = repository.config(index).section("weight_map").values.values(), whole.partition(".")[2]
            if not all(isinstance(name, str) and re.fullmatch(rf"\w[\w.-]*\.{ending}", name) for name in names):
                raise UzaleatError(f"{repository.title_of(index)} is damaged: a shard is no {ending} file beside it")
            return sorted(set(names))
    raise repository.lacks(f"{WHOLE}, nor {PICKLED}")
