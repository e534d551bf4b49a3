"""A model's weights as the tensors of its family's checkpoints, a few rows at a time, for the exporters to write."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.quantization import bf16_bits
from uzaleat.graph.tensor import Array
from uzaleat.interop.exporting import Export
from uzaleat.interop.family import Family
from uzaleat.interop.options import Values
from uzaleat.interop.weights import Shape, Stacked, Stored, Weight
from uzaleat.modelfile.container import PIECE_BYTES

HELD_AS = {"float32": "float32", "float16": "float16", "bfloat16": "uint16"}  # NumPy's type for each precision


class Tensor(NamedTuple):
    name: str
    shape: Shape
    pieces: Callable[[], Iterator[Array]]  # its rows, in fp32; nothing is read until they are asked for
    row: Weight | None = None  # of its family's table
    is_matrix: bool = False  # in the model


def narrowed(name: str, dtype: str, piece: Array) -> Array:
    if dtype == "float16" and np.abs(piece).max(initial=0) > np.finfo(np.float16).max:
        raise UzaleatError(f"{name} holds numbers that are too large for float16; choose another --dtype")
    piece = np.ascontiguousarray(piece, np.float32)
    return bf16_bits(piece) if dtype == "bfloat16" else piece.astype(dtype, copy=False)


def _rows_in_a_piece(shape: Shape) -> int:
    return max(PIECE_BYTES // (4 * math.prod(shape[1:])), 1)


def _pieces(reads: Sequence[Callable[[], Array]], shape: Shape, folder: Path) -> Iterator[Array]:
    """Several parts are put side by side by way of a file, since together they may not fit in memory."""
    count, step = math.prod(shape[:1]), _rows_in_a_piece(shape)
    if len(reads) == 1:
        whole = np.atleast_1d(reads[0]())[:count]
        yield from (whole[first : first + step] for first in range(0, count, step))
        return
    width = shape[1] // len(reads)
    with tempfile.TemporaryFile(dir=folder) as file:
        for read in reads:
            read()[:count].tofile(file)
        for first in range(0, count, step):
            parts = []
            for part in range(len(reads)):
                file.seek(4 * width * (part * count + first))
                parts.append(np.fromfile(file, np.float32, min(step, count - first) * width).reshape(-1, width))
            yield np.hstack(parts)


def tensors_of(export: Export, family: Family, values: Values, folder: Path, gguf: bool = False) -> list[Tensor]:
    """As a checkpoint has them, or else `gguf`. `folder` may be used for a while."""
    joined: dict[str, list[tuple[Stored, str]]] = defaultdict(list)
    for name in export.shapes:
        stored = family.stored_as(name, values)
        joined[stored.name].append((stored, name))

    def tensor_of(parts: list[tuple[Stored, str]]) -> Tensor:
        stored, first = parts[0]
        name, row, shape = stored.name, family.row_of(first), stored.whole_shape(export.shapes[first])
        if gguf and not (row and row.gguf):
            raise UzaleatError(f"llama.cpp has no place for this model's {first}; use --format hf")
        steps = row.transforms(values, gguf) if row else ()
        for step in steps:
            shape = step.shape(shape, values)
        if gguf and row:
            name = row.gguf_name(first)
            if name.endswith("token_embd.weight") or name == "output.weight":
                shape = (export.pretrained.tokenizer.vocab_size, *shape[1:])  # it would draw rows that are no token

        def read(weight: str) -> Array:
            tensor = export.read(weight).T if stored.transposed else export.read(weight)
            tensor = tensor.reshape(stored.shape(export.shapes[weight]))
            for step in steps:
                tensor = step(tensor, values)
            return tensor

        reads = [partial(read, weight) for _, weight in sorted(parts)]
        is_matrix = len(export.shapes[first]) == 2 and len(shape) > 1
        return Tensor(name, shape, partial(_pieces, reads, shape, folder), row, is_matrix)

    named: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in map(tensor_of, joined.values()):
        named[tensor.name].append(tensor)
    return [some[0] if len(some) == 1 else _stacked(some, family) for some in named.values()]


def _stacked(tensors: list[Tensor], family: Family) -> Tensor:
    if not all(isinstance(tensor.row, Stacked) for tensor in tensors):
        raise UzaleatError(f"the family of {family.arch} gives two tensors the name {tensors[0].name}")
    ordered = sorted(tensors, key=lambda tensor: family.weights.index(tensor.row))
    return tensors[0]._replace(
        shape=(len(tensors), *tensors[0].shape), pieces=lambda: (piece for one in ordered for piece in one.pieces())
    )
