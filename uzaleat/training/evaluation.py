"""How well a model predicts some documents."""

import math
from dataclasses import dataclass

import numpy as np

from uzaleat.batch import UNSCORED
from uzaleat.data import Documents
from uzaleat.errors import UzaleatError
from uzaleat.generation.choosing import at_markers
from uzaleat.objectives.choice import choice_evaluation_batches
from uzaleat.plugins.runtime import LiveModel
from uzaleat.tokenizer import Tokenizer
from uzaleat.training.objectives import scoring_batches, scoring_rows


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats for each scored token, or question
    perplexity: float
    bits_per_byte: float | None  # control tokens count in neither the bits nor the bytes
    tokens: int


@dataclass(frozen=True)
class ChoiceEvaluation(Evaluation):
    """Of questions with options, where there are no bits per byte."""

    accuracy: float


def evaluate(model: LiveModel, tokenizer: Tokenizer, documents: Documents, max_tokens: float = math.inf) -> Evaluation:
    """Scores every target once, or only as many batches as reach `most_tokens`."""
    if documents.choices:
        return _evaluate_choices(model, tokenizer, documents, max_tokens)
    nats = text_nats = 0.0
    tokens = text_bytes = 0
    for batch in scoring_batches(model, tokenizer, documents):
        scored = batch.targets != UNSCORED
        losses, lengths = model.losses(batch)[scored].astype(np.float64), tokenizer.byte_lengths[batch.targets[scored]]
        nats += float(losses.sum())
        text_nats += float(losses[lengths > 0].sum())
        tokens += len(losses)
        text_bytes += int(lengths.sum())
        if tokens >= max_tokens:
            break
    return Evaluation(*_loss_and_perplexity(nats / tokens), text_nats / math.log(2) / max(text_bytes, 1), tokens)


def _evaluate_choices(model: LiveModel, tokenizer: Tokenizer, documents: Documents, max_tokens: float) -> Evaluation:
    engine, tokens = model.require_scorer(), 0
    losses, hits = [], []
    for batch in choice_evaluation_batches(documents, tokenizer, model.context, scoring_rows(model)):
        for question, chances in zip(batch.split(1), at_markers(engine, batch), strict=True):
            right = question.targets[question.targets != UNSCORED].argmax()
            losses.append(-float(chances[right]))
            hits.append(chances.argmax() == right)
        tokens += len(batch.inputs)
        if tokens >= max_tokens:
            break
    return ChoiceEvaluation(*_loss_and_perplexity(float(np.mean(losses))), None, tokens, float(np.mean(hits)))


def _loss_and_perplexity(loss: float) -> tuple[float, float]:
    if not math.isfinite(loss):
        raise UzaleatError("the model's loss on this data is not a finite number; train it with a lower --lr")
    return loss, math.exp(min(loss, 700))
