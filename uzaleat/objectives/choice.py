"""Multiple choice, for an encoder. A question is one segment: the prompt, and a marker before each option."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from uzaleat.batch import MAX_OPTIONS, UNSCORED, Batch, Ids
from uzaleat.data.batches.epochs import Batching
from uzaleat.data.batches.windows import Key, Numbering, Rows, Segments, one_to_a_row
from uzaleat.data.documents import Documents
from uzaleat.data.preparing.tokenizing import short_spans
from uzaleat.data.shuffling import Ints, permutation
from uzaleat.data.store import CHOICE, choice_parts
from uzaleat.errors import UzaleatError
from uzaleat.objectives.base import Evaluation, Objective, loss_and_perplexity
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import Runtime
from uzaleat.sampling import log_softmax
from uzaleat.tokenizer.chat_template import Span
from uzaleat.tokenizer.text import well_formed
from uzaleat.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChoiceEvaluation(Evaluation):
    """Of questions with options, where there are no bits per byte."""

    accuracy: float


class Choice(Objective):
    task, summary, output = "choice", "It learns to choose among options.", "scores"
    next_command = "choose", "--prompt", "TEXT", "--option", "A", "--option", "B"

    def batching(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, training: bool) -> Batching:
        return ChoiceBatching(documents, tokenizer, runtime.context)

    def score(self, runtime: Runtime, batch: Batch) -> Reals:
        return np.array([-chances[right] for chances, right in _answered(runtime, batch)], np.float32)

    def evaluate(
        self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float = math.inf
    ) -> Evaluation:
        answers, tokens = [], 0
        for batch in self._evaluation_batches(runtime, tokenizer, documents):
            answers += [
                (-float(chances[right]), chances.argmax() == right) for chances, right in _answered(runtime, batch)
            ]
            if (tokens := tokens + len(batch.inputs)) >= max_tokens:
                break
        loss, accuracy = (float(np.mean(column)) for column in zip(*answers, strict=True))
        return ChoiceEvaluation(*loss_and_perplexity(loss), None, tokens, accuracy)


def at_markers(runtime: Runtime, batch: Batch) -> list[Reals]:
    """The log-probabilities of each segment's options, whose markers are the tokens that have a target."""
    is_marker = batch.targets != UNSCORED
    ends = np.cumsum(is_marker)[batch.bounds[1:-1] - 1]
    return [log_softmax(scores) for scores in np.split(runtime.outputs("scores", batch)[is_marker], ends)]


def _answered(runtime: Runtime, batch: Batch) -> Iterator[tuple[Reals, int]]:
    """Those of each question, with the number of its right option."""
    for question, chances in zip(batch.split(1), at_markers(runtime, batch), strict=True):
        yield chances, int(question.targets[question.targets != UNSCORED].argmax())


def encode_choice(
    tokenizer: Tokenizer, prompt: str, options: Sequence[str], context: int
) -> tuple[list[int], list[int], bool]:
    """The ids as training sees them, the places of the markers, and whether any text was cut."""
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise UzaleatError(f"A choice takes 2 to {MAX_OPTIONS} options, not {len(options):,}.")
    _check(tokenizer, len(options), context)

    def encode(text: str) -> Ids:
        spans = short_spans([Span(well_formed(text), False)], tokenizer)
        return np.array([i for span in spans for i in tokenizer.encode(str(span.content))], np.int32)

    parts = list(map(encode, (prompt, *options)))
    kept = _shortened(parts, context)
    ids, markers = _joined(kept, tokenizer)
    return ids.tolist(), markers.tolist(), sum(map(len, kept)) < sum(map(len, parts))


class ChoiceBatching:
    """A row is one question, whose options have a new order in each epoch. Other documents are passed over.

    Its segments lie in the index, and are one entry each.
    """

    def __init__(self, documents: Documents, tokenizer: Tokenizer, context: int) -> None:
        if not documents.choices:
            raise UzaleatError("The data has no choices: records with a prompt, a list of options and an answer.")
        counts = (entries["scored"][entries["kind"] >= CHOICE] for _, entries in documents.index.chunks())
        _check(tokenizer, max(int(count.max(initial=0)) for count in counts), context)
        self.documents, self.context, self._tokenizer = documents, context, tokenizer
        self._numbering = Numbering(documents, lambda entries: (entries["kind"] >= CHOICE).astype(np.int64))
        self.tag, self.count, self.total = [2], documents.choices, documents.choices

    def rows(self, numbers: Ints, key: Key | None, pool: int) -> Rows:
        return one_to_a_row(Segments(self._numbering.find(numbers)[0], np.ones_like(numbers)))

    def read(self, segments: Segments, key: Key | None) -> Batch:
        inputs, targets = [], []
        for start, length, count, kind in self.documents.index.take(segments.starts).tolist():
            stored = self.documents.store.read(start + np.arange(length + 1))
            prompt, *options = _shortened(choice_parts(stored), self.context)
            order = permutation(count, 0, count, "options", *key, start) if key else np.arange(count)
            ids, markers = _joined([prompt, *(options[number] for number in order)], self._tokenizer)
            inputs.append(ids)
            targets.append(np.full_like(ids, UNSCORED))
            targets[-1][markers] = order == kind - CHOICE
        return Batch.of(inputs, targets)

    def progress(self, batch: Batch) -> int:
        return len(batch.bounds) - 1


def _check(tokenizer: Tokenizer, options: int, context: int) -> None:
    if tokenizer.mask_id is None:
        raise UzaleatError("An encoder marks each option with its mask token, and this tokenizer has none.")
    if context < options + 2:
        raise UzaleatError(
            f"A choice of {options} options needs a context of {options + 2} tokens before any text, "
            f"and the context is {context}. Give fewer options, or train with a larger --context."
        )


def _shortened(parts: list[Ids], context: int) -> list[Ids]:
    """The longest are cut to one length, and the prompt has what room that leaves. It keeps its end, as a question."""
    room = context - len(parts) - 1
    for left, length in zip(range(len(parts), 0, -1), sorted(map(len, parts)), strict=True):
        if length * left > room:
            options = [option[: room // left] for option in parts[1:]]
            kept = context - len(parts) - 1 - sum(map(len, options))
            return [parts[0][max(len(parts[0]) - kept, 0) :], *options]
        room -= length
    return parts


def _joined(parts: list[Ids], tokenizer: Tokenizer) -> tuple[Ids, Ints]:
    """The ids, and the places of the markers."""
    openings = [tokenizer.start_id] + [tokenizer.mask_id] * (len(parts) - 1)
    pieces = [piece for opening, part in zip(openings, parts, strict=True) for piece in (np.array([opening]), part)]
    return np.concatenate([*pieces, [tokenizer.end_id]], dtype=np.int32), np.cumsum([1 + len(p) for p in parts[:-1]])
