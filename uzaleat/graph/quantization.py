"""How a matrix lies in fewer bits. Model files store this layout and every backend reads it, so it cannot change.

Rows lie side by side in panels of 16, and `codes[p, w, r]` is word w of row 16 p + r. So a vector of words serves as
many outputs, and no sum runs across lanes. `scales` lies likewise. Zeros fill the last panel and block.

A word of bf16 or f16 holds two columns, the first in its low half. In the other formats, a block's words of codes are
those of its low plane and then those of its high plane. Column c of a plane of b bits is in word `c * b // 32`, in byte
`c % 4`, at bit `c // 4 * b % 8`. So a shift and a mask give four neighbours as bytes, ready for a dot product.

A tall matrix in int8, such as a model's head, also has `columns`: a centre and a factor for each column, so that a
weight is `centre + factor * that`. Training can leave a column of a head nearly constant, under an activation that is
hundreds of times the others. Rounded with its neighbours, it would drown the logits in noise.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from uzaleat.graph.formats import FORMATS, Blocks, Field, Form, Format
from uzaleat.graph.rounding import rounded
from uzaleat.graph.shapes import Spec
from uzaleat.graph.tensor import Array

PANEL = 16  # rows
TALL = 8  # so many times more rows than columns

_PIECE = 2**17  # weights that are converted at once, which then stay in cache
_EACH_BYTE = 0x01010101

Parts = dict[str, Array]


class Rows(Protocol):
    """A matrix in fp32: an array, or one that is read only as its rows are asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True)
class RowsOf:
    """A matrix whose rows a function gives."""

    shape: tuple[int, ...]
    read: Callable[[slice], Array]  # a range within its rows

    def __getitem__(self, rows: slice) -> Array:
        return self.read(slice(*rows.indices(self.shape[0])[:2]))


