"""Packs windows into rows."""

from bisect import bisect_right

import numpy as np

from uzaleat.data.shuffling import Ints, permutation
from uzaleat.data.windows import Key, Segments


class Rows:
    """Windows, in the order of the rows that they were put in."""

    def __init__(self, windows: Segments, row_of: Ints) -> None:
        self._windows = windows.take(np.argsort(row_of, kind="stable"))
        self._bounds = [0, *np.bincount(row_of).cumsum().tolist()]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def segments(self, first: int, rows: int) -> Segments:
        return self._windows.take(slice(self._bounds[first], self._bounds[first + rows]))


def one_to_a_row(windows: Segments) -> Rows:
    return Rows(windows, np.arange(len(windows.lengths)))


def packed(windows: Segments, context: int, key: Key | None, pool: int, frame: int = 0) -> Rows:
    """Each window takes `frame` tokens more than its length. With a key, the rows are shuffled."""
    row_of, rows = _fit(windows.lengths + frame, context)
    return Rows(windows, permutation(rows, 0, rows, "rows", *key, pool)[row_of] if key else row_of)


def _fit(lengths: Ints, context: int) -> tuple[Ints, int]:
    """The row of each window, and the count of rows. Each row takes the longest windows that still fit it."""
    left = np.bincount(lengths).tolist()  # by length
    sizes = [size for size, count in enumerate(left) if count]
    placed: list[int] = []  # triples: a length, a row, and how many windows of that length go in it
    rows = 0
    while sizes:
        room = context
        while at := bisect_right(sizes, room):
            size = sizes[at - 1]
            count = min(room // size, left[size])
            placed += (size, rows, count)
            room -= size * count
            left[size] -= count
            if not left[size]:
                del sizes[at - 1]
        rows += 1
    triples = np.array(placed, np.int64).reshape(-1, 3)
    triples = triples[np.argsort(triples[:, 0], kind="stable")]
    row_of = np.empty_like(lengths)
    row_of[np.argsort(lengths, kind="stable")] = triples[:, 1].repeat(triples[:, 2])
    return row_of, rows
