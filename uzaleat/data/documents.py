"""A set of tokenized documents: its statistics, and its split into training and held-out (validation) data."""

import bisect
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from uzaleat.data.records import Choice, Record
from uzaleat.data.shuffling import Ints, noise
from uzaleat.data.store import CHOICE, DIALOGUE, TEXT, StoredArray, TokenStore, choice_parts, token_ids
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
        self._cuts = cuts  # the places where a text's head ends and its tail begins
        self.tokens = self.scored = self.choices = self._dialogue_tokens = 0
        for _, entries in index.chunks():
            self.tokens += int(entries["length"].sum(dtype=np.int64))
            self.scored += int(entries["scored"].sum(dtype=np.int64))
            self.choices += int(np.count_nonzero(entries["kind"] >= CHOICE))
            self._dialogue_tokens += int(entries["length"].sum(dtype=np.int64, where=entries["kind"] == DIALOGUE))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def dialogue_share(self) -> float:
        return self._dialogue_tokens / self.tokens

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

    def sample_prompt(self) -> list[int]:
        """The first document's opening: a dialogue up to its first answer, or a few tokens of anything else."""
        start, length, _, kind = self.index[0].item()
        count = min(length + 1, MAX_DIALOGUE_PROMPT_TOKENS) if kind == DIALOGUE else min(length, SAMPLE_PROMPT_TOKENS)
        stored = self.store.read(start + np.arange(count))
        if kind == DIALOGUE:
            stored = stored[: 1 + np.argmax(stored[1:] >= 0)]
        ids: list[int] = token_ids(stored).tolist()
        return ids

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

    def between(self, first: int, last: int) -> Entries:
        """The documents that start between those places in the store."""
        bounds = (bisect.bisect_left(self.index, at, key=operator.itemgetter("start")) for at in (first, last))
        return self.index.between(*bounds)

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
            lengths, times = np.unique(wholes["length"] + (wholes["kind"] >= CHOICE), return_counts=True)
            counts.update(dict(zip(lengths.tolist(), times.tolist(), strict=True)))
        return counts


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