def row_pieces(matrix: Rows) -> Iterator[tuple[int, Array]]:
    """Some rows at a time, each with the number of its first."""
    step = PANEL * max(2, _PIECE // (PANEL * matrix.shape[1]))
    return ((first, matrix[first : first + step]) for first in range(0, matrix.shape[0], step))


def padded(x: Array, *multiples: int) -> Array:
    """A copy in fp32, with zeros that fill each of its last axes to a multiple."""
    units = (1,) * (x.ndim - len(multiples)) + multiples
    return _filled(x, [length + -length % unit for length, unit in zip(x.shape, units, strict=True)], np.float32)


def _filled(x: Array, shape: list[int], dtype: np.typing.DTypeLike) -> Array:
    result = np.zeros(shape, dtype)
    result[tuple(map(slice, x.shape))] = x
    return result


def bf16_bits(rows: Array) -> Array:
    """Rounded to the nearest, and at a tie to the even. Rounding would carry some NaNs into numbers."""
    bits = rows.view(np.uint32)
    if is_bf16(rows):
        return (bits >> 16).astype(np.uint16)
    return np.where(np.isnan(rows), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def is_bf16(values: Array) -> bool:
    """Whether that form holds these fp32 numbers exactly."""
    return not np.bitwise_or.reduce(np.asarray(values, np.float32).view(np.uint32), None) & 0xFFFF


@np.errstate(all="ignore")
def _centres_and_factors(matrix: Rows) -> Array:
    """Only a column that varies less than half as much as most gets a factor. The values are coarse, so that the
    unpacked matrix gives them again unless a column lies on the very edge between two."""
    means = sum(piece.sum(0, dtype=np.float64) for _, piece in row_pieces(matrix)) / matrix.shape[0]
    spreads = np.sqrt(sum(np.square(piece - means).sum(0) for _, piece in row_pieces(matrix)) / matrix.shape[0])
    unit = np.exp2(np.floor(np.log2(np.median(spreads))))
    factors = np.exp2(np.ceil(np.log2(spreads / unit))).clip(2**-8, 1)
    centres = np.rint(means / (factors * unit)) * factors * unit + 0.0  # which leaves no negative zero
    return np.where(np.isfinite(centres), [centres, factors], [[0], [1]]).astype(np.float32)


def _into_panels(words: Array) -> Array:
    return words.reshape(len(words) // PANEL, PANEL, -1).swapaxes(1, 2)


def _out_of_panels(panels: Array) -> Array:
    return np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(-1, panels.shape[1])


def _code_words(codes: Array, format: Format) -> Array:
    """[blocks, columns] of bytes to [blocks, words]."""
    quads, planes, below = codes.view(np.uint32), [], 0
    for bits in format.planes:
        plane = (quads >> below & (2**bits - 1) * _EACH_BYTE).reshape(len(codes), -1, 8 // bits)
        planes.append(sum((plane[..., i] << i * bits for i in range(1, 8 // bits)), plane[..., 0]))
        below += bits
    return np.hstack(planes)


def _codes_in(words: Array, format: Format) -> Array:
    quads, below = np.zeros((len(words), format.block // 4), np.uint32), 0
    for bits in format.planes:
        plane = words[:, format.block * below // 32 :][:, : format.block * bits // 32]
        for i in range(8 // bits):
            quads[:, i :: 8 // bits] |= (plane >> i * bits & (2**bits - 1) * _EACH_BYTE) << below
        below += bits
    return quads.view(np.uint8)


def _places(field: Field) -> Iterator[tuple[int, int]]:
    """The word and the bit at which each of its numbers begins. One may run on into the next word."""
    return (divmod(field.first_bit + i * field.bits, 32) for i in range(field.length))


def _scale_words(fields: Mapping[str, Array], format: Format) -> Array:
    """Each [blocks, its length] to [blocks, words]."""
    words = np.zeros((format.scale_words, len(fields["scales"])), np.uint32)
    for name, field in format.fields.items():
        numbers = fields[name].view(f"u{fields[name].itemsize}").T.astype(np.uint32, "C")
        for number, (word, bit) in zip(numbers, _places(field), strict=True):
            words[word] |= number << bit
            if bit + field.bits > 32:
                words[word + 1] |= number >> 32 - bit
    return np.ascontiguousarray(words.T)


def _field_in(words: Array, field: Field) -> Array:
    numbers = np.empty((len(words), field.length), f"u{-(-field.bits // 8)}")
    for i, (word, bit) in enumerate(_places(field)):
        rest = words[:, word + 1] << 32 - bit if bit + field.bits > 32 else 0
        numbers[:, i] = (words[:, word] >> bit | rest) & 2**field.bits - 1
    return numbers if field.bits <= 8 else numbers.view(f"f{numbers.itemsize}")


@dataclass(frozen=True)
class QuantizedLayout:
    """Of a matrix [rows, columns]. Rows are a product's outputs or a table's ids, and columns are the summed axis."""

    form: Form
    rows: int
    columns: int

    @property
    def format(self) -> Format:
        return FORMATS[self.form]

    @property
    def panels(self) -> int:
        return -(-self.rows // PANEL)

    @property
    def blocks(self) -> int:
        """In a row."""
        return -(-self.columns // self.format.block)

    @property
    def parts(self) -> dict[str, Spec]:
        """The variables that hold it."""
        is_centred = self.form == "int8" and self.rows >= TALL * self.columns
        return self.panel_parts | ({"columns": Spec((2, self.columns))} if is_centred else {})

    @property
    def panel_parts(self) -> dict[str, Spec]:
        """Those that kernels read."""
        format, panels = self.format, self.panels
        parts = {"codes": Spec((panels, self.blocks * format.code_words, PANEL), "int32")}
        if not format.is_float:
            shape = (panels, self.blocks * format.scale_words, PANEL)
            parts["scales"] = Spec(shape, "float32" if format.scale_bits == 32 else "int32")
        return parts

    def pieces(self) -> Iterator[tuple[slice, slice]]:
        """Some panels, and their rows."""
        step = max(2, _PIECE // (PANEL * self.columns))
        for first in range(0, self.panels, step):
            yield (
                slice(first, min(first + step, self.panels)),
                slice(first * PANEL, min((first + step) * PANEL, self.rows)),
            )

    def of_blocks(self, blocks: Blocks) -> Parts:
        """The panels that hold these rows, the first of which begins a panel."""
        format, rows = self.format, len(blocks.codes) + -len(blocks.codes) % PANEL

        def by_block(x: Array, length: int) -> Array:
            return _filled(x, [rows, self.blocks * length], x.dtype).reshape(-1, length)

        fields = {name: by_block(getattr(blocks, name), field.length) for name, field in format.fields.items()}
        words = _code_words(by_block(blocks.codes, format.block), format), _scale_words(fields, format)
        return {
            name: _into_panels(part.reshape(rows, -1).view(spec.dtype))
            for (name, spec), part in zip(self.panel_parts.items(), words, strict=True)
        }

    def blocks_in(self, parts: Mapping[str, Array]) -> Blocks:
        """Of some panels, with the rows and columns that only fill them."""
        format, specs = self.format, self.panel_parts.items()
        codes, scales = (_out_of_panels(np.asarray(parts[name], spec.dtype)).view(np.uint32) for name, spec in specs)
        fields = {name: _field_in(scales.reshape(-1, format.scale_words), f) for name, f in format.fields.items()}
        fields["codes"] = _codes_in(codes.reshape(-1, format.code_words), format)
        return Blocks(**{name: numbers.reshape(len(codes), -1) for name, numbers in fields.items()})

    @np.errstate(all="ignore")
    def of_values(self, rows: Array) -> Parts:
        """As `of_blocks`, for rows in fp32, which are rounded."""
        rows = padded(rows, PANEL, self.format.block)
        if not self.format.is_float:
            return self.of_blocks(rounded(rows, self.format))
        halves = bf16_bits(rows) if self.form == "bf16" else rows.astype(np.float16)
        return {"codes": _into_panels(halves.view(np.int32))}

    @np.errstate(all="ignore")
    def values_in(self, parts: Mapping[str, Array]) -> Array:
        """Of some panels, with the rows that only fill the last."""
        if not self.format.is_float:
            values = self.blocks_in(parts).values(self.format)
        elif self.form == "bf16":
            values = (_out_of_panels(parts["codes"]).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = _out_of_panels(parts["codes"]).view(np.float16).astype(np.float32)
        values = values[:, : self.columns]
        return values * parts["columns"][1] + parts["columns"][0] if "columns" in parts else values

    def pack(self, matrix: Rows) -> Parts:
        parts: Parts = {name: np.empty(np.array(shape), kind) for name, (shape, kind) in self.parts.items()}
        for name, place, piece in self.packed_pieces(matrix):
            parts[name][place] = piece
        return parts

    def packed_pieces(self, matrix: Rows) -> Iterator[tuple[str, slice, Array]]:
        """The parts, a piece at a time and each in order: its name, a range of its first axis, and the values there.

        A matrix that is stored in this very layout keeps its bits.
        """
        if matrix.shape != (self.rows, self.columns):
            raise ValueError(f"expected a matrix of shape {[self.rows, self.columns]}, and got {list(matrix.shape)}")
        stored, columns = matrix if isinstance(matrix, StoredMatrix) and matrix.layout == self else None, None
        if "columns" in self.parts:
            columns = stored.read(slice(0, 1))["columns"] if stored else _centres_and_factors(matrix)
            yield "columns", slice(None), columns
        for panels, rows in self.pieces():
            if stored:
                parts = stored.read(panels)
            else:
                parts = self.of_values(matrix[rows] if columns is None else (matrix[rows] - columns[0]) / columns[1])
            yield from ((name, panels, parts[name]) for name in reversed(self.panel_parts))

    def holding(self, parts: Mapping[str, Array]) -> "StoredMatrix":
        """The matrix in these whole parts."""
        return StoredMatrix(self, lambda panels: {n: x if n == "columns" else x[panels] for n, x in parts.items()})

    def unpack(self, parts: Mapping[str, Array]) -> Array:
        return self.holding(parts)[:]


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix where it lies, such as in a file. A slice of it gives those rows in fp32, and reads no others."""

    layout: QuantizedLayout
    read: Callable[[slice], Parts]  # a range of its panels; and `columns` whole, if it has that

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.rows, self.layout.columns

    def __getitem__(self, rows: slice) -> Array:
        layout, (start, stop, _) = self.layout, rows.indices(self.layout.rows)
        first, result = start // PANEL, np.empty((stop - start + start % PANEL, layout.columns), np.float32)
        for panels, some in replace(layout, rows=len(result)).pieces():
            parts = self.read(slice(first + panels.start, first + panels.stop))
            result[some] = layout.values_in(parts)[: some.stop - some.start]
        return result[start % PANEL :]
