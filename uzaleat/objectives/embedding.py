"""Contrastive learning of embeddings: each anchor must pick its positive from among its batch's other texts.

A step takes two passes, so that only one micro-batch's activations exist at a time (gradient caching: Gao and others,
2021). The first gives each text's vector. The loss is a function of those, and the second starts from its gradient.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from uzaleat.backends.reference import ReferenceBackend
from uzaleat.batch import Batch
from uzaleat.data.batches.epochs import Batching
from uzaleat.data.batches.matches import MatchBatch, MatchBatching, has_negatives
from uzaleat.data.documents import Documents
from uzaleat.data.shuffling import Ints
from uzaleat.data.store import MATCHES
from uzaleat.engine import Loss
from uzaleat.engine.head import PICKED
from uzaleat.engine.scoring import SlopedBatch
from uzaleat.errors import UzaleatError
from uzaleat.graph.autodiff import gradients
from uzaleat.graph.ops.creation import full
from uzaleat.graph.ops.leaves import Input
from uzaleat.graph.ops.loss import CrossEntropy
from uzaleat.graph.plan import ITEM_BYTES, Program
from uzaleat.graph.planner import make_plan
from uzaleat.graph.tensor import Array
from uzaleat.objectives.base import (
    SCORED_TOGETHER,
    Evaluation,
    Habits,
    Objective,
    loss_and_perplexity,
    require_finite,
)
from uzaleat.plugins.runtime import Runtime
from uzaleat.pooling import Pooling, normalized
from uzaleat.tokenizer import Tokenizer

PURPOSE = "learning embeddings"
COMPARED_TOGETHER = 2**18  # cosines
NEVER = -1e4  # the logit of a text that is no negative
VALIDATED_TOKENS = 2**14
BYTES_PER_TOKEN, BYTES_PER_TEXT = 24, 512  # of a batch: its arrays, and the objects that it is made from


@dataclass(frozen=True)
class RetrievalEvaluation(Evaluation):
    """Each pair's positive is ranked among all the candidates, by cosine. Its anchor's other matches do not count."""

    recall_at_1: float  # the share of pairs in which it comes first
    recall_at_10: float
    mrr: float  # the mean of 1 over its rank
    pairs: int
    candidates: int


class _Vectors:
    """The unit vectors of a batch's texts, and the way back from those to the hidden states, which are not kept."""

    def __init__(self, runtime: Runtime, batch: MatchBatch, parts: Iterable[Array]) -> None:
        """`parts` are the batch's hidden states, some whole texts at a time."""
        additions = runtime.require_engine(PURPOSE).trace.additions
        self._pooling, self._batch = additions.pooling or Pooling(), batch
        self._peaks, pooled = list[Array | None](), list[Array]()
        for states in parts:
            ends = batch.bounds[len(pooled) + 1 :] - batch.bounds[len(pooled)]
            for text in np.split(states, ends[: np.searchsorted(ends, len(states))]):
                vector, peaks = self._pooling.pooled(text, batch.prompt_tokens[len(pooled)])
                pooled.append(vector)
                self._peaks.append(peaks)
        with np.errstate(all="ignore"):
            embeddings, self._through_steps = self._pooling.finished(np.array(pooled), additions.carried)
            self.units, self._through_norm = normalized(embeddings)

    def sloped(self, slopes: Array) -> SlopedBatch:
        """The batch, for a second pass that starts from this gradient by the `units`."""
        batch, by_pooled = self._batch, self._through_steps(self._through_norm(slopes))
        lengths = np.diff(batch.bounds).tolist()

        def of_text(text: int) -> Array:
            return self._pooling.spread(by_pooled[text], lengths[text], batch.prompt_tokens[text], self._peaks[text])

        return SlopedBatch(batch.inputs, batch.targets, batch.bounds, slopes=of_text)


