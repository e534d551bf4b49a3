"""Tokens on disk: all documents end to end, and an index of them. Only what is asked for takes memory.

A token that is not scored is stored as ~id, which is negative, so the loss mask needs no file of its own.
"""

import bisect
import copy
import itertools
import operator
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uzaleat.system.cache import cache_folder, unusable
from uzaleat.system.files import OpenFile
from uzaleat.tokenizer.dialogue import ROLES
from uzaleat.tokenizer.tokenizer import Tokenizer

MAX_MAPPED_BYTES = 1 << 22
CHUNK_ITEMS = 1 << 16  # a multiple of any block that a reader sums over

FILES = "tokens", "index", "sequences", "marks", "keys"

# The index has a document for each record. One that is trained on as several sequences has those in "sequences".
# A document takes length + 1 stored tokens: the first is only an input, and the last only a target.
DOCUMENT = np.dtype([("start", "<i8"), ("length", "<i4"), ("scored", "<i4"), ("kind", "i1")])
# A choice's kind is CHOICE plus the number of its right option, and only its markers are scored.
TEXT, DIALOGUE, CHOICE = range(3)
# A record that is kept whole has a negative kind, one for each label. Its sequences are its members.
LABELLED, MATCHES = "labelled texts", "matching pairs"
GROUPS = {"pairs": (-1,), "thumbs": (-2, -3), MATCHES: (-4,), LABELLED: (-5,)}
# The members of these are plain texts, as a model reads a prompt. Each ends with one target: its record's label.
TEXT_GROUPS = (*GROUPS[MATCHES], *GROUPS[LABELLED])
# A message's text runs from a mark with its role's number to the next mark, or to the end of the document.
MARK = np.dtype([("place", "<i8"), ("role", "i1")])
NO_ROLE = -1
# A record's copies have its key.
KEY = np.dtype([("start", "<i8"), ("length", "<i4"), ("key", "<u8")])
KEYS_AT_ONCE = 1 << 18


