"""A matrix plus a change of low rank, and how that sum is held in blocks without losing the change.

A short run moves a weight by a few hundredths of a 4-bit step, so the nearest code is the one that it had. Instead a
few weights move by a whole step. Dither chooses them, mostly from those that the change moves most, and a gain for
each column is searched for, at which the column's rounding errors have no part along its change.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from uzaleat.graph.formats import Blocks, Form, Format
from uzaleat.graph.quantization import PANEL, Parts, QuantizedLayout, Rows, StoredMatrix, padded
from uzaleat.graph.rounding import divided, levels_of, rounded
from uzaleat.graph.tensor import Array

BAND = 1024  # rows that are rounded together
MAX_DRIFT = 0.5  # in steps. A row that changes by more gets new scales, for it has left its old levels
DEAD_ZONE = (
    3  # times a column's typical miss: what is left out of the dither. With none, the noise is half as large again
)
_HALVINGS = 9  # of the range of a gain's logarithm
_COLUMNS = 64  # at once, which then stay in cache


def _rms(x: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", x, x) / x.shape[1])[:, None])


def _moves(misses: Array, change: Array, steps: Array, room: tuple[Array, Array], random: np.random.Generator) -> Array:
    """By how much each code moves, within its `room`. All are [columns, rows], and a miss is what a weight lacks."""
    inverse, typical = divided(1, steps), _rms(misses)
    # Weights that already lie between the levels need no dither.
    dither = (1 - 2 * DEAD_ZONE * typical * abs(inverse)).clip(0) * (random.random(steps.shape, np.float32) - 0.5)
    start, push = misses * inverse + dither, change * divided(typical, _rms(change)) * inverse
    worth, wanted = steps * change, np.einsum("ij,ij->i", misses, change)[:, None]

    def moves(gain: Array) -> Array:
        found = push * (np.exp2(gain) - 2)
        found += start
        return np.asarray(np.minimum(np.maximum(np.rint(found, out=found), room[0], out=found), room[1], out=found))

    def excess(gain: Array) -> Array:
        return np.asarray(np.einsum("ij,ij->i", moves(gain), worth)[:, None] - wanted)

    # From a push that takes the change back, to one of a whole step for most weights.
    low, high = np.zeros_like(typical), np.log2(4 + divided(_rms(steps), typical))
    for _ in range(_HALVINGS):
        is_short = excess(middle := (low + high) / 2) < 0
        low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
    # One step more or less is left to chance, so that even a change that is worth less than one is kept on average.
    under, over = excess(low), excess(high)
    return moves(np.where(random.random(low.shape) * (over - under) < -under, high, low))


def _keeping(change: Array, target: Array, blocks: Blocks, format: Format, random: np.random.Generator) -> Array:
    """Codes for the scales of `blocks`, which give `target` with no error along the `change` in any column."""
    misses, steps, codes = target - blocks.values(format), blocks.steps(format)[0], blocks.codes.copy()
    gaps = np.gradient(levels_of(format).by_code)
    for first in range(0, codes.shape[1], _COLUMNS):
        some = slice(first, first + _COLUMNS)
        had, missed, changed = (np.ascontiguousarray(x[:, some].T, np.float32) for x in (codes, misses, change))
        units = steps[:, first // format.group : some.stop // format.group].T.repeat(format.group, 0)
        if format.table:
            units *= gaps[codes[:, some].T]
        codes[:, some] = (had + _moves(missed, changed, units, (-had, len(gaps) - 1 - had), random)).T
    return codes


@dataclass(frozen=True)
class MergedMatrix:
    """`base + change`, where the base has been rounded. A slice of it gives those rows in fp32, exactly."""

    base: Rows
    change: Rows
    seed: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def __getitem__(self, rows: slice) -> Array:
        return np.asarray(self.base[rows] + self.change[rows])


def seed_of(name: str) -> int:
    """For the dither of a weight, which is thus the same in every export, and unlike that of any other."""
    return zlib.crc32(name.encode())


def dithered_bf16(values: Array, random: np.random.Generator) -> Array:
    """Stochastic rounding: up or down by chance, so as to be right on average. What bf16 holds exactly stays."""
    noise = random.integers(2**16, size=values.shape, dtype=np.uint32)
    return np.asarray((np.asarray(values, np.float32).view(np.uint32) + noise & 0xFFFF0000).view(np.float32))


def _rerounded(blocks: Blocks, which: Array, target: Array, format: Format) -> None:
    for field, new in zip(blocks, rounded(target[which], format), strict=True):
        if field is not None:
            field[which] = new


@np.errstate(all="ignore")
def _band(matrix: Rows, layout: QuantizedLayout, rows: slice) -> Blocks:
    format = layout.format
    if isinstance(matrix, StoredMatrix) and matrix.layout == layout:
        blocks = layout.blocks_in(matrix.read(slice(rows.start // PANEL, -(-rows.stop // PANEL))))
        return blocks.rows(slice(rows.stop - rows.start))
    # Floats lie anywhere between the levels, so the nearest level is as often past their change as short of it.
    if not isinstance(matrix, MergedMatrix) or (
        isinstance(matrix.base, StoredMatrix) and matrix.base.layout.format.is_float
    ):
        return rounded(padded(matrix[rows], format.block), format)
    blocks, change = _band(matrix.base, layout, rows), padded(matrix.change[rows], format.block)
    if not (changed := change.any(1)).any():
        return blocks
    target = padded(matrix.base[rows], format.block) + change
    usual_steps = np.median(abs(blocks.steps(format)[0]), 1) * np.gradient(levels_of(format).by_code).mean()
    if (far := ~(_rms(change)[:, 0] <= MAX_DRIFT * usual_steps)).any():
        _rerounded(blocks, far, target, format)
    if (near := changed & ~far).any():
        some, random = slice(None) if near.all() else near, np.random.default_rng([matrix.seed, rows.start])
        blocks.codes[some] = _keeping(change[some], target[some], blocks.rows(some), format, random)
    return blocks


def bands(matrix: Rows, form: Form) -> Iterator[Blocks]:
    """Its rows in that format of blocks, some at a time. Unchanged rows that are stored so keep their bits."""
    layout = QuantizedLayout(form, *matrix.shape)
    for first in range(0, layout.rows, BAND):
        yield _band(matrix, layout, slice(first, min(first + BAND, layout.rows)))


def ready_for(layout: QuantizedLayout, matrix: Rows) -> Rows:
    """The same matrix, in such a way that packing it in that layout keeps a merged change."""
    if not isinstance(matrix, MergedMatrix) or layout.format.is_float or "columns" in layout.parts:
        return matrix

    @lru_cache(1)
    def band(first: int) -> Parts:
        return layout.of_blocks(_band(matrix, layout, slice(first * PANEL, min(first * PANEL + BAND, layout.rows))))

    def read(panels: slice) -> Parts:
        (start, stop, _), length = panels.indices(layout.panels), BAND // PANEL
        pieces = [
            {name: part[max(start - first, 0) : stop - first] for name, part in band(first).items()}
            for first in range(start - start % length, stop, length)
        ]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in layout.parts}

    return StoredMatrix(layout, read)
