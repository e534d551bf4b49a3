"""How a matrix lies in fewer bits. Model files store this layout and every backend reads it, so it cannot change.

Rows lie side by side in panels of 16, and `codes[p, w, r]` is word w of row 16 p + r. A word holds neighbouring
columns, the first in its lowest bits: two in bf16, four in int8. So a vector of words serves as many outputs, and no
sum runs across lanes. An int8 weight is `(byte - 128) * scales[p, column // 64, r]`. Zeros fill the last panel, word
and block.

A tall matrix in int8, such as a model's head, also has `columns`: a centre and a factor for each column, so that a
weight is `centre + factor * that`. Training can leave a column of a head nearly constant, under an activation that is
hundreds of times the others. Rounded with its neighbours, it would drown the logits in noise.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from uzaleat.graph.shapes import Spec
from uzaleat.graph.tensor import Array

Form = Literal["bf16", "int8"]

PANEL = 16  # rows
BLOCK = 64  # columns that share a scale
MAX_CODE = 127
ZERO_CODE = 128  # x86 multiplies unsigned bytes by signed ones, so the weights are the unsigned side
TALL = 8  # so many times more rows than columns

_PIECE = 2**17  # weights that are converted at once, which then stay in cache


def padded(x: Array, *multiples: int) -> Array:
    """A copy in fp32, with zeros that fill each of its last axes to a multiple."""
    units = (1,) * (x.ndim - len(multiples)) + multiples
    result = np.zeros([length + -length % unit for length, unit in zip(x.shape, units, strict=True)], np.float32)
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
def _int8(rows: Array, columns: Array | None) -> tuple[Array, Array]:
    rows = padded(rows if columns is None else (rows - columns[0]) / columns[1], PANEL, BLOCK)
    blocks = rows.reshape(len(rows), -1, BLOCK)
    # Scales keep 11 bits, so that weights which were unpacked, with a rounding error, give the same scales again.
    fractions, exponents = np.frexp(abs(blocks).max(-1) / np.float32(MAX_CODE))
    scales = np.ldexp(np.rint(fractions * 2**11), exponents - 11)
    scales[scales < np.finfo(np.float32).tiny] = 0  # kernels take subnormal numbers as zero
    codes = np.rint(blocks / np.where(scales, scales, np.inf)[..., None]) + ZERO_CODE
    return codes.astype(np.uint8).reshape(rows.shape), scales


@np.errstate(all="ignore")
def _centres_and_factors(pieces: Sequence[Array]) -> Array:
    """Only a column that varies less than half as much as most gets a factor. The values are coarse, so that the
    unpacked matrix gives them again unless a column lies on the very edge between two."""
    rows = sum(map(len, pieces))
    means = sum(piece.sum(0, dtype=np.float64) for piece in pieces) / rows
    spreads = np.sqrt(sum(np.square(piece - means).sum(0) for piece in pieces) / rows)
    unit = np.exp2(np.floor(np.log2(np.median(spreads))))
    factors = np.exp2(np.ceil(np.log2(spreads / unit))).clip(2**-8, 1)
    centres = np.rint(means / (factors * unit)) * factors * unit + 0.0  # which leaves no negative zero
    return np.where(np.isfinite(centres), [centres, factors], [[0], [1]]).astype(np.float32)


def _into_panels(rows: Array) -> Array:
    return rows.reshape(-1, PANEL, rows.shape[1]).swapaxes(1, 2)


def _out_of_panels(panels: Array) -> Array:
    return np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(-1, panels.shape[1])


@dataclass(frozen=True)
class QuantizedLayout:
    """Of a matrix [rows, columns]. Rows are a product's outputs or a table's ids, and columns are the summed axis."""

    form: Form
    rows: int
    columns: int

    @property
    def panels(self) -> int:
        return -(-self.rows // PANEL)

    @property
    def parts(self) -> dict[str, Spec]:
        """The variables that hold it."""
        is_centred = self.form == "int8" and self.rows >= TALL * self.columns
        return self.panel_parts | ({"columns": Spec((2, self.columns))} if is_centred else {})

    @property
    def panel_parts(self) -> dict[str, Spec]:
        """Those that kernels read."""
        if self.form == "bf16":
            return {"codes": Spec((self.panels, -(-self.columns // 2), PANEL), "int32")}
        blocks = -(-self.columns // BLOCK)
        return {
            "codes": Spec((self.panels, blocks * BLOCK // 4, PANEL), "int32"),
            "scales": Spec((self.panels, blocks, PANEL)),
        }

    def _pieces(self) -> Iterator[tuple[slice, slice]]:
        """Some panels, and their rows."""
        step = max(2, _PIECE // (PANEL * self.columns))
        for first in range(0, self.panels, step):
            yield slice(first, first + step), slice(first * PANEL, (first + step) * PANEL)

    def pack(self, matrix: Array) -> dict[str, Array]:
        parts: dict[str, Array] = {name: np.empty(np.array(shape), kind) for name, (shape, kind) in self.parts.items()}
        for name, place, piece in self.packed_pieces(matrix):
            parts[name][place] = piece
        return parts

    def packed_pieces(self, matrix: Array) -> Iterator[tuple[str, slice, Array]]:
        """The parts, a piece at a time and each in order: its name, a range of its first axis, and the values there."""
        if matrix.shape != (self.rows, self.columns):
            raise ValueError(f"expected a matrix of shape {[self.rows, self.columns]}, and got {list(matrix.shape)}")
        columns = None
        if "columns" in self.parts:
            columns = _centres_and_factors([matrix[rows] for _, rows in self._pieces()])
            yield "columns", slice(None), columns
        for panels, rows in self._pieces():
            if self.form == "bf16":
                codes = bf16_bits(padded(matrix[rows], PANEL, 2))
            else:
                codes, scales = _int8(matrix[rows], columns)
                yield "scales", panels, _into_panels(scales)
            yield "codes", panels, _into_panels(codes.view(np.int32))

    @np.errstate(all="ignore")
    def unpack(self, parts: Mapping[str, Array]) -> Array:
        matrix = np.empty((self.rows, self.columns), np.float32)
        for panels, rows in self._pieces():
            words = _out_of_panels(parts["codes"][panels])
            if self.form == "bf16":
                values = (words.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            else:
                values = words.view(np.uint8).reshape(len(words), -1, BLOCK) - np.float32(ZERO_CODE)
                values *= _out_of_panels(parts["scales"][panels])[..., None]
            matrix[rows] = values.reshape(len(words), -1)[: len(matrix[rows]), : self.columns]
        if "columns" in parts:
            matrix *= parts["columns"][1]
            matrix += parts["columns"][0]
        return matrix
