"""Packs windows into rows, and rows into batches."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.data.documents import Documents
from uzaleat.data.shuffling import Ints, permutation
from uzaleat.data.store import token_ids
from uzaleat.data.windows import Segments, Windows
from uzaleat.errors import UzaleatError

EVALUATION_POOL = 10_000


class TrainingBatches:
    """Endless shuffled batches, with every target once in each epoch.

    An epoch is a random order of all windows, taken a pool at a time. A pool's rows depend only on the seed, the epoch
    and the pool's number, so resuming packs one pool again and replays nothing.

    Without `pack`, for a model that knows no bounds and no mask, a row is one window and every token is a target.
    """

    def __init__(
        self,
        documents: Documents,
        context: int,
        rows: int,
        seed: int,
        shuffle_buffer: int = 10_000,
        position: dict[str, Any] | None = None,
        pack: bool = True,
    ) -> None:
        _check_positive({"--context": context, "--batch": rows, "--shuffle-buffer": shuffle_buffer})
        self._documents, self._windows = documents, Windows(documents, context, masked=pack)
        self._pack, self._epoch_targets = pack, documents.scored if pack else documents.tokens
        self._context, self._rows, self._seed, self._pool_size = context, rows, seed, shuffle_buffer
        self._order = [documents.tokens, documents.scored, context, seed, shuffle_buffer]
        self._order += [] if pack else [0]
        if position and len(position["order"]) != len(self._order):
            raise UzaleatError("The run cannot go on with a plugin that takes its batches in another form.")
        if position and position["order"] != self._order:
            raise UzaleatError(
                "The run cannot go on with other data, or another --context, --seed or --shuffle-buffer."
            )
        at: list[int] = position["at"] if position else [0, 0, 0, 0]
        self._epoch, self._pool, self._row, self._targets = at  # the last counts those given out in this epoch
        self._packed: Rows | None = None

    @property
    def position(self) -> dict[str, Any]:
        return {"at": [self._epoch, self._pool, self._row, self._targets], "order": list(self._order)}

    @property
    def epoch(self) -> float:
        return self._epoch + self._targets / self._epoch_targets

    def __iter__(self) -> "TrainingBatches":
        return self

    def __next__(self) -> Batch:
        parts = []
        wanted = self._rows
        while wanted and self._pool * self._pool_size < self._windows.count:
            if self._packed is None:
                self._packed = self._pack_pool()
            if self._row and self._row >= len(self._packed):
                break
            taken = min(wanted, len(self._packed) - self._row)
            parts.append(self._packed.segments(self._row, taken))
            wanted -= taken
            self._row += taken
            if self._row == len(self._packed):
                self._pool, self._row, self._packed = self._pool + 1, 0, None
        if not parts:
            raise UzaleatError("The run cannot go on: the place in the data that its file gives does not exist.")
        segments = parts[0] if len(parts) == 1 else Segments(*map(np.concatenate, zip(*parts, strict=True)))
        batch = _read_batch(self._documents, segments, masked=self._pack)
        self._targets += batch.scored
        if self._targets == self._epoch_targets:
            self._epoch, self._pool, self._row, self._targets, self._packed = self._epoch + 1, 0, 0, 0, None
        return batch

    def _pack_pool(self) -> "Rows":
        key = (self._seed, self._epoch)
        count, first = self._windows.count, self._pool * self._pool_size
        windows = self._windows.cut(permutation(count, first, min(first + self._pool_size, count), *key), key)
        if not self._pack:
            return Rows(windows, np.arange(len(windows.lengths)))
        row_of, rows = _fit(windows.lengths, self._context)
        return Rows(windows, permutation(rows, 0, rows, "rows", *key, self._pool)[row_of])  # _fit sorts them by length


def evaluation_batches(documents: Documents, context: int, rows: int) -> Iterator[Batch]:
    """Every target once, in consecutive windows from each document's start."""
    _check_positive({"--context": context, "--batch": rows})
    windows = Windows(documents, context)
    for first in range(0, windows.count, EVALUATION_POOL):
        pool = windows.cut(np.arange(first, min(first + EVALUATION_POOL, windows.count)), None)
        packed = Rows(pool, _fit(pool.lengths, context)[0])
        for row in range(0, len(packed), rows):
            yield _read_batch(documents, packed.segments(row, min(rows, len(packed) - row)))


class Rows:
    """Windows, in the order of the rows that they were put in."""

    def __init__(self, windows: Segments, row_of: Ints) -> None:
        self._windows = windows.take(np.argsort(row_of, kind="stable"))
        self._bounds = [0, *np.bincount(row_of).cumsum().tolist()]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def segments(self, first: int, rows: int) -> Segments:
        return self._windows.take(slice(self._bounds[first], self._bounds[first + rows]))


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


def _read_batch(documents: Documents, segments: Segments, masked: bool = True) -> Batch:
    places, bounds = segments.places()
    inputs, targets = documents.store.read(np.add.outer((0, 1), places))
    targets = np.maximum(targets, UNSCORED) if masked else token_ids(targets)
    return Batch(token_ids(inputs), targets, bounds.astype(np.int32))


def _check_positive(sizes: dict[str, int]) -> None:
    for flag, size in sizes.items():
        if size < 1:
            raise UzaleatError(f"{flag} must be at least 1, not {size}.")
