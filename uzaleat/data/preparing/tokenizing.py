"""Records to the files of a token store, a batch at a time."""

import functools
import hashlib
import itertools
import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uzaleat.data.records import Choice, Example, key_of, texts_of
from uzaleat.data.store import CHOICE, DIALOGUE, DOCUMENT, KEY, MARK, NO_ROLE, TEXT, token_type
from uzaleat.errors import UzaleatError
from uzaleat.system.processes import forked_map
from uzaleat.tokenizer.dialogue import ROLES, Dialogue, exchange
from uzaleat.tokenizer.tokenizer import PIECE_CHARS, Span, Tokenizer

ID_BYTES = 4
MAX_KNOWN_CHARS = 24

# GPT-2's pre-tokenizer always ends a word where white space begins. Unlike Python, it takes \x1c to \x1f for none.
_WORDS = re.compile(r"[^\S\x1c-\x1f]*+[\S\x1c-\x1f]++|[^\S\x1c-\x1f]++")
_LOOSE_SPACE = re.compile(r" (?!\S)")

SPAN_BYTES = 8  # however short, a span takes memory


def lay_out(record: Example, tokenizer: Tokenizer) -> tuple[int, list[Span]]:
    """The document's kind, and its spans."""
    if isinstance(record, Choice):
        if tokenizer.mask_id is not None:
            marker = Span([tokenizer.mask_id], True)
            options = [span for option in record.options for span in (marker, Span(option, False))]
            spans = [Span([tokenizer.start_id], False), Span(record.prompt, False), *options]
            return CHOICE + record.answer, [*spans, Span([tokenizer.end_id], False)]
        record = exchange(record.prompt, record.options[record.answer])
    if isinstance(record, Dialogue) and (tokenizer.bare or (tokenizer.chat_template and tokenizer.mask_id is None)):
        spans = tokenizer.chat_spans(record.messages, reply_prompt=False)
        while not spans[-1].scored:  # nothing is learned from what follows the last answer
            spans.pop()
        return DIALOGUE, spans
    start, end = ([], []) if tokenizer.bare else ([tokenizer.start_id], [tokenizer.end_id])
    return TEXT, [Span(start, False), Span("\n\n".join(texts_of(record)), True), Span(end, True)]


def short_spans(spans: list[Span], tokenizer: Tokenizer) -> Iterator[Span]:
    for span in spans:
        if isinstance(span.content, str) and len(span.content) > PIECE_CHARS:
            for number, piece in enumerate(tokenizer.cut(span.content)):
                yield Span(piece, span.scored, None if number else span.role)
        else:
            yield span


class SpanEncoder:
    def __init__(self, tokenizer: Tokenizer, most_words: int) -> None:
        self._tokenizer, self._most_words = tokenizer, most_words
        self._by_word = tokenizer.splits_as_gpt2
        self._known: dict[str, bytes] = {}

    def encode(self, spans: Sequence[Span]) -> list[bytes]:
        """The ids of each span, as an array of int32."""
        known = self._known
        if len(known) > self._most_words:
            known.clear()
        texts = [self._words(span.content) for span in spans if isinstance(span.content, str)]
        new = list(set(itertools.chain.from_iterable(texts)).difference(known))
        known.update(zip(new, map(_packed, self._tokenizer.encode_many(new)), strict=True))
        encoded = (b"".join(map(known.__getitem__, words)) for words in texts)
        parts = [next(encoded) if isinstance(span.content, str) else _packed(span.content) for span in spans]
        for word in new:
            if len(word) > MAX_KNOWN_CHARS:
                del known[word]
        return parts

    def _words(self, text: str) -> list[str]:
        if not self._by_word:
            return [text]
        # Several times faster, where each space begins a word; but wrapped lines would leave many words joined.
        if "\0" not in text and not _LOOSE_SPACE.search(text) and text.count("\n") * 100 <= len(text):
            return text.replace(" ", "\0 ").split("\0")
        return _WORDS.findall(text)


def _packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()


class Piece(NamedTuple):
    """One span of a record that is too long for a batch."""

    span: Span
    ends: int | None  # the kind of the document that it ends; None if that goes on


# Of a span: its tokens, whether they are scored, its role, whether it was given as ids, and Piece's `ends`.
Outline = tuple[int, bool, str | None, bool, int | None]


