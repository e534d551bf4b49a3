"""How well a model predicts some documents."""

import math
from dataclasses import dataclass

import numpy as np

from uzaleat.batch import UNSCORED
from uzaleat.data import Documents, Tokenizer, evaluation_batches
from uzaleat.errors import UzaleatError
from uzaleat.plugins.live import LiveModel

BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Evaluation:
    loss: float  # nats for each scored token
    perplexity: float
    bits_per_byte: float  # control tokens count in neither the bits nor the bytes
    tokens: int


def evaluate(model: LiveModel, tokenizer: Tokenizer, documents: Documents, most_tokens: float = math.inf) -> Evaluation:
    """Scores every target once, or only as many batches as reach `most_tokens`."""
    nats = text_nats = 0.0
    tokens = text_bytes = 0
    context = model.sizes.context
    for batch in evaluation_batches(documents, context, max(1, BATCH_TOKENS // context)):
        scored = batch.targets != UNSCORED
        losses, lengths = model.losses(batch)[scored].astype(np.float64), tokenizer.byte_lengths[batch.targets[scored]]
        nats += float(losses.sum())
        text_nats += float(losses[lengths > 0].sum())
        tokens += len(losses)
        text_bytes += int(lengths.sum())
        if tokens >= most_tokens:
            break
    if not math.isfinite(nats):
        raise UzaleatError("the model's loss on this data is not a finite number; train it with a lower --lr")
    loss = nats / tokens
    return Evaluation(loss, math.exp(min(loss, 700)), text_nats / math.log(2) / max(text_bytes, 1), tokens)
