"""A set of tokenized documents: its statistics, and its split into training and held-out (validation) data."""

import bisect
import functools
import hashlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uzaleat.data.batches.cutting import cut_dialogue
from uzaleat.data.records import Choice, Record
from uzaleat.data.shuffling import Ints, noise
from uzaleat.data.store import (
    CHOICE,
    DIALOGUE,
    DOCUMENT,
    GROUPS,
    LABELLED,
    TEXT,
    TEXT_GROUPS,
    StoredArray,
    TokenStore,
    choice_parts,
    read_index,
    token_ids,
)
from uzaleat.system import cache
from uzaleat.tokenizer.dialogue import Dialogue, Message
from uzaleat.tokenizer.tokenizer import Tokenizer

MIN_HELD_TOKENS = 100  # a loss over fewer says nothing
PASSAGE_TOKENS, MAX_PASSAGES = 256, 64
MIN_PIECE_TOKENS = 8  # of what a cut leaves of a text
SAMPLE_PROMPT_TOKENS, MAX_DIALOGUE_PROMPT_TOKENS = 8, 1 << 14

Entries = NDArray[np.void]  # of the index


class Documents:
    """Lengths count input tokens, so a document fits a row if its length is at most the context."""

    def __init__(self, store: TokenStore, index: StoredArray, cuts: frozenset[int] = frozenset()) -> None:
        self.store, self.index = store, index
        self.cuts_turns = True  # else a long dialogue is left to be cut as a text is
        self._fitted: dict[int, Documents] = {}
        self._cuts = cuts  # the places where a text's head ends and its tail begins
        self.tokens = self.scored = self.choices = self._dialogue_tokens = 0
        self._groups: Counter[int] = Counter()  # by kind
        for _, entries in index.chunks():
            self.tokens += int(entries["length"].sum(dtype=np.int64))
            self.scored += int(entries["scored"].sum(dtype=np.int64))
            self.choices += int(np.count_nonzero(entries["kind"] >= CHOICE))
            self._dialogue_tokens += int(entries["length"].sum(dtype=np.int64, where=_has_turns(entries)))
            kinds, counts = np.unique(entries["kind"][entries["kind"] < TEXT], return_counts=True)
            self._groups.update(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def dialogue_share(self) -> float:
        return self._dialogue_tokens / self.tokens

    def labels(self, kind: str) -> list[int]:
        """How many whole records of that kind have each label."""
        return [self._groups[code] for code in GROUPS[kind]]

    @property
    def grouped(self) -> str | None:
        """The kind of its records, if they are all of one that is kept whole."""
        return next((kind for kind in GROUPS if 0 < sum(self.labels(kind)) == len(self)), None)

    def label_numbers(self, entries: Entries) -> Ints:
        """Of labelled texts: the place of each one's among the store's `labels`."""
        return self.store.read(entries["start"] + entries["length"]).astype(np.int64)

    def only(self, kind: str) -> "Documents":
        """Its whole records of that kind."""
        return self.rewritten(lambda entries: entries[np.isin(entries["kind"], GROUPS[kind])].tobytes())

    def sample(self, tokens: int, longest: int) -> "Documents":
        """Evenly spread ones, of up to about so many tokens in all. None is longer than `longest`."""
        _, entries = self._where(lambda entries: entries["length"] <= longest, math.ceil(self.tokens / tokens))
        return Documents(self.store, StoredArray(entries), self._cuts)

    def members(self, entries: Entries) -> tuple[Entries, Ints]:
        """The sequences of those of these records that are several, with each one's record; if none is, the records."""
        starts, ends = entries["start"], entries["start"] + entries["length"]
        parts = _starting_between(self.store.sequences, starts[0], ends[-1])
        owners = np.searchsorted(starts, parts["start"], side="right") - 1  # of copies, the last
        is_ours = parts["start"] <= ends[owners]
        return (parts[is_ours], owners[is_ours]) if is_ours.any() else (entries, np.arange(len(entries)))

    def length_quantile(self, q: float) -> int:
        """The least context that holds this share of the dialogues and choices whole; 0 if there are none."""
        left = math.ceil(q * self._wholes.total())
        for length, count in sorted(self._wholes.items()):
            if (left := left - count) <= 0:
                return length
        return 0

    def cut_dialogues(self, context: int) -> int:
        """How many dialogues and choices do not fit."""
        return sum(count for length, count in self._wholes.items() if length > context)

    def text_lengths(self, entries: Entries) -> Ints:
        """The tokens between each document's first and its closing one, which a cut text lacks. A choice has none."""
        lengths = entries["length"].astype(np.int64)
        is_closed = ~np.isin(entries["start"] + lengths, list(self._cuts))
        return np.where(entries["kind"] < CHOICE, lengths - is_closed, 0)

    def sample_prompt(self) -> tuple[list[int], bool]:
        """The first document's opening: a dialogue up to its first answer, and true; or a few tokens of any other."""
        (start, length, *_), is_dialogue = self.index[0].item(), bool(_has_turns(self.index.between(0, 1))[0])
        count = min(length + 1, MAX_DIALOGUE_PROMPT_TOKENS) if is_dialogue else min(length, SAMPLE_PROMPT_TOKENS)
        stored = self.store.read(start + np.arange(count))
        if is_dialogue:
            stored = stored[: 1 + np.argmax(stored[1:] >= 0)]
        return token_ids(stored).tolist(), is_dialogue

    def records(self, tokenizer: Tokenizer) -> Iterator[Record]:
        """The documents as records again. A dialogue ends with its last answer."""

        def text(start: int, end: int) -> str:
            return tokenizer.decode(token_ids(self.store.read(np.arange(start, end))).tolist())

        for start, length, _, kind in (entry for _, chunk in self.index.chunks() for entry in chunk.tolist()):
            end = start + length + 1
            if kind == DIALOGUE:
                places = self.store.messages(start, end)
                yield Dialogue(tuple(Message(role, text(first, last)) for role, first, last in places))
            elif kind >= CHOICE:
                prompt, *options = map(tokenizer.decode, choice_parts(self.store.read(np.arange(start, end))))
                yield Choice(prompt, tuple(options), kind - CHOICE)
            else:
                whole = text(start, end)
                whole = whole.lstrip("\ufffd") if start in self._cuts else whole  # a cut may fall inside a character
                if whole := whole.rstrip("\ufffd") if end - 1 in self._cuts else whole:
                    yield whole

    def split(
        self, share: float, max_tokens: int, most_records: int | None = None
    ) -> tuple["Documents", "Documents | None"]:
        """Training and held-out documents. Every target is in just one of the two."""
        budget = min(int(self.tokens * share), max_tokens, self.tokens - 1)
        if budget < MIN_HELD_TOKENS:
            return self, None
        cuts = self._cuts
        numbers, long_texts = self._where(lambda some: (some["length"] > budget // 4) & (some["kind"] == TEXT))
        if 2 * long_texts["length"].sum(dtype=np.int64) > self.tokens:
            left, held = _hold_passages(numbers, long_texts, budget)
            cuts |= frozenset([*held["start"].tolist(), *(held["start"] + held["length"]).tolist()])
        else:
            left, held = self._hold_records(budget, most_records)
        if not len(held):
            return self, None
        return Documents(self.store, self.index.replaced(left), cuts), Documents(self.store, StoredArray(held), cuts)

    def sequences(self) -> "Documents":
        """With each record that is several sequences as those. It comes after the split, which keeps them together."""
        if self.grouped or not len(self.store.sequences):
            return self

        def parted(entries: Entries) -> bytes:
            parts, owners = self.members(entries)
            return np.sort(np.concatenate([np.delete(entries, owners), parts]), order="start").tobytes()

        return self.rewritten(parted)

    def rewritten(self, change: Callable[[Entries], bytes]) -> "Documents":
        """A copy with that change to each chunk of the index."""
        index = self.index.rewritten(change(entries) for _, entries in self.index.chunks())
        return Documents(self.store, index, self._cuts)

    def fitted(self, context: int) -> "Documents":
        """With each dialogue that is too long cut into sequences that fit. Those are kept in the cache."""
        if not (self.cuts_turns and self._dialogue_tokens and self.cut_dialogues(context)) or self.grouped:
            return self
        if context not in self._fitted:
            entry = cache.entry_path("cut", self.store.name, self.digest(), context)
            cache.remembered(entry, functools.partial(self._write_fitted, context))
            self._fitted[context] = Documents(self.store.extended(entry / "tokens"), read_index(entry), self._cuts)
        return self._fitted[context]

    def _write_fitted(self, context: int, folder: Path) -> bool:
        with (folder / "tokens").open("wb") as tokens, (folder / "index").open("wb") as index:

            @functools.lru_cache(maxsize=1)  # a mix repeats a document in a row
            def parts(start: int, length: int) -> bytes:
                end, entries = start + length + 1, []
                openings = [first - start for role, first, _ in self.store.messages(start, end) if role == "user"]
                stored = self.store.read(np.arange(start, end))
                for part in cut_dialogue(stored, openings, self.store.control_ids, context):
                    place = self.store.size + tokens.tell() // self.store.type.itemsize
                    entries.append((place, len(part) - 1, np.count_nonzero(part[1:] >= 0), DIALOGUE))
                    tokens.write(part.astype(self.store.type).tobytes())
                return np.array(entries, DOCUMENT).tobytes()

            for _, entries in self.index.chunks():
                done = 0
                for at in np.flatnonzero((entries["length"] > context) & (entries["kind"] == DIALOGUE)).tolist():
                    index.write(entries[done:at].tobytes() + parts(*entries[at].item()[:2]))
                    done = at + 1
                index.write(entries[done:].tobytes())
        return True

    def digest(self) -> str:
        """A hash of where the documents lie in their store."""
        digest = hashlib.sha256()
        for _, entries in self.index.chunks():
            digest.update(entries.tobytes())
        return digest.hexdigest()[:16]

    def between(self, first: int, last: int) -> Entries:
        """The documents that start between those places in the store."""
        return _starting_between(self.index, first, last)

    def without(self, spans: Ints) -> "Documents":
        """A copy less those inputs and targets. The spans, [spans, 2], are sorted, disjoint, each in one document."""
        if not len(spans):
            return self
        cuts = set(self._cuts)

        def rest(entries: Entries) -> bytes:
            starts, ends = entries["start"], entries["start"] + entries["length"]
            gone = spans[slice(*np.searchsorted(spans[:, 0], [starts[0], ends[-1]]))]
            firsts, lasts = np.sort(np.append(starts, gone[:, 1])), np.sort(np.append(ends, gone[:, 0]))
            pieces: Entries = entries[np.searchsorted(starts, firsts, side="right") - 1]
            is_whole = lasts - firsts == pieces["length"]
            is_cut = ~is_whole & (lasts - firsts >= MIN_PIECE_TOKENS)
            cuts.update(np.intersect1d(gone, np.append(firsts[is_cut], lasts[is_cut])).tolist())
            pieces["start"], pieces["length"] = firsts, lasts - firsts
            pieces["scored"][is_cut] = pieces["length"][is_cut]
            return pieces.compress(is_whole | is_cut).tobytes()

        index = self.index.rewritten(rest(entries) for _, entries in self.index.chunks())
        return Documents(self.store, index, frozenset(cuts))

    def _hold_records(self, budget: int, most: int | None) -> tuple[dict[int, Entries], Entries]:
        """Draws held-out records. Returns what is left of each document drawn on, by number, and the held-out part."""
        count = sum(np.count_nonzero(entries["length"] <= budget) for _, entries in self.index.chunks())
        stride = max(1, int(count) // budget)  # more than one for each token cannot be needed
        numbers, fitting = self._where(lambda entries: entries["length"] <= budget, stride)
        drawn = np.argsort(noise(numbers, "held out"), kind="stable")
        if self.grouped == LABELLED:  # one text of each label is sure to be learned from
            _, firsts = np.unique(self.label_numbers(fitting)[drawn[::-1]], return_index=True)
            drawn = np.delete(drawn, len(drawn) - 1 - firsts)
        chosen = np.sort(drawn[np.cumsum(fitting["length"][drawn], dtype=np.int64) <= budget][:most])
        return dict.fromkeys(numbers[chosen].tolist(), fitting[:0]), fitting[chosen]

    def _where(self, test: Callable[[Entries], NDArray[np.bool]], stride: int = 1) -> tuple[Ints, Entries]:
        """The numbers and entries of every `stride`th document that passes."""
        numbers, found, passed = [], [], 0
        for first, entries in self.index.chunks():
            passing = np.flatnonzero(test(entries))
            taken = passing[-passed % stride :: stride]
            numbers.append(first + taken)
            found.append(entries[taken])
            passed += len(passing)
        return np.concatenate(numbers), np.concatenate(found)

    @functools.cached_property
    def _wholes(self) -> Counter[int]:
        """How many dialogues and choices there are of each length. A choice's closing token is an input too."""
        counts: Counter[int] = Counter()
        for _, entries in self.index.chunks():
            wholes = entries[entries["kind"] != TEXT]
            if self.grouped:  # a record is as long as its longest member
                parts, owners = self.members(entries)
                wholes["length"] = 0
                np.maximum.at(wholes["length"], owners, parts["length"])
                wholes["length"] = wholes["length"][np.searchsorted(wholes["start"], wholes["start"], "right") - 1]
            lengths, times = np.unique(wholes["length"] + (wholes["kind"] >= CHOICE), return_counts=True)
            counts.update(dict(zip(lengths.tolist(), times.tolist(), strict=True)))
        return counts


def _has_turns(entries: Entries) -> NDArray[np.bool]:
    kinds = entries["kind"]
    return np.asarray((kinds == DIALOGUE) | ((kinds < TEXT) & ~np.isin(kinds, TEXT_GROUPS)))


def _starting_between(index: StoredArray, first: int, last: int) -> Entries:
    return index.between(*(bisect.bisect_left(index, at, key=operator.itemgetter("start")) for at in (first, last)))


def _hold_passages(numbers: Ints, texts: Entries, budget: int) -> tuple[dict[int, Entries], Entries]:
    """Holds out short passages from all over. One long one could be a chapter, whose names would go unlearned."""
    count = min(max(budget // PASSAGE_TOKENS, len(texts)), MAX_PASSAGES)
    ends = texts["length"].cumsum(dtype=np.int64)
    owners = np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])
    left, held = {}, []
    for text, passages in zip(*np.unique(owners, return_counts=True), strict=True):
        start, length = int(texts["start"][text]), int(texts["length"][text])
        width = min(budget // count, length // passages // 2)
        firsts = (2 * np.arange(passages) + 1) * length // (2 * passages) - width // 2
        # The last target of one piece is the first input of the next.
        edges = np.array([0, *np.column_stack([firsts, firsts + width]).flat, length])
        pieces = texts[[text] * (len(edges) - 1)]
        pieces["start"] = start + edges[:-1]
        pieces["length"] = pieces["scored"] = np.diff(edges)
        left[int(numbers[text])], taken = (part[part["length"] > 0] for part in (pieces[::2], pieces[1::2]))
        held.append(taken)
    return left, np.concatenate(held)
