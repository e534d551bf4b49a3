"""Records to the files of a token store, a batch at a time."""

import functools
import hashlib
import itertools
import re
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uzaleat.data.records import Choice, Example, Group, key_of, texts_of
from uzaleat.data.store import (
    CHOICE,
    DIALOGUE,
    DOCUMENT,
    FILES,
    GROUPS,
    KEY,
    MARK,
    NO_ROLE,
    TEXT,
    TEXT_GROUPS,
    token_type,
)
from uzaleat.system.processes import forked_map
from uzaleat.tokenizer.chat_template import Layout, Span
from uzaleat.tokenizer.dialogue import ROLES, Dialogue, exchange
from uzaleat.tokenizer.tokenizer import PIECE_CHARS, Tokenizer

ID_BYTES = 4
MAX_KNOWN_CHARS = 24

# GPT-2's pre-tokenizer always ends a word where white space begins. Unlike Python, it takes \x1c to \x1f for none.
_WORDS = re.compile(r"[^\S\x1c-\x1f]*+[\S\x1c-\x1f]++|[^\S\x1c-\x1f]++")
_LOOSE_SPACE = re.compile(r" (?!\S)")

SPAN_BYTES = 8  # however short, a span takes memory


def _choice_spans(choice: Choice, tokenizer: Tokenizer) -> list[Span]:
    """For an encoder, whose mask token marks each option."""
    assert tokenizer.mask_id is not None
    options = [span for option in choice.options for span in (Span([tokenizer.mask_id], True), Span(option, False))]
    return [Span([tokenizer.start_id], False), Span(choice.prompt, False), *options, Span([tokenizer.end_id], False)]


def _text_spans(text: str, label: int, tokenizer: Tokenizer) -> list[Span]:
    """For a member of one of the TEXT_GROUPS."""
    before, after = tokenizer.prompt_edges
    return [Span(before, False), Span(text, False), Span(after, False), Span([label], True)]


def _lay_out(examples: list[Example], tokenizer: Tokenizer, day: str | None) -> Iterator[tuple[int, Layout]]:
    """The kind of each document, and its spans."""
    is_encoder = tokenizer.mask_id is not None
    chats = tokenizer.bare or (tokenizer.chat_template and not is_encoder)
    examples = [
        exchange(one.prompt, one.options[one.answer]) if isinstance(one, Choice) and not is_encoder else one
        for one in examples
    ]
    members = (member for one in examples for member in (one.members if isinstance(one, Group) else [one]))
    dialogues = [one for one in members if chats and isinstance(one, Dialogue)]
    layouts = iter(tokenizer.lay_out(dialogues, day) if dialogues else ())
    start, end = ([], []) if tokenizer.bare else ([tokenizer.start_id], [tokenizer.end_id])
    for example in examples:
        if isinstance(example, Choice):
            yield CHOICE + example.answer, Layout([_choice_spans(example, tokenizer)])
        elif isinstance(example, Group) and (kind := GROUPS[example.kind][0]) in TEXT_GROUPS:
            spans = [_text_spans(text, example.label, tokenizer) for text in texts_of(example)]
            yield kind, Layout([], refusal=example.refusal) if example.refusal else Layout(spans)
        elif isinstance(example, Group):
            turns = [one for one in example.members if isinstance(one, Dialogue)]
            laid = [next(layouts) if chats else _answer_in_text(one, start, end) for one in turns]
            yield GROUPS[example.kind][example.label], _as_members(laid)
        elif chats and isinstance(example, Dialogue):
            yield DIALOGUE, next(layouts)
        else:
            yield TEXT, Layout([[Span(start, False), Span("\n\n".join(texts_of(example)), True), Span(end, True)]])


def _answer_in_text(dialogue: Dialogue, start: list[int], end: list[int]) -> Layout:
    """For a model that has no chat template."""
    first = [message.is_learned for message in dialogue.messages].index(True)
    prompt, answer = Dialogue(dialogue.messages[:first], dialogue.tools), Dialogue(dialogue.messages[first:])
    asked, said = "".join(f"{text}\n\n" for text in texts_of(prompt)), "\n\n".join(texts_of(answer))
    return Layout([[Span(start, False), Span(asked, False), Span(said, True), Span(end, True)]])


