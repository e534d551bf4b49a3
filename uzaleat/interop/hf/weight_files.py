"""A checkpoint's safetensors files. They are read in pieces and never mapped, so no page of them stays resident."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.tensor import Array
from uzaleat.interop.hf.repository import Repository
from uzaleat.modelfile.container import LENGTH_BYTES, MAX_HEADER_BYTES, PIECE_BYTES, Entry, parse_header
from uzaleat.system.files import OpenFile

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


class WeightFile:
    def __init__(self, path: Path, title: str) -> None:
        self.title, self._path = title, path
        try:
            self._file = OpenFile(path.open("rb"))
        except OSError as error:
            raise UzaleatError(f"cannot read {title}: {error.strerror}") from error
        length = int.from_bytes(opening := self._bytes(0, LENGTH_BYTES), "little")
        if opening == b"version ":
            raise UzaleatError(f"{title} is only a pointer of Git LFS; fetch the weights with `git lfs pull`")
        self._data_start = LENGTH_BYTES + length
        try:
            header = self._bytes(LENGTH_BYTES, length) if length <= MAX_HEADER_BYTES else b""
            self.metadata, self.entries = parse_header(header, self._file.size() - self._data_start)
        except ValueError as error:
            raise self._damaged() from error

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

    def _entry(self, name: str) -> Entry:
        code, shape, start, stop = entry = self.entries[name]
        if code not in TYPES:
            raise UzaleatError(f"{self.title} holds {name} as {code:.20}; only fp32, fp16 and bf16 can be imported")
        if stop - start != math.prod(shape) * np.dtype(TYPES[code]).itemsize:
            raise self._damaged()
        return entry

    def dtype(self, name: str) -> str:
        """The precision that a tensor came in: float32, bfloat16 or float16."""
        return {"F16": "float16", "BF16": "bfloat16"}.get(self._entry(name).code, "float32")

    def shape(self, name: str) -> tuple[int, ...]:
        return self.entries[name].shape

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self.shape(name)) != shape:
            raise UzaleatError(f"{self.title} holds {name} as {list(found)!s:.80}, and its config needs {list(shape)}")
        self._entry(name)

    def pieces(self, name: str, row: int = 1) -> Iterator[Array]:
        """A tensor in fp32, as [rows, row] at a time."""
        code, _, start, stop = self._entry(name)
        step = max(PIECE_BYTES // (4 * row), 1) * row * np.dtype(TYPES[code]).itemsize
        for at in range(start, stop, step):
            raw = np.frombuffer(self._bytes(self._data_start + at, min(step, stop - at)), TYPES[code])
            raw = raw.reshape(-1, row)
            with np.errstate(over="ignore"):
                piece = (raw.astype(np.uint32) << 16).view(np.float32) if code == "BF16" else raw.astype(np.float32)
            if not np.isfinite(piece).all():
                raise UzaleatError(f"{self.title} is damaged: {name} holds numbers that are not finite")
            yield piece

    def read(self, name: str, transposed: bool = False, columns: slice = slice(None)) -> Array:
        """A tensor in fp32, or those columns of its last axis. If `transposed`, the axes are then reversed."""
        *outer, width = self._entry(name).shape or (1,)
        shape = (*outer, len(range(width)[columns]))
        values = np.empty(shape[::-1] if transposed else shape, np.float32)
        rows, done = np.atleast_2d(values.T if transposed else values), 0
        for piece in self.pieces(name, math.prod(outer[1:]) * width):
            piece = piece.reshape(-1, *outer[1:], width)[..., columns]
            rows[done : done + len(piece)] = piece
            done += len(piece)
        return values if self.shape(name) else values.reshape(())


def weight_files(repository: Repository, names: list[str]) -> dict[str, WeightFile]:
    """The file of each tensor."""
    files: dict[str, WeightFile] = {}
    for name in names:
        if not (path := repository.file(name)):
            raise repository.lacks(name, f"its {INDEX} lists that shard, so fetch it too")
        file = WeightFile(path, repository.title_of(name))
        files |= dict.fromkeys(file.entries, file)
    return files


def weight_file_names(repository: Repository) -> list[str]:
    """The names of the safetensors shards, without fetching them."""
    if repository.has(WHOLE):
        return [WHOLE]
    if repository.file(INDEX):
        names = repository.config(INDEX).section("weight_map").values.values()
        if not all(isinstance(name, str) and re.fullmatch(r"\w[\w.-]*\.safetensors", name) for name in names):
            raise UzaleatError(f"{repository.title_of(INDEX)} is damaged: a shard is no safetensors file beside it")
        return sorted(set(names))
    if pickled := next((name for name in PICKLES if repository.has(name)), None):
        raise UzaleatError(
            f"{repository.title} has only pickled weights ({pickled}), which can run any code as they are read. If you "
            "trust them, load the model with transformers 5 and call save_pretrained, which writes safetensors; "
            "then import that folder"
        )
    raise repository.lacks(WHOLE, "only safetensors can be imported, since pickled weights can run any code")
