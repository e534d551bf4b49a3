"""Classification. A text is one segment, and its label is the target of the token that the classifier reads."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from uzaleat import sampling
from uzaleat.batch import UNSCORED, Batch, Ids
from uzaleat.data.batches.epochs import Batching, check_least
from uzaleat.data.batches.windows import Key, Rows, Segments, one_to_a_row
from uzaleat.data.documents import Documents
from uzaleat.data.labels import label_places, label_warnings
from uzaleat.data.shuffling import Ints, noise
from uzaleat.data.store import LABELLED, token_ids
from uzaleat.engine.classifier import Classifier
from uzaleat.graph import Tensor
from uzaleat.graph.ops.activations import log_softmax
from uzaleat.graph.ops.loss import cross_entropy
from uzaleat.graph.ops.reductions import mean
from uzaleat.objectives.base import Evaluation, Habits, Objective, loss_and_perplexity
from uzaleat.plugins.hookspecs import Reals
from uzaleat.plugins.runtime import Runtime
from uzaleat.tokenizer import Tokenizer

MAX_CONFUSIONS = 20  # that an evaluation lists
SCORED_TEXTS = 64  # at a time


class Confusion(TypedDict):
    """Of the `texts` that have a `label`, `count` were given the label `predicted`."""

    label: str
    predicted: str
    count: int
    texts: int


@dataclass(frozen=True)
class ClassEvaluation(Evaluation):
    """Its loss is the cross-entropy of each text's label."""

    accuracy: float
    macro_f1: float  # the mean F1 of the labels that some text has, or was given
    majority: float  # the share of the commonest label, which is the accuracy of always giving that
    texts: int
    confusions: list[Confusion]  # the commonest first


class Classify(Objective):
    task, records, output = "classify", LABELLED, "classes"
    summary = "It learns to give each text its label."
    example = '{"text": "...", "label": "..."}'
    models, usual_for = ("encoder", "decoder"), ("encoder",)
    habits = Habits(seconds=1800, epochs=3, least_steps=100, step_records=32)
    is_judged_by_accuracy = True
    next_command = "classify", "TEXT"
    label_smoothing: float = 0.05  # the share of each target that is spread over all the labels

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing < 1:
            raise ValueError("label_smoothing must be from 0 to below 1")

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        plain, share = cross_entropy(logits, targets), self.label_smoothing
        return (1 - share) * plain - share * mean(log_softmax(logits)) if share else plain

    def batching(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, training: bool) -> Batching:
        return LabelBatching(documents, runtime, tokenizer)

    def warnings(self, documents: Documents) -> list[str]:
        return label_warnings(documents.store.labels)

    def score(self, runtime: Runtime, batch: Batch) -> Reals:
        return _losses(log_probabilities(runtime, batch), batch.targets[batch.targets != UNSCORED])

    def evaluate(
        self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float = math.inf
    ) -> Evaluation:
        batching, nats, tokens = LabelBatching(documents, runtime, tokenizer), 0.0, 0
        cells = Counter[tuple[int, int]]()
        # Labelled data is often sorted, so its first part would be no sample of it.
        order = np.argsort(noise(np.arange(len(documents)), "scored"), kind="stable")
        for first in range(0, len(order), SCORED_TEXTS):
            numbers = order[first : first + SCORED_TEXTS]
            batch = batching.read(Segments(numbers, np.ones_like(numbers)), None)
            chances, labels = log_probabilities(runtime, batch), batch.targets[batch.targets != UNSCORED]
            nats += float(_losses(chances, labels).sum(dtype=np.float64))
            cells.update(zip(labels.tolist(), chances.argmax(1).tolist(), strict=True))
            if (tokens := tokens + len(batch.inputs)) >= max_tokens:
                break
        return _evaluation(cells, classifier_of(runtime).labels, nats, tokens)


def _losses(chances: Reals, labels: Ids) -> Reals:
    return -chances[np.arange(len(labels)), labels]


def _evaluation(cells: Counter[tuple[int, int]], names: Sequence[str], nats: float, tokens: int) -> ClassEvaluation:
    """From the confusion matrix: how many texts have each label and prediction."""
    had, given, texts = Counter[int](), Counter[int](), cells.total()
    for (label, predicted), count in cells.items():
        had[label] += count
        given[predicted] += count
    scores = [2 * cells[label, label] / both for label, both in sorted((had + given).items())]
    wrong = sorted((-count, label, predicted) for (label, predicted), count in cells.items() if label != predicted)
    return ClassEvaluation(
        *loss_and_perplexity(nats / texts),
        None,
        tokens,
        accuracy=sum(cells[label, label] for label in had) / texts,
        macro_f1=sum(scores) / len(scores),
        majority=max(had.values()) / texts,
        texts=texts,
        confusions=[
            Confusion(label=names[label], predicted=names[predicted], count=-count, texts=had[label])
            for count, label, predicted in wrong[:MAX_CONFUSIONS]
        ],
    )


def classifier_of(runtime: Runtime) -> Classifier:
    classifier = runtime.require_engine("a classifier").trace.additions.classifier
    assert classifier
    return classifier


def log_probabilities(runtime: Runtime, batch: Batch) -> Reals:
    """[texts, labels]"""
    logits = runtime.outputs("classes", batch)
    with np.errstate(invalid="ignore"):
        return sampling.log_softmax(logits)


def labelled_batch(runtime: Runtime, texts: Sequence[Sequence[int] | Ids], labels: Ints | int) -> Batch:
    """From the ids of each text, with its edges."""
    batch = Batch.of(texts, [np.full(len(ids), UNSCORED) for ids in texts])
    batch.targets[batch.bounds[:-1] if runtime.plugin.masked else batch.bounds[1:] - 1] = labels
    return batch


class LabelBatching:
    """A row is one text. A long one keeps its start, and any token that closes a text.

    Its segments lie in the index, and are one entry each.
    """

    def __init__(self, documents: Documents, runtime: Runtime, tokenizer: Tokenizer) -> None:
        before, after = map(len, tokenizer.prompt_edges)
        check_least("--context", runtime.context, before + after + 1)
        self.documents, self.context, self._runtime, self._closing = documents, runtime.context, runtime, after
        self._places = label_places(documents.store.labels, classifier_of(runtime).labels)
        self.tag, self.count, self.total = [5], len(documents), len(documents)

    def rows(self, numbers: Ints, key: Key | None, pool: int) -> Rows:
        return one_to_a_row(Segments(numbers, np.ones_like(numbers)))

    def read(self, segments: Segments, key: Key | None) -> Batch:
        entries, texts = self.documents.index.take(segments.starts), []
        for start, length, *_ in entries.tolist():
            places = start + np.arange(min(length, self.context))
            places[len(places) - self._closing :] += length - len(places)
            texts.append(token_ids(self.documents.store.read(places)))
        return labelled_batch(self._runtime, texts, self._places[self.documents.label_numbers(entries)])

    def progress(self, batch: Batch) -> int:
        return len(batch.bounds) - 1
