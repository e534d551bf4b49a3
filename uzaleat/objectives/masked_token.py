"""Masked language modelling, by which an encoder learns: hidden tokens are the targets at their own places."""

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.data.batches.epochs import Batching, check_least
from uzaleat.data.batches.windows import Key, Rows, Segments, Windows, packed
from uzaleat.data.documents import Documents
from uzaleat.data.shuffling import Ints, noise
from uzaleat.data.store import token_ids
from uzaleat.errors import UzaleatError
from uzaleat.objectives.base import Objective
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer.tokenizer import Tokenizer

FRAME = 2  # the tokens that open and close each segment
MASKED_TENTHS, KEPT_TENTHS = 8, 1  # of the targets in training; the rest show a random token


class MaskedToken(Objective):
    task, summary = "masked", "It learns to fill in masked tokens."

    def batching(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, training: bool) -> Batching:
        return MaskedTokenBatching(documents, tokenizer, runtime.plugin.masked or 0, runtime.context)


class MaskedTokenBatching:
    """Every token of text is in each epoch once, and about `share` of them are targets. Choices are passed over.

    In evaluation the targets are the same every time, each behind the mask token.
    """

    def __init__(self, documents: Documents, tokenizer: Tokenizer, share: float, context: int) -> None:
        check_least("an encoder's --context", context, FRAME + 1)
        if tokenizer.mask_id is None:
            raise UzaleatError("An encoder needs a tokenizer with a mask token, and this one has none.")
        self.documents, self.context, self._share = documents, context, share
        self._start_id, self._end_id, self._mask_id = tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id
        self._is_control = np.zeros(tokenizer.vocab_size, np.bool)
        self._is_control[list(tokenizer.control_ids)] = True
        self._ordinary = np.flatnonzero(~self._is_control)
        self._windows = Windows(documents, context - FRAME, answers_only=False, lengths=documents.text_lengths)
        self.tag, self.count = [1], self._windows.count
        self.total = sum(int(documents.text_lengths(entries).sum()) for _, entries in documents.index.chunks())
        if not self.total:
            raise UzaleatError("The data has no text in which to hide tokens.")

    def rows(self, numbers: Ints, key: Key | None, pool: int) -> Rows:
        return packed(self._windows.cut(numbers, key), self.context, key, pool, FRAME)

    def read(self, segments: Segments, key: Key | None) -> Batch:
        places, bounds = Segments(segments.starts + 1, segments.lengths).places()  # a document's first is not its text
        text = token_ids(self.documents.store.read(places))
        luck = noise(places, "hidden", *key or ()) / 2**63 + self._is_control[text]
        hidden = np.flatnonzero(luck < self._share)
        hidden = hidden if len(hidden) else luck.argmin(0, keepdims=True)
        shown = np.full(len(hidden), self._mask_id)
        if key:
            draw, tenth = np.divmod(noise(places[hidden], "shown", *key), 10)
            swapped = self._ordinary[draw % len(self._ordinary)]
            shown = np.select([tenth < MASKED_TENTHS, tenth < 10 - KEPT_TENTHS], [shown, swapped], text[hidden])

        bounds += FRAME * np.arange(len(bounds))
        framed, _ = Segments(bounds[:-1] + 1, segments.lengths).places()
        inputs, targets = np.full((2, bounds[-1]), UNSCORED, np.int32)
        inputs[bounds[:-1]], inputs[framed], inputs[bounds[1:] - 1] = self._start_id, text, self._end_id
        inputs[framed[hidden]], targets[framed[hidden]] = shown, text[hidden]
        return Batch(inputs, targets, bounds.astype(np.int32))

    def progress(self, batch: Batch) -> int:
        return len(batch.inputs) - FRAME * (len(batch.bounds) - 1)
