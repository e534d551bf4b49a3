"""Quantization proper: from rows of numbers to the blocks of a format that are nearest to them.

Each group tries several spans for its levels, refits each by least squares, and keeps the best. Where a format has
factors, those steps are then brought to whole multiples of one scale, again by trial.

Groups are laid out as [place in the group, group], so that every sum runs across long vectors.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from uzaleat.errors import UzaleatError
from uzaleat.graph.formats import Blocks, Format
from uzaleat.graph.tensor import Array

_IN_CACHE = 2**16  # weights
# How far inside the last level a group's extreme is tried, in steps. Below zero, it is clipped.
_MARGINS = (0, -0.9, -0.6, -0.3, 0.3, 0.6, 0.9, 1.3)
_MARGINS_AT_BOTH_ENDS = (*itertools.product((0, -0.35, 0.3), repeat=2), (-0.7, -0.7))

Grid = Array  # [1 or 2, groups]: what multiplies each group's levels; and what is then added, if the format has that


class RangeError(UzaleatError):
    """Numbers that a format cannot hold."""


@contextmanager
def rounding_of(name: str) -> Iterator[None]:
    """Gives a RangeError the name of its weight."""
    try:
        yield
    except RangeError as error:
        raise UzaleatError(f"{name} {error}") from error


def divided(x: Array | float, by: Array) -> Array:
    """Zero where `by` is."""
    return np.asarray(x / np.where(by, by, np.inf), np.float32)


def _dot(x: Array, y: Array) -> Array:
    """Not by BLAS, whose sums differ with the processor and the threads."""
    return np.asarray(np.einsum("pg,pg->g", x, y))


def _extreme(x: Array, axis: int) -> Array:
    """The value that is farthest from zero."""
    low, high = x.min(axis), x.max(axis)
    return np.asarray(np.where(-low > high, low, high))


def in_float16(x: Array) -> Array:
    with np.errstate(over="ignore"):
        halves = x.astype(np.float16)
    if not np.isfinite(halves).all():
        raise RangeError("holds numbers that are too large for this format, or not finite; leave the model unquantized")
    return halves


class Levels:
    """Rounds to the levels of a format."""

    def __init__(self, format: Format) -> None:
        self.by_code = np.array(format.table or range(-format.zero, 2**format.bits - format.zero), np.float32)
        self.low, self.high, self._is_even = self.by_code[0], self.by_code[-1], not format.table
        # A table's levels are whole, so the nearest changes only at a multiple of a half.
        halves, middles = np.arange(2 * self.low, 2 * self.high + 1) / 2, (self.by_code[1:] + self.by_code[:-1]) / 2
        self._codes = np.searchsorted(middles, halves, "right").astype(np.uint8)
        self._levels = self.by_code[self._codes]

    def _halves(self, x: Array) -> Array:
        return np.asarray(2 * (x.clip(self.low, self.high) - self.low), np.intp)

    def nearest(self, x: Array) -> Array:
        """It may overwrite x."""
        if self._is_even:
            return np.asarray(np.rint(x, out=x).clip(self.low, self.high, out=x))
        return self._levels.take(self._halves(x))

    def codes(self, x: Array) -> Array:
        """Of the nearest. It may overwrite x."""
        return (self.nearest(x) - self.low).astype(np.uint8) if self._is_even else self._codes.take(self._halves(x))


levels_of = cache(Levels)


class _Groups:
    """Some groups, and the grids that suit them."""

    def __init__(self, rows: Array, format: Format) -> None:
        self._format, self._levels = format, levels_of(format)
        self._x = x = np.ascontiguousarray(rows.reshape(-1, format.group).T)
        # Large weights count for more: a plain fit shrinks them, and a model feels that more than noise.
        self._weights = abs(x)
        self._weights += self._weights.mean(0)
        self._weights *= divided(1, self._weights.max(0).clip(1e-30))
        self._total = self._weights.sum(0)
        self._mean = divided(_dot(self._weights, x), self._total)
        self._centred = x - self._mean if format.has_minimum else x

    def _in_steps(self, grid: Grid) -> Array:
        inverse = 1 / np.where(abs(grid[0]) > 1e-30, grid[0], np.inf)
        if len(grid) == 1:
            return np.asarray(self._x * inverse)
        shifted: Array = self._x - grid[1]
        shifted *= inverse
        return shifted

    def _error(self, grid: Grid) -> Array:
        misses = self._in_steps(grid)
        misses = self._levels.nearest(misses)
        misses *= grid[0]
        misses -= self._x if len(grid) == 1 else self._x - grid[1]
        return _dot(np.square(misses, out=misses), self._weights)

    def _refitted(self, grid: Grid) -> tuple[Grid, Array]:
        """The best grid for the levels that are nearest on this one, and its error, less a constant."""
        levels = self._levels.nearest(self._in_steps(grid))
        if has_offsets := len(grid) == 2:
            levels -= (mean := divided(_dot(levels, self._weights), self._total))
        weighted = levels * self._weights
        product = _dot(weighted, self._centred)
        steps = divided(product, _dot(weighted, levels))
        return np.stack([steps, self._mean - steps * mean]) if has_offsets else steps[None], -steps * product

    def _spans(self) -> Iterator[Grid]:
        levels, format = self._levels, self._format
        if not format.has_minimum:
            extreme, step = _extreme(self._x, 0), levels.by_code[1] - levels.low
            yield from (extreme[None] / np.float32(levels.low + margin * step) for margin in _MARGINS)
            if format.table:  # its two ends differ
                yield from (extreme[None] / np.float32(levels.high - margin * step) for margin in _MARGINS[:5])
            return
        low, high = self._x.min(0), self._x.max(0)
        for below, above in _MARGINS_AT_BOTH_ENDS:
            steps = (high - low) / np.float32(levels.high - below - above)
            yield np.stack([steps, low - np.float32(below) * steps])

    def fitted(self) -> Grid:
        grid = self._refitted(_best(map(self._refitted, self._spans())))[0]
        if self._format.factor_bits and len(grid) == 2 and (is_above := grid[1] > 0).any():
            # A block's offsets have one sign, so such a group's levels must start from zero.
            grid = np.where(is_above, np.stack([self._x.max(0) / self._levels.high, 0 * grid[1]]), grid)
        return grid

    def factored(self, wanted: Grid) -> tuple[Array, Array]:
        """Floats for each block and whole factors for each group, whose products make a grid that is near this."""
        format, zero = self._format, self._format.factor_zero
        groups, most = format.block // format.group, 2**format.factor_bits - 1 - zero
        exact = _extreme(wanted.reshape(len(wanted), -1, groups), 2) / np.float32(-zero or most)
        floats = in_float16(exact)
        # A subnormal float is coarse, and if it were too small then no factor would reach.
        floats = np.where(abs(floats) < 0.999 * abs(exact), np.nextafter(floats, in_float16(np.sign(exact))), floats)
        units = floats.astype(np.float32).repeat(groups, 1)
        middle = np.rint(divided(wanted, units))

        def trials() -> Iterator[tuple[Array, Array]]:
            for shift in (0, -1, 1):
                factors = (middle[:1] + shift).clip(-zero, most)
                if format.has_minimum:  # the middle of the levels stays where it was
                    offsets = wanted[1] + (wanted[0] - factors[0] * units[0]) * (self._levels.high / 2)
                    factors = np.stack([factors[0], np.rint(divided(offsets, units[1])).clip(0, most)])
                yield factors, self._error(factors * units)

        return floats, _best(trials())

    def codes(self, grid: Grid) -> Array:
        return self._levels.codes(self._in_steps(grid)).T


def _best(trials: Iterable[tuple[Array, Array]]) -> Array:
    """For each group, the first choice of those with the least error."""
    (best, least), *others = trials
    for choice, error in others:
        best, least = np.where(error < least, choice, best), np.minimum(error, least)
    return best


def _searched(rows: Array, format: Format) -> Blocks:
    groups = _Groups(rows, format)
    if format.factor_bits:
        floats, factors = groups.factored(groups.fitted())
        grid = floats.astype(np.float32).repeat(format.block // format.group, 1) * factors
        whole = dict(zip(("factors", "minimum_factors"), (factors + format.factor_zero).astype(np.uint8), strict=False))
    else:
        floats, whole = in_float16(groups.fitted()), {}
        grid = floats.astype(np.float32)
    fields = {"codes": groups.codes(grid)} | dict(zip(("scales", "minima"), floats, strict=False)) | whole
    return Blocks(**{name: np.ascontiguousarray(field).reshape(len(rows), -1) for name, field in fields.items()})


def _int8(rows: Array, format: Format) -> Blocks:
    blocks = rows.reshape(len(rows), -1, format.group)
    # Scales keep 11 bits, so that weights which were unpacked, with a rounding error, give the same scales again.
    fractions, exponents = np.frexp(abs(blocks).max(-1) / np.float32(format.zero - 1))
    scales = np.ldexp(np.rint(fractions * 2**11), exponents - 11)
    scales[scales < np.finfo(np.float32).tiny] = 0  # kernels take subnormal numbers as zero
    codes = np.rint(divided(blocks, scales[..., None])) + format.zero
    return Blocks(codes.astype(np.uint8).reshape(rows.shape), scales)


def joined(pieces: Sequence[Blocks]) -> Blocks:
    """Their rows, one after another."""
    return Blocks(*(None if parts[0] is None else np.vstack(parts) for parts in zip(*pieces, strict=True)))  # type: ignore[arg-type]


@np.errstate(all="ignore")
def rounded(rows: Array, format: Format) -> Blocks:
    """Of fp32 rows that are whole blocks long. A row's result depends on no other row."""
    if format.scale_bits == 32:
        return _int8(rows, format)
    if not abs(rows).max() < 1e12:  # no format reaches that, and the sums of squares stay finite below it
        in_float16(rows)
    step = max(_IN_CACHE // rows.shape[1], 1)
    return joined([_searched(rows[first : first + step], format) for first in range(0, len(rows), step)])
