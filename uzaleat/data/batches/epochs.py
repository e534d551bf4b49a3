"""Passes over the data in batches, whatever a model learns from it."""

from collections.abc import Iterator
from typing import Any, Protocol, Self

import numpy as np

from uzaleat.batch import Batch
from uzaleat.data.batches.windows import Key, Rows, Segments
from uzaleat.data.documents import Documents
from uzaleat.data.shuffling import Ints, permutation
from uzaleat.errors import UzaleatError

EVALUATION_POOL = 10_000


class Batching(Protocol):
    """How documents become batches. Its keys are None in evaluation, which shuffles and shifts nothing."""

    documents: Documents
    context: int
    tag: list[int]  # tells its positions from another batching's
    count: int  # of its numbered segments
    total: int  # what `progress` adds up to in an epoch

    def rows(self, numbers: Ints, key: Key | None, pool: int) -> Rows: ...

    def read(self, segments: Segments, key: Key | None) -> Batch: ...

    def progress(self, batch: Batch) -> int: ...


class Epochs:
    """Endless shuffled batches, with every segment once in each epoch.

    An epoch is a random order of all segments, taken a pool at a time. A pool's rows depend only on the seed, the epoch
    and the pool's number, so resuming packs one pool again and replays nothing.
    """

    def __init__(
        self, batching: Batching, rows: int, seed: int, shuffle_buffer: int, position: dict[str, Any] | None
    ) -> None:
        check_least("--batch", rows)
        check_least("--shuffle-buffer", shuffle_buffer)
        self._batching, self._rows, self._seed, self._pool_size = batching, rows, seed, shuffle_buffer
        order = [batching.documents.tokens, batching.documents.scored, batching.context, seed, shuffle_buffer]
        self._order = order + batching.tag
        if position and position["order"][len(order) :] != batching.tag:
            raise UzaleatError("The run cannot go on with a plugin that takes its batches in another form.")
        if position and position["order"] != self._order:
            raise UzaleatError(
                "The run cannot go on with other data, or another --context, --seed or --shuffle-buffer."
            )
        at: list[int] = position["at"] if position else [0, 0, 0, 0]
        self._epoch, self._pool, self._row, self._progress = at
        self._packed: Rows | None = None

    @property
    def position(self) -> dict[str, Any]:
        return {"at": [self._epoch, self._pool, self._row, self._progress], "order": list(self._order)}

    @property
    def epoch(self) -> float:
        return self._epoch + self._progress / self._batching.total

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batching, key = self._batching, (self._seed, self._epoch)
        parts = []
        wanted = self._rows
        while wanted and (first := self._pool * self._pool_size) < batching.count:
            if self._packed is None:
                numbers = permutation(batching.count, first, min(first + self._pool_size, batching.count), *key)
                self._packed = batching.rows(numbers, key, self._pool)
            if self._row and self._row >= len(self._packed):
                break
            taken = min(wanted, len(self._packed) - self._row)
            parts.append(self._packed.segments(self._row, taken))
            wanted -= taken
            self._row += taken
            if self._row == len(self._packed):
                self._pool, self._row, self._packed = self._pool + 1, 0, None
        if wanted == self._rows:
            raise UzaleatError("The run cannot go on: the place in the data that its file gives does not exist.")
        segments = parts[0] if len(parts) == 1 else Segments(*map(np.concatenate, zip(*parts, strict=True)))
        batch = batching.read(segments, key)
        self._progress += batching.progress(batch)
        if self._progress == batching.total:
            self._epoch, self._pool, self._row, self._progress, self._packed = self._epoch + 1, 0, 0, 0, None
        return batch


def one_pass(batching: Batching, rows: int) -> Iterator[Batch]:
    """Every segment once, the same each time."""
    check_least("--batch", rows)
    for first in range(0, batching.count, EVALUATION_POOL):
        packed = batching.rows(np.arange(first, min(first + EVALUATION_POOL, batching.count)), None, 0)
        for row in range(0, len(packed), rows):
            yield batching.read(packed.segments(row, min(rows, len(packed) - row)), None)


def check_least(flag: str, size: int, least: int = 1) -> None:
    if size < least:
        raise UzaleatError(f"{flag} must be at least {least}, not {size}.")