def _as_members(layouts: list[Layout]) -> Layout:
    """Each must be one sequence, so that it has one likelihood."""
    sequences = [spans for layout in layouts for spans in layout.sequences]
    if refusals := [layout.refusal for layout in layouts if layout.refusal]:
        return Layout([], refusal=refusals[0])
    if len(sequences) > len(layouts):
        return Layout([], refusal="it rewrites an answer's earlier turns, so that answer is no one sequence")
    if any(spans == sequences[0] for spans in sequences[1:]):
        return Layout([], refusal="it writes both answers of the pair alike")
    return Layout(sequences, sorted({loss for layout in layouts for loss in layout.losses}))


def short_spans(spans: list[Span], tokenizer: Tokenizer) -> Iterator[Span]:
    for span in spans:
        if isinstance(span.content, str) and len(span.content) > PIECE_CHARS:
            for number, piece in enumerate(tokenizer.cut_apart(span.content)):
                yield Span(piece, span.scored, None if number else span.role)
        else:
            yield span


class SpanEncoder:
    def __init__(self, tokenizer: Tokenizer, most_words: int) -> None:
        self._tokenizer, self._most_words = tokenizer, most_words
        self._by_word = tokenizer.splits_as_gpt2
        self._space = tokenizer.word_end and re.compile(f"(?= )(?<={tokenizer.word_end.pattern})")
        self._known: dict[str, bytes] = {}

    def encode(self, spans: Sequence[Span]) -> list[bytes]:
        """The ids of each span, as an array of int32."""
        known = self._known
        if len(known) > self._most_words:
            known.clear()
        texts = {text: self._words(text) for text in {span.content for span in spans if isinstance(span.content, str)}}
        new = list(set(itertools.chain.from_iterable(texts.values())).difference(known))
        known.update(zip(new, map(_packed, self._tokenizer.encode_many(new)), strict=True))
        encoded = {text: b"".join(map(known.__getitem__, words)) for text, words in texts.items()}
        parts = [encoded[content] if isinstance(content, str) else _packed(content) for content, _, _ in spans]
        for word in new:
            if len(word) > MAX_KNOWN_CHARS:
                del known[word]
        return parts

    def _words(self, text: str) -> list[str]:
        if not self._by_word:
            return self._space.split(text) if self._space else [text]
        # Several times faster, where each space begins a word; but wrapped lines would leave many words joined.
        if "\0" not in text and not _LOOSE_SPACE.search(text) and text.count("\n") * 100 <= len(text):
            return text.replace(" ", "\0 ").split("\0")
        return _WORDS.findall(text)


def _packed(ids: list[int]) -> bytes:
    return array("i", ids).tobytes()


class Ending(NamedTuple):
    """Of a sequence. With a record's last one comes what its chat template did to it."""

    kind: int
    is_last: bool
    losses: Sequence[str] = ()
    refusal: str | None = None


class Piece(NamedTuple):
    """One span of a record that is too long for a batch."""

    span: Span
    ends: Ending | None


# Of a span: its tokens, whether they are scored, its role, whether it was given as ids, and what it ends.
Outline = tuple[int, bool, str | None, bool, Ending | None]


