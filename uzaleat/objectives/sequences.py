"""Losses over whole sequences. They take two passes, so that the whole logits never exist.

The first gives each answer's log-probability. The loss is a function of those few numbers, and its gradient gives each
answer a weight. The second takes the gradient of the cross-entropy under those weights, which is that of the loss.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.batch import UNSCORED, Batch
from uzaleat.data.batches.cutting import Stored, cut_alike
from uzaleat.data.batches.epochs import Batching, check_least
from uzaleat.data.batches.windows import Key, Rows, Segments, one_to_a_row
from uzaleat.data.documents import Documents
from uzaleat.data.shuffling import Ints
from uzaleat.data.store import GROUPS, token_ids
from uzaleat.engine import Loss
from uzaleat.graph import Evaluator, GraphError, Tensor
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.ops.leaves import Constant
from uzaleat.graph.tensor import Array
from uzaleat.objectives.base import Evaluation, Objective, loss_and_perplexity, require_finite
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer

SIDES = 2  # the sequences that are scored for each record
TRAINED, HELD_OUT = "reference.train", "reference.held_out"  # in the state: [records, SIDES]; NaN where not scored


class Answers(NamedTuple):
    """One answer of each record in a batch. All are of shape [records]."""

    log_prob: Tensor  # the sum over its tokens, given its prompt; the gradient flows through this
    tokens: Tensor
    reference: Tensor  # `log_prob` under the weights that the run began with; zeros unless `uses_reference`

    @property
    def log_ratio(self) -> Tensor:
        return self.log_prob - self.reference


class Scores(NamedTuple):
    """The same for the host, of shape [records, SIDES]; and each record's label."""

    log_probs: Array
    tokens: Array
    references: Array
    labels: Array

    @property
    def log_ratios(self) -> Array:
        return np.asarray(self.log_probs - self.references)


@dataclass(frozen=True, kw_only=True)
class RecordBatch(Batch):
    """Its segments are the members of whole records, in order."""

    numbers: Ints  # of the records
    labels: Ints
    mismatched: Batch | None  # for records of one member: each one's prompt with another's answer, which is only scored


@dataclass(frozen=True)
class SequenceValidation(Evaluation):
    """Its loss is the objective's own, for each record. Its perplexity is that of the good answers."""

    accuracy: float
    answer_loss: float | None = None  # the cross-entropy of the good answers
    reward_accuracy: float | None = None