def write_store(
    folder: Path,
    records: Iterable[Example],
    tokenizer: Tokenizer,
    batch_bytes: int = 1 << 16,
    known_words: int = 1 << 16,
    processes: int = 1,
) -> str:
    """Tokenizes the records into the folder. Returns a fingerprint of the tokens and the documents' bounds.

    A record with no target, such as a bare text of one token, is left out of the index.
    """
    folder.mkdir()
    encode = functools.partial(_encode, tokenizer, SpanEncoder(tokenizer, known_words))
    keys: deque[int] = deque()  # of the records that are being tokenized

    def keyed() -> Iterator[Example]:
        for record in records:
            keys.append(key_of(record))
            yield record

    batches = _batches(keyed(), tokenizer, batch_bytes)
    token_hash, index_hash = hashlib.sha256(), hashlib.sha256()
    start = size = scored = 0  # of the document in hand, which may span batches
    in_message = False
    with (
        (folder / "tokens").open("wb") as token_file,
        (folder / "index").open("wb") as index_file,
        (folder / "marks").open("wb") as mark_file,
        (folder / "keys").open("wb") as key_file,
    ):
        for tokens, outlines in forked_map(encode, batches, processes) if processes > 1 else map(encode, batches):
            documents, marks, known = [], [], []
            for count, is_scored, role, is_ids, ends in outlines:
                if role or (in_message and is_ids):
                    marks.append((start + size, ROLES.index(role) if role else NO_ROLE))
                    in_message = bool(role)
                if is_scored and count:
                    scored += count - (size == 0)
                size += count
                if ends is not None:
                    key = keys.popleft()
                    if scored:
                        documents.append((start, size - 1, scored, ends))
                        known.append((start, size - 1, key))
                    start, size, scored = start + size, 0, 0
            mark_file.write(np.array(marks, MARK).tobytes())
            key_file.write(np.array(known, KEY).tobytes())
            token_file.write(tokens)
            token_hash.update(tokens)
            index_file.write(entries := np.array(documents, DOCUMENT).tobytes())
            index_hash.update(entries)
        if not index_file.tell():
            raise UzaleatError("No usable record: each is a single token, which leaves nothing to predict.")
    return hashlib.sha256(token_hash.digest() + index_hash.digest()).hexdigest()[:32]


def _encode(tokenizer: Tokenizer, encoder: SpanEncoder, batch: list[Example | Piece]) -> tuple[bytes, list[Outline]]:
    """The tokens as they are stored, and an outline of each span."""
    pieces = [piece for item in batch for piece in ([item] if isinstance(item, Piece) else _pieces(item, tokenizer))]
    parts = encoder.encode([span for span, _ in pieces])
    counts = [len(part) // ID_BYTES for part in parts]
    ids = np.frombuffer(b"".join(parts), np.int32).astype(token_type(tokenizer))
    mask = np.repeat([span.scored for span, _ in pieces], counts)
    return np.where(mask, ids, ~ids).tobytes(), [
        (count, span.scored, span.role, not isinstance(span.content, str), ending)
        for count, (span, ending) in zip(counts, pieces, strict=True)
    ]


def _batches(records: Iterable[Example], tokenizer: Tokenizer, most_bytes: int) -> Iterator[list[Example | Piece]]:
    def sized() -> Iterator[tuple[Example | Piece, int]]:
        for record in records:
            size = sum(map(_bytes, texts_of(record)))
            if size <= most_bytes:
                yield record, size
            else:
                yield from ((Piece(span, ending), _bytes(span.content)) for span, ending in _pieces(record, tokenizer))

    batch: list[Example | Piece] = []
    room = most_bytes
    for item, size in sized():
        if batch and size > room:
            yield batch
            batch, room = [], most_bytes
        batch.append(item)
        room -= size
    if batch:
        yield batch


def _bytes(content: str | list[int]) -> int:
    """Estimates the size in UTF-8 without encoding."""
    return len(content) * (3 if isinstance(content, str) and not content.isascii() else 1) + SPAN_BYTES


def _pieces(record: Example, tokenizer: Tokenizer) -> Iterator[tuple[Span, int | None]]:
    kind, whole = lay_out(record, tokenizer)
    spans = short_spans(whole, tokenizer)
    held = next(spans)
    for span in spans:
        yield held, None
        held = span
    yield held, kind
