"""Cuts documents into windows of at most one context. Windows are numbered, and computed only when asked for."""

from typing import NamedTuple

import numpy as np

from uzaleat.data.documents import Documents, Entries
from uzaleat.data.shuffling import Ints, noise

CHECKED_TOGETHER = 128
FOUND_TOGETHER = 2048
BLOCK = 32  # documents, of which only the first has its first window's number in memory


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


class Windows:
    def __init__(self, documents: Documents, context: int, masked: bool = True) -> None:
        """Unless `masked`, a prompt's tokens are targets too."""
        self._documents, self._context, self._masked = documents, context, masked
        blocks = [
            np.add.reduceat(self._counts(entries), np.arange(0, len(entries), BLOCK))
            for _, entries in documents.index.chunks()
        ]
        self._firsts = np.concatenate([[0], *blocks]).cumsum()
        self.count = int(self._firsts[-1])

    def _counts(self, entries: Entries) -> Ints:
        """A long document has a spare number, for the window that a shifted grid adds."""
        lengths: Ints = entries["length"].astype(np.int64)
        return -(-lengths // self._context) + (lengths > self._context)

    def _find(self, numbers: Ints) -> tuple[Ints, Entries, Ints]:
        """For each window: its document's number and entry, and its own number within that document."""
        index, rows = self._documents.index, np.arange(len(numbers))
        blocks = np.searchsorted(self._firsts, numbers, side="right") - 1
        entries = index.take(np.minimum(blocks[:, None] * BLOCK + np.arange(min(BLOCK, len(index))), len(index) - 1))
        counts = self._counts(entries)
        beyond = (numbers - self._firsts[blocks])[:, None] - counts.cumsum(axis=1)  # each document's last window
        at = np.count_nonzero(beyond >= 0, axis=1)
        return blocks * BLOCK + at, entries[rows, at], (beyond + counts)[rows, at]

    def cut(self, numbers: Ints, key: tuple[int, int] | None) -> Segments:
        """The windows with these numbers that hold a target. The key shifts the cuts; None starts each at the start."""
        context = self._context
        found = (
            self._find(numbers[first : first + FOUND_TOGETHER]) for first in range(0, len(numbers), FOUND_TOGETHER)
        )
        which, documents, within = map(np.concatenate, zip(*found, strict=True))
        lengths = documents["length"].astype(np.int64)
        is_cut = lengths > context
        starts = within * context
        if key:
            # A dialogue that is mostly prompt is cut from its end, so that its answer sees all the prompt that fits.
            from_end = (-lengths % context) * (2 * documents["scored"] < lengths)
            starts -= is_cut * np.where(documents["dialogue"], from_end, noise(which, "shift", *key) % context)
        starts, ends = np.maximum(starts, 0), np.minimum(starts + context, lengths)
        windows = Segments(documents["start"] + starts, ends - starts)

        useful = ends > starts
        doubtful = np.flatnonzero(useful & is_cut & documents["dialogue"] & self._masked)
        for first in range(0, len(doubtful), CHECKED_TOGETHER):
            some = doubtful[first : first + CHECKED_TOGETHER]
            places, bounds = windows.take(some).places()
            useful[some] = np.maximum.reduceat(self._documents.store.read(places + 1), bounds[:-1]) >= 0
        return windows.take(useful)
