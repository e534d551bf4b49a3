"""Deduplication between training and held-out data: no record, and no long run of a text's tokens, is in both.

Both are found by 64-bit keys. Those of the held-out data are in memory, and the training data streams past them.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from uzaleat.data.documents import MIN_HELD_TOKENS, Documents, Entries
from uzaleat.data.shuffling import Ints, noise
from uzaleat.data.store import TEXT
from uzaleat.system import cache

RUN_TOKENS = 32  # an n-gram this long counts as a repeated passage; a power of two
MAX_RUN_KEYS = 1 << 17  # of larger held-out data, only every so many runs are looked for
BLOCK_TOKENS = 1 << 15  # hashed at a time
COPIED_SHARE = 0.75  # of a held-out text: if more is repeated, it is a copy, and does not merely quote
SMALL_DATA_FACTOR = 4  # times as much of the training data may go if there would otherwise be no validation

_ODD = np.uint64(0x9E3779B97F4A7C15)


class Marks(NamedTuple):
    """Spans of documents, each with a hash of its content."""

    keys: NDArray[np.uint64]
    spans: Ints  # [marks, 2]: the place of the first input in the token store, and the place after the last

    def take(self, which: NDArray[Any]) -> "Marks":
        return Marks(self.keys[which], self.spans[which])


class Split(NamedTuple):
    train: Documents
    held_out: Documents | None


def separate(train: Documents, held_out: Documents, max_lost: int, *cache_key: Any) -> Split:
    """Removes copies of held-out documents from the training data, up to `max_lost` tokens.

    Whatever is still in both then leaves the held-out data. A side that loses nothing is returned as it came.
    """

    def find(folder: Path) -> bool:
        repeats = _Repeats(held_out, train)
        if len(lost := repeats.of_affordable_copies(max_lost)):
            repeats = _Repeats(held_out, train.without(lost))
        np.save(folder / "train.npy", lost)
        np.save(folder / "held.npy", repeats.in_held_out())
        return True

    cache.remembered(entry := cache.entry_path("copies", max_lost, *cache_key), find)
    return Split(train.without(np.load(entry / "train.npy")), held_out.without(np.load(entry / "held.npy")) or None)


class _Repeats:
    """How often each held-out record, and each run of held-out text, occurs in the training data."""

    def __init__(self, held_out: Documents, train: Documents) -> None:
        self._train, self._held = train, held_out.index.between(0, len(held_out))
        self._stride = 1 + held_out.tokens // MAX_RUN_KEYS
        self._records = _joined(_records(held_out))
        self._runs = _joined(_runs(held_out, self._stride, self._stride - 1))
        self._record_counts = _counts(self._records.keys, _records(train))
        self._run_counts = _counts(self._runs.keys, _runs(train, 1, 0))

    def in_held_out(self) -> Ints:
        return _merged([self._records.spans[self._record_counts > 0], self._runs.spans[self._run_counts > 0]])

    def of_affordable_copies(self, max_lost: int) -> Ints:
        """The spans of training data that repeat a held-out document, the cheapest to remove first."""
        lengths = self._held["length"].astype(np.int64)
        repeated = _merged([self._runs.spans[self._run_counts > 0]])
        is_mostly_repeated = self._sums(repeated, repeated[:, 1] - repeated[:, 0]) > COPIED_SHARE * lengths
        record_costs = self._sums(self._records.spans, self._record_counts) * lengths
        by_runs = is_mostly_repeated & (record_costs == 0)
        # A run adds `stride` tokens to the stretch that it lies in, and the first adds all of its own.
        most = np.zeros_like(lengths)
        np.maximum.at(most, self._owners(self._runs.spans), self._run_counts)
        run_costs = self._sums(self._runs.spans, self._run_counts) * self._stride + RUN_TOKENS * most
        costs = record_costs + by_runs * run_costs

        order = np.lexsort((noise(np.arange(len(costs)), "copies"), costs))
        spent, is_needed = costs[order].cumsum(), lengths[order].cumsum() - lengths[order] < MIN_HELD_TOKENS
        stretched = min(SMALL_DATA_FACTOR * max_lost, self._train.tokens // 2)
        is_kept = np.zeros(len(costs), bool)
        is_kept[order] = (spent <= max_lost) | (is_needed & (spent <= stretched))
        records = self._records.keys[(is_kept & (record_costs > 0))[self._owners(self._records.spans)]]
        runs = self._runs.keys[(is_kept & by_runs)[self._owners(self._runs.spans)]]
        found = _matches(records, _records(self._train)), _matches(runs, _runs(self._train, 1, self._stride - 1))
        return _merged([_merged([marks.spans]) for matches in found for marks in matches])

    def _owners(self, spans: Ints) -> Ints:
        return np.searchsorted(self._held["start"], spans[:, 0], side="right") - 1

    def _sums(self, spans: Ints, values: Ints) -> Ints:
        """The totals for each held-out document."""
        return np.bincount(self._owners(spans), values, len(self._held)).astype(np.int64)


def _records(documents: Documents) -> Iterator[Marks]:
    """The documents that are whole records."""
    for _, keyed in documents.store.keys.chunks():
        entries = documents.between(keyed["start"][0], keyed["start"][-1] + 1)
        keyed = keyed[np.searchsorted(keyed["start"], entries["start"], side="right") - 1]
        whole = keyed[(keyed["start"] == entries["start"]) & (keyed["length"] == entries["length"])]
        yield Marks(whole["key"], np.column_stack([whole["start"], whole["start"] + whole["length"]]))


def _runs(documents: Documents, stride: int, slack: int) -> Iterator[Marks]:
    """Every `stride`th n-gram within a text. Its span takes in `slack` more tokens on both sides."""
    for _, entries in documents.index.chunks():
        texts: Entries = entries[(entries["kind"] == TEXT) & (entries["length"] >= RUN_TOKENS - 1)]
        starts, ends = texts["start"].copy(), texts["start"] + texts["length"]
        bounds = np.concatenate([[0], (ends + 1 - starts).cumsum()])  # of the texts, laid end to end
        for first in range(0, bounds[-1] - RUN_TOKENS + 1, BLOCK_TOKENS):
            numbers = np.arange(first, min(first + BLOCK_TOKENS + RUN_TOKENS - 1, bounds[-1]))
            owners = np.arange(len(texts)).repeat(np.diff(bounds.clip(first, numbers[-1] + 1)))
            places = (starts - bounds[:-1])[owners] + numbers
            keys = _run_keys(documents.store.read(places))
            taken = np.flatnonzero(owners[: len(keys)] == owners[RUN_TOKENS - 1 :])[::stride]
            places, owners = places[taken], owners[taken]
            firsts = np.maximum(places - 1 - slack, starts[owners])  # the input whose target is the run's first token
            yield Marks(
                keys[taken], np.column_stack([firsts, np.minimum(places + RUN_TOKENS - 1 + slack, ends[owners])])
            )


def _run_keys(tokens: NDArray[np.int32]) -> NDArray[np.uint64]:
    """A polynomial hash of the n-gram that starts at each token, built by doubling its length."""
    keys, width = tokens.astype(np.uint64) * _ODD, 1
    while width < RUN_TOKENS:
        keys = keys[:-width] * np.uint64(pow(int(_ODD), width, 1 << 64)) + keys[width:]
        width *= 2
    return keys


def _matches(keys: NDArray[np.uint64], stream: Iterator[Marks]) -> Iterator[Marks]:
    """The marks that have one of the keys. A table of the keys' top bits turns most away before the search."""
    if not len(keys):
        return
    keys, shift = np.sort(keys), np.uint64(64 - 21)
    is_known = np.zeros(1 << 21, bool)
    is_known[keys >> shift] = True
    for marks in stream:
        marks = marks.take(np.flatnonzero(is_known[marks.keys >> shift]))
        yield marks.take(keys.take(np.searchsorted(keys, marks.keys), mode="clip") == marks.keys)


def _counts(keys: NDArray[np.uint64], stream: Iterator[Marks]) -> Ints:
    ordered, counts = np.sort(keys), np.zeros(len(keys), np.int64)
    for marks in _matches(keys, stream):
        np.add.at(counts, np.searchsorted(ordered, marks.keys), 1)
    return counts[np.searchsorted(ordered, keys)]


def _joined(stream: Iterator[Marks]) -> Marks:
    parts = [Marks(np.empty(0, np.uint64), np.empty((0, 2), np.int64)), *stream]
    return Marks(*map(np.concatenate, zip(*parts, strict=True)))


def _merged(parts: list[Ints]) -> Ints:
    """The spans in order, with those that touch joined."""
    spans = np.concatenate([np.empty((0, 2), np.int64), *parts])
    firsts, lasts = np.sort(spans[:, 0]), np.sort(spans[:, 1])
    opens = np.ones(len(spans), bool)
    opens[1:] = firsts[1:] > lasts[:-1]
    return np.column_stack([firsts[opens], lasts[np.roll(opens, -1)]])
