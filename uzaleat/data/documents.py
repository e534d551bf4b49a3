"""A set of tokenized documents: its figures, and its split into training and held-out data."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from uzaleat.data.records import Message, Record
from uzaleat.data.shuffling import Ints, noise
from uzaleat.data.store import Index, TokenStore, token_ids
from uzaleat.data.tokenizer import Tokenizer

LEAST_HELD_TOKENS = 100  # a loss over fewer says nothing
PASSAGE_TOKENS, MOST_PASSAGES = 256, 64
SAMPLE_PROMPT_TOKENS = 8


class Documents:
    """Lengths count input tokens, so a document fits a row if its length is at most the context."""

    def __init__(self, store: TokenStore, index: Index, cuts: frozenset[int] = frozenset()) -> None:
        self.store, self.index = store, index
        self._cuts = cuts  # the places where a text's head ends and its tail begins
        self.tokens = int(index["length"].sum(dtype=np.int64))
        self.scored = int(index["scored"].sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.index)

    @property
    def dialogue_share(self) -> float:
        return int(self._dialogue_lengths().sum(dtype=np.int64)) / self.tokens

    def length_quantile(self, q: float) -> int:
        """The least context that holds this share of the dialogues whole; 0 if there are none."""
        lengths = self._dialogue_lengths()
        return int(np.quantile(lengths, q, method="inverted_cdf")) if len(lengths) else 0

    def cut_dialogues(self, context: int) -> int:
        return int(np.count_nonzero(self._dialogue_lengths() > context))

    def sample_prompt(self) -> list[int]:
        """The first document's opening: a dialogue up to its first answer, or a few tokens of a text."""
        start, length, _, dialogue = self.index[0].item()
        stored = self.store.read(start + np.arange(length + 1 if dialogue else min(length, SAMPLE_PROMPT_TOKENS)))
        if dialogue:
            stored = stored[: 1 + np.argmax(stored[1:] >= 0)]
        ids: list[int] = token_ids(stored).tolist()
        return ids

    def records(self, tokenizer: Tokenizer) -> Iterator[Record]:
        """The documents as records again. A dialogue ends with its last answer."""

        def text(start: int, end: int) -> str:
            return tokenizer.decode(token_ids(self.store.read(np.arange(start, end))).tolist())

        for document in self.index:
            start, length, _, dialogue = document.item()
            end = start + length + 1
            if dialogue:
                yield tuple(Message(role, text(first, last)) for role, first, last in self.store.messages(start, end))
                continue
            whole = text(start, end)
            whole = whole.lstrip("\ufffd") if start in self._cuts else whole  # a cut may fall inside a character
            if whole := whole.rstrip("\ufffd") if end - 1 in self._cuts else whole:
                yield whole

    def split(self, share: float, most_tokens: int) -> tuple["Documents", "Documents | None"]:
        """Training and held-out documents. Every target is in just one of the two."""
        budget = min(int(self.tokens * share), most_tokens, self.tokens - 1)
        if budget < LEAST_HELD_TOKENS:
            return self, None
        lengths, cuts = self.index["length"], self._cuts
        long_texts = np.flatnonzero((lengths > budget // 4) & ~self.index["dialogue"])
        if 2 * lengths[long_texts].sum(dtype=np.int64) > self.tokens:
            train, held = self._hold_passages(long_texts, budget)
            cuts |= frozenset([*held["start"].tolist(), *(held["start"] + held["length"]).tolist()])
        else:
            train, held = self._hold_records(budget)
        if not len(held):
            return self, None
        return Documents(self.store, train, cuts), Documents(self.store, held, cuts)

    def _hold_records(self, budget: int) -> tuple[Index, Index]:
        lengths = self.index["length"]
        fitting = np.flatnonzero(lengths <= budget)
        fitting = fitting[:: max(1, len(fitting) // budget)]  # more than one for each token cannot be needed
        drawn = fitting[np.argsort(noise(fitting, "held out"), kind="stable")]
        chosen = np.sort(drawn[np.cumsum(lengths[drawn], dtype=np.int64) <= budget])
        return np.delete(self.index, chosen), self.index[chosen]

    def _hold_passages(self, texts: Ints, budget: int) -> tuple[Index, Index]:
        """Short passages from all over. One long stretch could be a whole chapter, whose names then go unlearned."""
        count = min(max(budget // PASSAGE_TOKENS, len(texts)), MOST_PASSAGES)
        ends = self.index["length"][texts].cumsum(dtype=np.int64)
        owners = texts[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]
        train, held, untouched = [], [], 0
        for text, passages in zip(*np.unique(owners, return_counts=True), strict=True):
            start, length = int(self.index["start"][text]), int(self.index["length"][text])
            width = min(budget // count, length // passages // 2)
            firsts = (2 * np.arange(passages) + 1) * length // (2 * passages) - width // 2
            # The last target of one piece is the first input of the next.
            edges = np.array([0, *np.column_stack([firsts, firsts + width]).flat, length])
            pieces = self.index[[text] * (len(edges) - 1)]
            pieces["start"] = start + edges[:-1]
            pieces["length"] = pieces["scored"] = np.diff(edges)
            train += [self.index[untouched:text], pieces[::2]]
            held.append(pieces[1::2])
            untouched = text + 1
        parts = np.concatenate([*train, self.index[untouched:]]), np.concatenate(held)
        return parts[0][parts[0]["length"] > 0], parts[1][parts[1]["length"] > 0]

    def _dialogue_lengths(self) -> NDArray[np.int32]:
        return np.compress(self.index["dialogue"], self.index["length"])
