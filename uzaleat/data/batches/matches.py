"""Batches of matches, for learning embeddings: anchors, each with its positive and any hard negatives."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from uzaleat.batch import UNSCORED, Batch, Ids
from uzaleat.data.batches.epochs import check_least
from uzaleat.data.batches.windows import Key, Rows, Segments, one_to_a_row
from uzaleat.data.documents import Documents
from uzaleat.data.shuffling import Ints
from uzaleat.data.store import token_ids
from uzaleat.pooling import Pooling
from uzaleat.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class MatchBatch(Batch):
    """Its segments are the texts of some matches. One that several have is there once, and is one candidate."""

    prompt_tokens: list[int]  # that each segment begins with
    candidates: Ints  # the segments that are a positive or a negative
    anchors: Ints  # [matches]: segments
    positives: Ints  # [matches]: places among the candidates
    related: dict[int, set[int]]  # by anchor, the places that would be false negatives: itself, and all that it matches


def texts_of_match(documents: Documents, number: int) -> list[Ids]:
    """The anchor, the positive, and then the negatives. Each is stored with one target after it."""
    start, length, *_ = documents.index[number].item()
    stored = documents.store.read(start + np.arange(length + 1))
    parts = np.split(stored, np.flatnonzero(stored >= 0)[:-1] + 1)
    return [token_ids(part[: max(len(part) - 1, 1)]) for part in parts]  # a text with no tokens is read as that target


def has_negatives(documents: Documents) -> bool:
    """Whether the matches have two different candidates among them."""
    candidates = (ids.tobytes() for number in range(len(documents)) for ids in texts_of_match(documents, number)[1:])
    first = next(candidates)
    return any(other != first for other in candidates)


class MatchBatching:
    """A row is one match. A text that is too long keeps its start, as it does when it is embedded."""

    def __init__(self, documents: Documents, tokenizer: Tokenizer, pooling: Pooling, context: int) -> None:
        before, self._after = tokenizer.prompt_edges
        self._room = min(context, pooling.max_tokens or context)
        prompts = [len(before) + len(tokenizer.encode(prompt)) if prompt else 0 for prompt in pooling.pair_prompts]
        check_least("--context", self._room, max(len(before), *prompts) + len(self._after) + 1)
        self.documents, self.context, self._prompt_tokens = documents, context, prompts
        self.tag, self.count, self.total = [5], len(documents), len(documents)

    def rows(self, numbers: Ints, key: Key | None, pool: int) -> Rows:
        return one_to_a_row(Segments(numbers, np.ones_like(numbers)))

    def read(self, segments: Segments, key: Key | None) -> MatchBatch:
        texts: dict[bytes, int] = {}  # the number of each one's segment
        places: dict[int, int] = {}  # by segment, among the candidates
        prompt_tokens, pairs = dict[int, int](), []
        for number in segments.starts.tolist():
            anchor, *others = (texts.setdefault(ids.tobytes(), len(texts)) for ids in self._texts(number))
            prompt_tokens |= dict.fromkeys(others, self._prompt_tokens[1]) | {anchor: self._prompt_tokens[0]}
            for other in others:
                places.setdefault(other, len(places))
            pairs.append((anchor, others[0]))
        related = defaultdict[int, set[int]](set)
        for anchor, positive in pairs:
            related[anchor] |= {places[text] for text in (anchor, positive) if text in places}
            related[positive] |= {places[anchor]} if anchor in places else set()
        inputs = np.frombuffer(b"".join(texts), np.int32)
        return MatchBatch(
            inputs,
            np.full_like(inputs, UNSCORED),
            np.cumsum([0, *(len(text) // inputs.itemsize for text in texts)], dtype=np.int32),
            prompt_tokens=[prompt_tokens[segment] for segment in range(len(texts))],
            candidates=np.array([*places]),
            anchors=np.array([anchor for anchor, _ in pairs]),
            positives=np.array([places[positive] for _, positive in pairs]),
            related=related,
        )

    def _texts(self, number: int) -> Iterator[Ids]:
        for ids in texts_of_match(self.documents, number):
            if len(ids) > self._room:
                ids = np.array([*ids[: self._room - len(self._after)], *self._after], np.int32)
            yield ids

    def progress(self, batch: Batch) -> int:
        assert isinstance(batch, MatchBatch)
        return len(batch.anchors)
