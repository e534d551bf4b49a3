"""Next-token prediction, by which a decoder learns: each input's target is the token that follows it."""

import numpy as np

from uzaleat.batch import UNSCORED, Batch
from uzaleat.data.batches.epochs import Batching, check_least
from uzaleat.data.batches.windows import Key, Rows, Segments, Windows, one_to_a_row, packed
from uzaleat.data.documents import Documents
from uzaleat.data.shuffling import Ints
from uzaleat.data.store import token_ids
from uzaleat.objectives.base import Objective
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer


class NextToken(Objective):
    task, next_command = "next", ("chat",)

    def batching(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, training: bool) -> Batching:
        documents = documents.fitted(runtime.context) if runtime.takes_batches else documents
        return NextTokenBatching(documents, runtime.context, runtime.takes_batches or not training)


class NextTokenBatching:
    """Without `pack`, for a model that knows no bounds and no mask, a row is one window and every token is a target."""

    def __init__(self, documents: Documents, context: int, pack: bool) -> None:
        check_least("--context", context)
        self.documents, self.context, self._pack = documents, context, pack
        self._windows = Windows(documents, context, answers_only=pack)
        self.tag, self.count = [] if pack else [0], self._windows.count
        self.total = documents.scored if pack else documents.tokens

    def rows(self, numbers: Ints, key: Key | None, pool: int) -> Rows:
        windows = self._windows.cut(numbers, key)
        return packed(windows, self.context, key, pool) if self._pack else one_to_a_row(windows)

    def read(self, segments: Segments, key: Key | None) -> Batch:
        places, bounds = segments.places()
        inputs, targets = self.documents.store.read(np.add.outer((0, 1), places))
        targets = np.maximum(targets, UNSCORED) if self._pack else token_ids(targets)
        return Batch(token_ids(inputs), targets, bounds.astype(np.int32))

    def progress(self, batch: Batch) -> int:
        return batch.scored
