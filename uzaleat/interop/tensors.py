"""A model's weights as the tensors of its family's checkpoints, a few rows at a time, for the exporters to write."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uzaleat.engine.quantization import LazyWeight, rows_of
from uzaleat.errors import UzaleatError
from uzaleat.graph.merging import MergedMatrix, dithered_bf16, seed_of
from uzaleat.graph.quantization import Rows, bf16_bits, is_bf16
from uzaleat.graph.tensor import Array
from uzaleat.interop.exporting import Export
from uzaleat.interop.family import Family
from uzaleat.interop.options import Values
from uzaleat.interop.weights import Reordered, Shape, Stacked, Stored, Transform, Transposed, Weight
from uzaleat.modelfile.container import PIECE_BYTES

HELD_AS = {"float32": "float32", "float16": "float16", "bfloat16": "uint16"}  # NumPy's type for each precision


class Tensor(NamedTuple):
    name: str
    shape: Shape
    pieces: Callable[[], Iterator[Array]]  # its rows, in fp32; nothing is read until they are asked for
    row: Weight | None = None  # of its family's table
    is_matrix: bool = False  # in the model
    weight: str = ""  # the model's name for it, or for its first part
    parts: Sequence[Callable[[], Rows]] = ()  # of a tensor of two axes: matrices that lie side by side
    order: Array | None = None  # for each of its rows, that in those parts


def narrowed(name: str, dtype: str, piece: Array) -> Array:
    if dtype == "float16" and np.abs(piece).max(initial=0) > np.finfo(np.float16).max:
        raise UzaleatError(f"{name} holds numbers that are too large for float16; choose another --dtype")
    piece = np.ascontiguousarray(piece, np.float32)
    return bf16_bits(piece) if dtype == "bfloat16" else piece.astype(dtype, copy=False)


def dithered(export: Export, tensor: Tensor, dtype: str) -> Tensor:
    """A model that came in bf16 lies near those values still, so the nearest would take back some of its change."""

    def pieces() -> Iterator[Array]:
        random = np.random.default_rng(seed_of(tensor.name))
        return (piece if is_bf16(piece) else dithered_bf16(piece, random) for piece in tensor.pieces())

    return tensor._replace(pieces=pieces) if dtype == export.pretrained.dtype == "bfloat16" else tensor


def narrowed_pieces(export: Export, tensor: Tensor, dtype: str) -> Iterator[Array]:
    return map(partial(narrowed, tensor.name, dtype), dithered(export, tensor, dtype).pieces())


def _rows_in_a_piece(shape: Shape) -> int:
    return max(PIECE_BYTES // (4 * math.prod(shape[1:])), 1)


def _pieces(reads: Sequence[Callable[[], Rows]], shape: Shape, folder: Path) -> Iterator[Array]:
    """Several parts are put side by side by way of a file, since together they may not fit in memory."""
    count, step = math.prod(shape[:1]), _rows_in_a_piece(shape)
    if len(reads) == 1:
        whole = reads[0]()
        yield from (whole[first : min(first + step, count)] for first in range(0, count, step))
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


def _row_order(steps: Sequence[Transform], rows: int, values: Values) -> tuple[bool, Array | None] | None:
    """If the steps only turn a matrix and reorder the rows that it ends with: whether they turn it, and that order."""
    is_turned, order = False, None
    for step in reversed(steps):
        if isinstance(step, Transposed):
            is_turned = not is_turned
        elif isinstance(step, Reordered) and step.axis % 2 == is_turned:
            order = step.order(rows, values)[slice(None) if order is None else order]
        else:
            return None
    return is_turned, order


def _turned(weight: Array | LazyWeight, transposed: bool) -> Rows:
    """As `rows_of`, and a merged matrix stays one even if it must be read whole."""
    if isinstance(weight, LazyWeight) and isinstance(both := weight.matrix, MergedMatrix):
        base, change = (rows_of(replace(weight, matrix=one), transposed) for one in (both.base, both.change))
        return replace(both, base=base, change=change)
    return rows_of(weight, transposed)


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
            by_token = name.endswith("token_embd.weight") or name == "output.weight"
            if by_token and not export.pretrained.tokenizer.origin:  # one from a GGUF keeps its padding
                shape = (export.pretrained.tokenizer.vocab_size, *shape[1:])  # it would draw rows that are no token

        is_matrix = len(export.shapes[first]) == 2 and len(shape) > 1
        keeps_rows = is_matrix and len(shape) == 2 and not stored.dims and _row_order(steps, shape[0], values)
        is_turned, order = keeps_rows or (None, None)

        def laid_out(weight: Array) -> Array:
            tensor = (weight.T if stored.transposed else weight).reshape(stored.shape(weight.shape))
            for step in steps:
                tensor = step(tensor, values)
            return np.atleast_1d(tensor)

        def whole(weight: str) -> Array:
            return laid_out(export.read(weight))

        def rows(weight: str) -> Rows:
            """A change stays apart from its base, for whoever rounds their sum."""
            found = export.lazily(weight)
            if is_turned is not None:
                return _turned(found, is_turned != stored.transposed)
            if isinstance(matrix := _turned(found, False), MergedMatrix):
                return replace(matrix, base=laid_out(matrix.base[:]), change=laid_out(matrix.change[:]))
            return laid_out(matrix[:])

        weights = [weight for _, weight in sorted(parts)]
        matrices = [partial(rows, weight) for weight in weights if is_matrix and len(shape) == 2]
        reads = matrices if matrices and order is None else [partial(whole, weight) for weight in weights]
        return Tensor(name, shape, partial(_pieces, reads, shape, folder), row, is_matrix, first, matrices, order)

    named: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in map(tensor_of, joined.values()):
        named[tensor.name].append(tensor)
    return [some[0] if len(some) == 1 else _stacked(some, family) for some in named.values()]


def _stacked(tensors: list[Tensor], family: Family) -> Tensor:
    if not all(isinstance(tensor.row, Stacked) for tensor in tensors):
        raise UzaleatError(f"the family of {family.arch} gives two tensors the name {tensors[0].name}")
    ordered = sorted(tensors, key=lambda tensor: family.weights.index(tensor.row))
    return tensors[0]._replace(
        shape=(len(tensors), *tensors[0].shape),
        pieces=lambda: (piece for one in ordered for piece in one.pieces()),
        parts=(),
    )