class SequenceObjective(Objective):
    """A subclass gives each record's loss from the log-probabilities of its answers."""

    scorings, next_command = 1, ("chat",)

    def record_losses(self, first: Answers, second: Answers, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def figures(self, scores: Scores) -> dict[str, float]:
        """By the names of a SequenceValidation's fields."""
        raise NotImplementedError

    def is_good(self, labels: Array) -> Array:
        """Whether each record's first answer is one to imitate."""
        return np.ones(len(labels), np.bool)

    @property
    def engine_loss(self) -> Loss:
        return Loss(is_weighted=True)

    def batching(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, training: bool) -> Batching:
        return RecordBatching(documents, runtime.context)

    def step(self, runtime: Runtime, batch: Batch, learn: Callable[[Batch], float]) -> tuple[float, dict[str, float]]:
        assert isinstance(batch, RecordBatch)
        scores = self._scores(runtime, batch, TRAINED)
        loss, slopes = self._loss_and_slopes(scores)
        if not (math.isfinite(loss) and np.isfinite(slopes).all()):
            return math.nan, {}
        weights = -slopes[:, : 1 if batch.mismatched else SIDES].ravel().repeat(np.diff(batch.bounds))
        return loss if math.isfinite(learn(replace(batch, weights=weights))) else math.nan, self.figures(scores)

    def score_reference(self, runtime: Runtime, batch: Batch, name: str, records: int) -> None:
        """With the weights as they are. The batch is of the documents that have that name, and so many records."""
        assert isinstance(batch, RecordBatch)
        if name not in self.state:
            self.state[name] = np.full((records, SIDES), np.nan, np.float32)
        self.state[name][batch.numbers] = self._scores(runtime, batch, None, must_be_finite=True).log_probs

    def validate(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float) -> Evaluation:
        parts, tokens = [], 0
        for batch in self.record_batches(runtime, tokenizer, documents):
            parts.append(self._scores(runtime, batch, HELD_OUT, must_be_finite=True))
            if (tokens := tokens + batch.scored) >= max_tokens:
                break
        scores = Scores(*map(np.concatenate, zip(*parts, strict=True)))
        good, figures = self.is_good(scores.labels), self.figures(scores)
        if good.any():
            figures["answer_loss"] = float(-scores.log_probs[good, 0].sum() / scores.tokens[good, 0].sum())
        loss, _ = loss_and_perplexity(self._loss_and_slopes(scores)[0])
        return SequenceValidation(loss, loss_and_perplexity(figures.get("answer_loss", 0))[1], None, tokens, **figures)

    def record_batches(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents) -> Iterator[RecordBatch]:
        for batch in self._evaluation_batches(runtime, tokenizer, documents):
            assert isinstance(batch, RecordBatch)
            yield batch

    def _scores(self, runtime: Runtime, batch: RecordBatch, name: str | None, must_be_finite: bool = False) -> Scores:
        log_probs, tokens, count = [], [], len(batch.numbers)
        for part in filter(None, (batch, batch.mismatched)):
            losses = runtime.losses(part)
            if must_be_finite:
                require_finite(losses, runtime, part)
            log_probs.append(-segment_sums(losses, part).reshape(count, -1))
            tokens.append(segment_sums(part.targets != UNSCORED, part).reshape(count, -1).clip(1))
        known = self.state[name][batch.numbers] if name and self.uses_reference else np.zeros((count, SIDES))
        columns = np.hstack(log_probs), np.hstack(tokens), known, batch.labels
        return Scores(*(column.astype(np.float32) for column in columns))

    def _loss_and_slopes(self, scores: Scores) -> tuple[float, Array]:
        """The mean loss, and its gradient by each log-probability."""
        count, (*columns, labels) = len(scores.labels), scores
        sides = [Answers(*(Constant(column[:, side].copy())() for column in columns)) for side in range(SIDES)]
        with self._blamed(self.methods[0]):
            losses = self.record_losses(sides[0], sides[1], Constant(labels)())
            if not isinstance(losses, Tensor) or losses.shape != (count,):
                raise GraphError(f"expected a loss for each record, not {losses!r:.60}; the host takes their mean")
            seeds = {losses: Constant(np.full(count, 1 / count, np.float32))()}
            found = gradients(seeds, [side.log_prob for side in sides])
            if all(slope is None for slope in found):
                raise GraphError("the loss does not depend on `log_prob`")
            slopes = [0 * side.tokens if slope is None else slope for side, slope in zip(sides, found, strict=True)]
            with np.errstate(all="ignore"):
                values, *by_side = self._evaluator.run([losses, *slopes], [], None)
        return float(values.mean(dtype=np.float64)), np.column_stack(by_side)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(ReferenceBackend())


def segment_sums(values: Array, batch: Batch) -> Array:
    return np.add.reduceat(values.astype(np.float64), batch.bounds[:-1])


class RecordBatching:
    """A row is one record. Its segments lie in the index, and are one entry each."""

    def __init__(self, documents: Documents, context: int) -> None:
        assert documents.grouped
        check_least("--context", context, 2)
        self.documents, self.context, self._kinds = documents, context, GROUPS[documents.grouped]
        self.tag, self.count, self.total = [3], len(documents), len(documents)

    def rows(self, numbers: Ints, key: Key | None, pool: int) -> Rows:
        return one_to_a_row(Segments(numbers, np.ones_like(numbers)))

    def read(self, segments: Segments, key: Key | None) -> RecordBatch:
        numbers, own, mismatched = segments.starts, list[Stored](), list[Stored]()
        for number in numbers.tolist():
            prompts, answers, head = self._parts(number)
            own += cut_alike(prompts, answers, head, self.context)
            if len(answers) < SIDES:  # a far record's answer, since neighbours often share their prompt
                _, others, _ = self._parts((number + self.count // 2) % self.count)
                mismatched += cut_alike(prompts, others, head, self.context)
        labels = np.array([self._kinds.index(kind) for kind in self.documents.index.take(numbers)["kind"].tolist()])
        others_batch = _batch_of(mismatched) if mismatched else None
        return RecordBatch(**vars(_batch_of(own)), numbers=numbers, labels=labels, mismatched=others_batch)

    def _parts(self, number: int) -> tuple[list[Stored], list[Stored], int]:
        """The prompt and the answer of each member, and the tokens before the first user's text."""
        store, prompts, answers = self.documents.store, [], []
        members, _ = self.documents.members(self.documents.index.between(number, number + 1))
        for start, length, *_ in members.tolist():
            stored = store.read(start + np.arange(length + 1))
            first = 1 + int(np.argmax(stored[1:] >= 0))
            prompts.append(stored[:first])
            answers.append(stored[first:])
        users = (first - start for role, first, _ in store.messages(start, start + length) if role == "user")
        return prompts, answers, next(users, 1)

    def progress(self, batch: Batch) -> int:
        assert isinstance(batch, RecordBatch)
        return len(batch.numbers)


def _batch_of(sequences: list[Stored]) -> Batch:
    return Batch.of([token_ids(one[:-1]) for one in sequences], [np.maximum(one[1:], UNSCORED) for one in sequences])