class Embed(Objective):
    """InfoNCE, which sentence-transformers calls MultipleNegativesRankingLoss. Its logits are scaled cosines."""

    task, output, records, methods, scorings = "embed", "hidden", MATCHES, ("loss",), 1
    summary = "It learns to embed each text nearer to its match than to the other texts of its batch."
    example = '{"anchor": "...", "positive": "..."}'
    models, usual_for = ("encoder", "decoder"), ("encoder",)
    habits = Habits(seconds=600, epochs=3, least_steps=20, step_records=32)
    next_command = "embed", "TEXT"

    scale: float = 20.0  # 1 over the temperature

    def __post_init__(self) -> None:
        if not 0 < self.scale <= -NEVER / 10:
            raise ValueError(f"scale must be above 0, and at most {-NEVER / 10:,.0f}")

    @property
    def engine_loss(self) -> Loss:
        return Loss(output="hidden")

    def batching(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, training: bool) -> Batching:
        pooling = runtime.require_engine(PURPOSE).trace.additions.pooling or Pooling()
        return MatchBatching(documents, tokenizer, pooling, runtime.context)

    def check(self, documents: Documents, rows: int) -> None:
        if min(rows, len(documents)) < 2 and documents.scored == 2 * len(documents):
            what = "--batch is 1; give 2 or more" if len(documents) > 1 else "the data has one pair; give it more"
            raise UzaleatError(f"a pair's negatives are the other pairs of its batch, and {what}")
        if not has_negatives(documents):
            raise UzaleatError("every pair has the same positive, so there is no other text to tell it from")

    def host_bytes(self, runtime: Runtime, documents: Documents, rows: int) -> int:
        """Some vectors for each text of a step or a validation, and the states and cosines that are in hand."""
        engine, share = runtime.require_engine(PURPOSE), min(rows / len(documents), 1)
        additions, hidden = engine.trace.additions, runtime.sizes.hidden
        pooling = additions.pooling or Pooling()
        width = max(pooling.width(hidden, additions.carried), hidden * len(pooling.modes))
        per_text = BYTES_PER_TEXT + ITEM_BYTES * width * (9 + len(pooling.steps))
        texts = documents.scored * max(share, min(VALIDATED_TOKENS / documents.tokens, 1))
        in_hand = 2 * hidden * max(engine.micro_batch, SCORED_TOGETHER) + 6 * COMPARED_TOGETHER
        return int(texts * per_text + share * documents.tokens * BYTES_PER_TOKEN + ITEM_BYTES * in_hand)

    def step(self, runtime: Runtime, batch: Batch, learn: Callable[[Batch], float]) -> tuple[float, dict[str, float]]:
        assert isinstance(batch, MatchBatch)
        engine = runtime.require_engine(PURPOSE)
        vectors = _Vectors(runtime, batch, engine.accumulator.states(batch, engine.seed, engine.step))
        if not np.isfinite(units := vectors.units).all():
            return math.nan, {}
        candidates, count = units[batch.candidates], len(batch.anchors)
        slopes, by_candidates, total, firsts = np.zeros_like(units), np.zeros_like(candidates), 0.0, 0
        program = self._loss_program(len(candidates), _rows_together(batch))
        for anchors, logits, targets in self._logits(batch, units):
            with np.errstate(all="ignore"):
                losses, by_logits = program.run({"logits": logits, "targets": targets}, {PICKED: len(targets)})
            by_cosines = np.where(logits == NEVER, 0, by_logits * (self.scale / count))
            np.add.at(slopes, anchors, np.einsum("rc,cw->rw", by_cosines, candidates))
            by_candidates += np.einsum("rc,rw->cw", by_cosines, units[anchors])
            total += float(losses.sum(dtype=np.float64))
            firsts += int(np.count_nonzero(_ranks(logits, targets) == 1))
        slopes[batch.candidates] += by_candidates
        if not (math.isfinite(total) and np.isfinite(slopes).all() and math.isfinite(learn(vectors.sloped(slopes)))):
            return math.nan, {}
        return total / count, {"recall_at_1": firsts / count}

    def validate(self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float) -> Evaluation:
        """Always on the same pairs, since more candidates would raise the loss and lower the recall."""
        return self.evaluate(runtime, tokenizer, documents, VALIDATED_TOKENS)

    def evaluate(
        self, runtime: Runtime, tokenizer: Tokenizer, documents: Documents, max_tokens: float = math.inf
    ) -> Evaluation:
        """All the pairs are one batch. To keep near `max_tokens`, they are some from all over the data."""
        count = min(len(documents), max(2, int(min(max_tokens / documents.tokens, 1) * len(documents))))
        batching = self.batching(runtime, tokenizer, documents, False)
        batch = batching.read(
            batching.rows(np.arange(count) * len(documents) // count, None, 0).segments(0, count), None
        )
        assert isinstance(batch, MatchBatch)

        def states() -> Iterator[Array]:
            for part in batch.split(SCORED_TOGETHER):
                require_finite(hidden := runtime.outputs("hidden", part), runtime, part)
                yield hidden

        parts = [
            (CrossEntropy().reference(logits, targets)[0], _ranks(logits, targets))
            for _, logits, targets in self._logits(batch, _Vectors(runtime, batch, states()).units)
        ]
        losses, ranks = map(np.concatenate, zip(*parts, strict=True))
        loss, *shares = (float(np.mean(x, dtype=np.float64)) for x in (losses, ranks == 1, ranks <= 10, 1 / ranks))
        recall_at_1, recall_at_10, mrr = shares
        counts = {"tokens": len(batch.inputs), "pairs": count, "candidates": len(batch.candidates)}
        return RetrievalEvaluation(
            *loss_and_perplexity(loss), None, **counts, recall_at_1=recall_at_1, recall_at_10=recall_at_10, mrr=mrr
        )

    def _logits(self, batch: MatchBatch, units: Array) -> Iterator[tuple[Ints, Array, Array]]:
        """For some pairs at a time: their anchors, logits [pairs, candidates], and the places of their positives.

        `einsum` takes no threads or buffers, so its bits and its memory are the same on every run.
        """
        candidates = units[batch.candidates] * np.float32(self.scale)
        for first in range(0, len(batch.anchors), rows := _rows_together(batch)):
            anchors, targets = batch.anchors[first : first + rows], batch.positives[first : first + rows]
            logits = np.einsum("rw,cw->rc", units[anchors], candidates)
            for row, anchor, target in zip(logits, anchors.tolist(), targets.tolist(), strict=True):
                row[[place for place in batch.related[anchor] if place != target]] = NEVER
            yield anchors, logits, targets.astype(np.int32)

    def _loss_program(self, candidates: int, rows: int) -> Program:
        """From the logits and targets of up to so many rows: each row's loss, and its gradient by the logits."""
        logits, backend = Input("logits", (PICKED, candidates))(), ReferenceBackend()
        losses = self.checked_loss(logits, Input("targets", (PICKED,), "int32")())
        (slopes,) = gradients({losses: full(losses.shape, 1)}, [logits])
        outputs = [losses, 0 * logits if slopes is None else slopes]
        return backend.load(make_plan(outputs, [], {PICKED: rows}, backend.limits), {})


def _rows_together(batch: MatchBatch) -> int:
    return min(max(1, COMPARED_TOGETHER // len(batch.candidates)), len(batch.anchors))


def _ranks(logits: Array, targets: Array) -> Ints:
    """From 1. A tie goes against the target, or a model that gives all texts one vector would seem perfect."""
    return np.asarray(np.count_nonzero(logits >= logits[np.arange(len(targets)), targets, None], axis=1))
