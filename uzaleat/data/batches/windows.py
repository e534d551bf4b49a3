"""Cuts documents into windows of at most one context, and packs those into rows.

Windows are numbered, and computed only when asked for.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from uzaleat.data.documents import Documents, Entries
from uzaleat.data.shuffling import Ints, noise, permutation
from uzaleat.data.store import DIALOGUE

CHECKED_TOGETHER = 128
FOUND_TOGETHER = 2048
BLOCK = 32  # documents, of which only the first has its first part's number in memory

Key = tuple[int, int]  # the seed and the epoch


class Segments(NamedTuple):
    starts: Ints  # in the token store
    lengths: Ints

    def take(self, which: np.ndarray | slice) -> "Segments":
        return Segments(self.starts[which], self.lengths[which])

    def places(self) -> tuple[Ints, Ints]:
        """Where each input token lies in the store, [tokens]; and the segments' bounds among those, [segments + 1]."""
        bounds = np.zeros(len(self.lengths) + 1, np.int64)
        self.lengths.cumsum(out=bounds[1:])
        return (self.starts - bounds[:-1]).repeat(self.lengths) + np.arange(bounds[-1]), bounds


class Numbering:
    """A running index over the parts of all documents. `counts` gives each document's parts, which may be none."""

    def __init__(self, documents: Documents, counts: Callable[[Entries], Ints]) -> None:
        self._index, self._counts = documents.index, counts
        blocks = [
            np.add.reduceat(counts(entries), np.arange(0, len(entries), BLOCK)) for _, entries in self._index.chunks()
        ]
        self._firsts = np.concatenate([[0], *blocks]).cumsum()
        self.count = int(self._firsts[-1])

    def find(self, numbers: Ints) -> tuple[Ints, Entries, Ints]:
        """For each part: its document's number and entry, and its own number within that document."""
        found = (self._find(numbers[at : at + FOUND_TOGETHER]) for at in range(0, len(numbers), FOUND_TOGETHER))
        which, entries, within = map(np.concatenate, zip(*found, strict=True))
        return which, entries, within

    def _find(self, numbers: Ints) -> tuple[Ints, Entries, Ints]:
        index, rows = self._index, np.arange(len(numbers))
        blocks = np.searchsorted(self._firsts, numbers, side="right") - 1
        entries = index.take(np.minimum(blocks[:, None] * BLOCK + np.arange(min(BLOCK, len(index))), len(index) - 1))
        counts = self._counts(entries)
        beyond = (numbers - self._firsts[blocks])[:, None] - counts.cumsum(axis=1)  # each document's last part
        at = np.count_nonzero(beyond >= 0, axis=1)
        return blocks * BLOCK + at, entries[rows, at], (beyond + counts)[rows, at]


class Windows:
    def __init__(
        self,
        documents: Documents,
        context: int,
        answers_only: bool,
        lengths: Callable[[Entries], Ints] = lambda entries: entries["length"].astype(np.int64),
    ) -> None:
        """Unless `answers_only`, a prompt's tokens are targets too. `lengths` is how much of each document is used."""
        self._store, self._context, self._answers_only, self._lengths = documents.store, context, answers_only, lengths
        self._numbering = Numbering(documents, self._counts)
        self.count = self._numbering.count

    def _counts(self, entries: Entries) -> Ints:
        """The windows of each document. A long one has one to spare, for when its cuts are shifted."""
        lengths = self._lengths(entries)
        return -(-lengths // self._context) + (lengths > self._context)

    def cut(self, numbers: Ints, key: Key | None) -> Segments:
        """The windows with these numbers that hold a target. The key shifts the cuts in a text."""
        context = self._context
        which, documents, within = self._numbering.find(numbers)
        lengths, is_dialogue = self._lengths(documents), documents["kind"] == DIALOGUE
        is_cut = lengths > context
        starts = within * context
        # A dialogue that is mostly prompt is cut from its end, so that its answer sees all the prompt that fits.
        from_end = (-lengths % context) * (2 * documents["scored"] < lengths)
        starts -= is_cut * np.where(is_dialogue, from_end, noise(which, "shift", *key) % context if key else 0)
        starts, ends = np.maximum(starts, 0), np.minimum(starts + context, lengths)
        windows = Segments(documents["start"] + starts, ends - starts)

        useful = ends > starts
        doubtful = np.flatnonzero(useful & is_cut & is_dialogue & self._answers_only)
        for first in range(0, len(doubtful), CHECKED_TOGETHER):
            some = doubtful[first : first + CHECKED_TOGETHER]
            places, bounds = windows.take(some).places()
            useful[some] = np.maximum.reduceat(self._store.read(places + 1), bounds[:-1]) >= 0
        return windows.take(useful)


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
    """Sequence packing: fits windows into rows, each with `frame` extra tokens. With a key, the rows are shuffled."""
    row_of, rows = _fit(windows.lengths + frame, context)
    return Rows(windows, permutation(rows, 0, rows, "rows", *key, pool)[row_of] if key else row_of)


def _fit(lengths: Ints, context: int) -> tuple[Ints, int]:
    """Greedy bin packing, longest first. Returns the row of each window, and the number of rows."""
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
