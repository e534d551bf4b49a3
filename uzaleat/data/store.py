"""Tokens on disk: all documents end to end, and an index of them.

A token that is not scored is stored as ~id, which is negative, so the loss mask needs no file of its own.
"""

import bisect
import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uzaleat.data.records import ROLES, Record
from uzaleat.data.span_encoder import ID_BYTES, SpanEncoder
from uzaleat.data.stored_array import StoredArray
from uzaleat.data.tokenizer import PIECE_CHARS, Span, Tokenizer
from uzaleat.errors import UzaleatError

# A document takes length + 1 stored tokens: the first is only an input, and the last only a target.
DOCUMENT = np.dtype([("start", "<i8"), ("length", "<i4"), ("scored", "<i4"), ("dialogue", "?")])
# A message's text runs from a mark with its role's number to the next mark, or to the end of the document.
MARK = np.dtype([("place", "<i8"), ("role", "i1")])
NO_ROLE = -1


class TokenStore:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._tokens = StoredArray.open(folder / "tokens", _token_type(tokenizer))
        self._marks = StoredArray.open(folder / "marks", MARK)

    def messages(self, start: int, end: int) -> list[tuple[str, int, int]]:
        """The role, start and end of each message's text between those places."""
        first, last = (bisect.bisect_left(self._marks, at, key=operator.itemgetter("place")) for at in (start, end))
        marks = itertools.pairwise([*self._marks.between(first, last).tolist(), (end, NO_ROLE)])
        return [(ROLES[role], begin, until) for (begin, role), (until, _) in marks if role != NO_ROLE]

    def read(self, places: NDArray[np.int64]) -> NDArray[np.int32]:
        """The tokens at those places, as stored."""
        return self._tokens.take(places).astype(np.int32)


def token_ids(stored: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.maximum(stored, ~stored)


def read_index(folder: Path) -> StoredArray:
    return StoredArray.open(folder / "index", DOCUMENT)


def write_store(
    folder: Path,
    records: Iterable[Record],
    tokenizer: Tokenizer,
    batch_bytes: int = 1 << 18,
    known_words: int = 1 << 16,
) -> str:
    """Tokenizes the records into the folder. Returns a fingerprint of the tokens and the documents' bounds.

    A record with no target, such as a bare text of one token, is left out of the index.
    """
    folder.mkdir()
    encoder = SpanEncoder(tokenizer, known_words)
    token_hash, index_hash = hashlib.sha256(), hashlib.sha256()
    start = size = scored = 0  # of the document in hand, which may span batches
    in_message = False
    with (
        (folder / "tokens").open("wb") as token_file,
        (folder / "index").open("wb") as index_file,
        (folder / "marks").open("wb") as mark_file,
    ):
        for spans, endings in _batches(records, tokenizer, batch_bytes):
            parts = encoder.encode(spans)
            counts = [len(part) // ID_BYTES for part in parts]
            documents, marks = [], []
            for number, (span, count) in enumerate(zip(spans, counts, strict=True)):
                if span.role or (in_message and not isinstance(span.content, str)):
                    marks.append((start + size, ROLES.index(span.role) if span.role else NO_ROLE))
                    in_message = bool(span.role)
                scored += span.scored * max(count - (size == 0), 0)
                size += count
                if number in endings:
                    if scored:
                        documents.append((start, size - 1, scored, endings[number]))
                    start, size, scored = start + size, 0, 0
            mark_file.write(np.array(marks, MARK).tobytes())
            ids = np.frombuffer(b"".join(parts), np.int32).astype(_token_type(tokenizer))
            mask = np.repeat([span.scored for span in spans], counts)
            for file, digest, array in (
                (token_file, token_hash, np.where(mask, ids, ~ids)),
                (index_file, index_hash, np.array(documents, DOCUMENT)),
            ):
                file.write(data := array.tobytes())
                digest.update(data)
        if not index_file.tell():
            raise UzaleatError("No usable record: each is a single token, which leaves nothing to predict.")
    return hashlib.sha256(token_hash.digest() + index_hash.digest()).hexdigest()[:32]


def _batches(
    records: Iterable[Record], tokenizer: Tokenizer, most_bytes: int
) -> Iterator[tuple[list[Span], dict[int, bool]]]:
    """Spans to encode together; and for each one that ends a document, by its number, whether that is a dialogue."""
    spans: list[Span] = []
    endings: dict[int, bool] = {}
    size = 0
    for record in records:
        for span in _spans(record, tokenizer):
            if size > most_bytes:
                yield spans, endings
                spans, endings, size = [], {}, 0
            spans.append(span)
            is_wide = isinstance(span.content, str) and not span.content.isascii()
            size += len(span.content) * (3 if is_wide else 1) + 4  # however short, a span takes memory
        endings[len(spans) - 1] = not isinstance(record, str)
    yield spans, endings


def _spans(record: Record, tokenizer: Tokenizer) -> Iterator[Span]:
    if isinstance(record, str):
        edge = [] if tokenizer.bare else [tokenizer.start_id]
        spans = [Span(edge, False), Span(record, True), Span(edge, True)]
    else:
        spans = tokenizer.chat_spans(record, reply_prompt=False)
        while not spans[-1].scored:  # nothing is learned from what follows the last answer
            spans.pop()
    for span in spans:
        if isinstance(span.content, str) and len(span.content) > PIECE_CHARS:
            for number, piece in enumerate(tokenizer.cut(span.content)):
                yield Span(piece, span.scored, None if number else span.role)
        else:
            yield span


def _token_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<i2" if tokenizer.vocab_size <= 1 << 15 else "<i4")