class StoredArray:
    """A read-only array in a file. Only a small one is mapped, as one touch of a mapping can make 2 MB resident.

    MADV_RANDOM does not prevent that. MADV_DONTNEED after every read does, but makes a read five times as slow, and
    a run reads ten thousand places before its first step.
    """

    def __init__(self, items: NDArray[Any], file: OpenFile | None = None) -> None:
        """With a file, `items` is its mapping, which is then never touched."""
        self._items, self._file = items, file

    @classmethod
    def open(cls, path: Path, dtype: np.dtype[Any]) -> "StoredArray":
        return cls._of_file(OpenFile(path.open("rb")), dtype)

    @classmethod
    def _of_file(cls, file: OpenFile, dtype: np.dtype[Any]) -> "StoredArray":
        items = np.frombuffer(file.mapped() if file.size() else b"", dtype)
        return cls(items, file if items.nbytes > MAX_MAPPED_BYTES else None)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, place: int) -> Any:
        return self.between(place, place + 1)[0]

    def between(self, first: int, last: int) -> NDArray[Any]:
        if not self._file:
            return self._items[first:last]
        return np.frombuffer(self._read(first, min(last, len(self)) - first), self._items.dtype)

    def take(self, places: NDArray[np.int64]) -> NDArray[Any]:
        if not self._file or not places.size:
            return self._items.take(places)
        flat = places.ravel()
        firsts = np.flatnonzero(np.diff(flat, prepend=-2) != 1)  # of the runs of neighbours
        runs = map(self._read, flat[firsts].tolist(), np.diff(firsts, append=len(flat)).tolist())
        return np.frombuffer(b"".join(runs), self._items.dtype).reshape(places.shape)

    def chunks(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """All the items, each chunk with the place of its first."""
        return ((first, self.between(first, first + CHUNK_ITEMS)) for first in range(0, len(self), CHUNK_ITEMS))

    def replaced(self, changes: Mapping[int, NDArray[Any]]) -> "StoredArray":
        """A copy in which the item at each of those places gives way to any number of others."""
        return self.rewritten(self._parts(changes))

    def rewritten(self, parts: Iterable[bytes]) -> "StoredArray":
        """A new array of these bytes. It lies in a temporary file, unless this one is small enough to be mapped."""
        if not self._file:
            return StoredArray(np.frombuffer(b"".join(parts), self._items.dtype))
        try:
            file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115 (the usual folder may be in memory)
            file.writelines(parts)
            file.flush()
        except OSError as error:
            raise unusable(error) from error
        return self._of_file(OpenFile(file), self._items.dtype)

    def _parts(self, changes: Mapping[int, NDArray[Any]]) -> Iterator[bytes]:
        start = 0
        for place in [*sorted(changes), len(self)]:
            for first in range(start, place, CHUNK_ITEMS):
                yield self.between(first, min(first + CHUNK_ITEMS, place)).tobytes()
            if place in changes:
                yield changes[place].tobytes()
            start = place + 1

    def _read(self, first: int, count: int) -> bytes:
        assert self._file
        return self._file.read(first * self._items.itemsize, count * self._items.itemsize)


class TokenStore:
    def __init__(self, folder: Path, tokenizer: Tokenizer, labels: Mapping[str, int] | None = None) -> None:
        self.labels = labels or {}  # of its labelled texts, in the order of their numbers, each with its count
        self._tokens = StoredArray.open(folder / "tokens", token_type(tokenizer))
        self._marks = StoredArray.open(folder / "marks", MARK)
        self.keys = StoredArray.open(folder / "keys", KEY)
        self.sequences = StoredArray.open(folder / "sequences", DOCUMENT)
        self.name, self.size, self.type = str(folder), len(self._tokens), token_type(tokenizer)
        self.control_ids = np.array(tokenizer.control_ids, np.int32)
        self._more: StoredArray | None = None

    def extended(self, path: Path) -> "TokenStore":
        """A store in which the tokens of that file follow these."""
        longer = copy.copy(self)
        longer._more = StoredArray.open(path, self.type)
        return longer

    def messages(self, start: int, end: int) -> list[tuple[str, int, int]]:
        """The role, start and end of each message's text between those places."""
        first, last = (bisect.bisect_left(self._marks, at, key=operator.itemgetter("place")) for at in (start, end))
        marks = itertools.pairwise([*self._marks.between(first, last).tolist(), (end, NO_ROLE)])
        return [(ROLES[role], begin, until) for (begin, role), (until, _) in marks if role != NO_ROLE]

    def read(self, places: NDArray[np.int64]) -> NDArray[np.int32]:
        """The tokens at those places, as stored."""
        if not self._more:
            return self._tokens.take(places).astype(np.int32)
        tokens, is_own = np.empty(places.shape, np.int32), places < self.size
        tokens[is_own], tokens[~is_own] = (
            self._tokens.take(places[is_own]),
            self._more.take(places[~is_own] - self.size),
        )
        return tokens


def token_ids(stored: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.maximum(stored, ~stored)


def choice_parts(stored: NDArray[np.int32]) -> list[NDArray[np.int32]]:
    """The ids of a stored choice's prompt, and then of each option."""
    return [~part[1:] for part in np.split(stored[:-1], np.flatnonzero(stored >= 0))]


def read_index(folder: Path) -> StoredArray:
    return StoredArray.open(folder / "index", DOCUMENT)


def count_copies(folder: Path) -> int:
    """Counts the duplicate records. Many keys are sorted in several passes, each over a share of them."""
    keys = StoredArray.open(folder / "keys", KEY)
    passes, distinct = 1 + len(keys) // KEYS_AT_ONCE, 0
    for remainder in range(passes):
        share = np.empty(0, np.uint64)
        for _, chunk in keys.chunks():
            share = np.concatenate([share, chunk["key"][chunk["key"] % passes == remainder]])
            share = np.unique(share) if len(share) > 2 * KEYS_AT_ONCE else share
        distinct += len(np.unique(share))
    return len(keys) - distinct


def token_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<i2" if tokenizer.vocab_size <= 1 << 15 else "<i4")