def write_store(
    folder: Path,
    records: Iterable[Example],
    tokenizer: Tokenizer,
    batch_bytes: int = 1 << 16,
    known_words: int = 1 << 16,
    processes: int = 1,
    day: str | None = None,
    on_record: Callable[[int, Ending], None] = lambda start, ending: None,
) -> str:
    """Tokenizes the records into the folder. Returns a fingerprint of the tokens and the documents' bounds.

    A record with no target, such as a bare text of one token, is left out of the index. `on_record` hears where each
    record starts. `day` is the date for a chat template that writes one.
    """
    folder.mkdir()
    pieces_of = functools.partial(_pieces, tokenizer, day)
    encode = functools.partial(_encode, pieces_of, SpanEncoder(tokenizer, known_words), token_type(tokenizer))
    keys: deque[int] = deque()  # of the records that are being tokenized

    def keyed() -> Iterator[Example]:
        for record in records:
            keys.append(key_of(record))
            yield record

    batches = _batches(keyed(), pieces_of, batch_bytes)
    token_hash, index_hash = hashlib.sha256(), hashlib.sha256()
    start = size = scored = 0  # of the sequence in hand, which may span batches
    parts: list[tuple[int, int, int, int]] = []  # the sequences of the record in hand
    in_message = False
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        for tokens, outlines in forked_map(encode, batches, processes) if processes > 1 else map(encode, batches):
            documents, sequences, marks, known = [], [], [], []
            for count, is_scored, role, is_ids, ending in outlines:
                if role or (in_message and is_ids):
                    marks.append((start + size, ROLES.index(role) if role else NO_ROLE))
                    in_message = bool(role)
                if is_scored and count:
                    scored += count - (size == 0)
                size += count
                if ending is None:
                    continue
                parts.append((start, size - 1, scored, ending.kind))
                start, size, scored = start + size, 0, 0
                if ending.is_last:
                    first, key = parts[0][0], keys.popleft()
                    if targets := sum(part[2] for part in parts):
                        documents.append((first, start - first - 1, targets, ending.kind))
                        known.append((first, start - first - 1, key))
                        sequences += parts if len(parts) > 1 else []
                    on_record(first, ending)
                    parts = []
            files["marks"].write(np.array(marks, MARK).tobytes())
            files["keys"].write(np.array(known, KEY).tobytes())
            files["sequences"].write(np.array(sequences, DOCUMENT).tobytes())
            files["tokens"].write(tokens)
            token_hash.update(tokens)
            files["index"].write(entries := np.array(documents, DOCUMENT).tobytes())
            index_hash.update(entries)
    return hashlib.sha256(token_hash.digest() + index_hash.digest()).hexdigest()[:32]


PiecesOf = Callable[[list[Example]], Iterator[tuple[Span, Ending | None]]]


def _encode(
    pieces_of: PiecesOf, encoder: SpanEncoder, dtype: np.dtype[Any], batch: list[Any]
) -> tuple[bytes, list[Outline]]:
    """The tokens of examples and pieces as they are stored, and an outline of each span."""
    groups = itertools.groupby(batch, lambda item: isinstance(item, Piece))
    pieces = [piece for are_pieces, items in groups for piece in (items if are_pieces else pieces_of(list(items)))]
    parts = encoder.encode([span for span, _ in pieces])
    counts = [len(part) // ID_BYTES for part in parts]
    ids = np.frombuffer(b"".join(parts), np.int32).astype(dtype)
    mask = np.repeat([span.scored for span, _ in pieces], counts)
    return np.where(mask, ids, ~ids).tobytes(), [
        (count, span.scored, span.role, not isinstance(span.content, str), ending)
        for count, (span, ending) in zip(counts, pieces, strict=True)
    ]


def _batches(records: Iterable[Example], pieces_of: PiecesOf, most_bytes: int) -> Iterator[list[Example | Piece]]:
    def sized() -> Iterator[tuple[Example | Piece, int]]:
        for record in records:
            size = sum(map(_bytes, texts_of(record)))
            if size <= most_bytes:
                yield record, size
            else:
                yield from ((Piece(span, ending), _bytes(span.content)) for span, ending in pieces_of([record]))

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


def _pieces(tokenizer: Tokenizer, day: str | None, examples: list[Example]) -> Iterator[tuple[Span, Ending | None]]:
    for kind, (sequences, losses, refusal) in _lay_out(examples, tokenizer, day):
        for number, whole in enumerate(sequences or [[]], 1):
            spans = short_spans(whole, tokenizer)
            held = next(spans, Span([], False))
            for span in spans:
                yield held, None
                held = span
            yield held, Ending(kind, number >= len(sequences), losses, refusal)
