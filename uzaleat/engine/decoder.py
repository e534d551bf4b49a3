"""Next-token logits with kept state. The model's author writes none of this: its sequence ops bring their caches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Ids
from uzaleat.engine.device import Device
from uzaleat.engine.trace import PICKED, Trace
from uzaleat.graph import TOKENS, Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.shapes import Shape
from uzaleat.graph.tensor import Array

PROMPT_TOKENS = 512  # a longer prompt is read in pieces


class Continuation(NamedTuple):
    """Tokens for a slot. Its state up to `position` stays, and whatever it held after that is forgotten."""

    slot: int
    position: int
    tokens: Ids


class Decoder:
    def __init__(self, device: Device, trace: Trace, context: int, slots: int) -> None:
        numbers = itertools.count()

        def cache(shape: Shape) -> Tensor:
            return Variable(f"cache.{slots}.{next(numbers)}", (slots, context, *shape))()

        self._vocab = trace.vocab
        self._capacity = max(min(context, PROMPT_TOKENS), slots)
        capacities = {TOKENS: self._capacity, PICKED: slots, SEGMENTS: slots}
        self._program = device.load([trace.for_inference(cache)], [], capacities)

    def logits(self, continuations: Sequence[Continuation]) -> Array:
        """[continuations, vocabulary]: what follows the last token of each. They share passes through the model."""
        result = np.empty((len(continuations), self._vocab), np.float32)
        pending = list(enumerate(continuations))
        while pending:
            pieces, segments, picks, finished, used = [], [], [], [], 0
            while pending and used < self._capacity:
                index, (slot, position, tokens) = pending.pop(0)
                piece = tokens[: self._capacity - used]
                pieces.append(piece)
                segments.append((used, len(piece), position, slot))
                used += len(piece)
                if len(piece) < len(tokens):
                    pending.insert(0, (index, Continuation(slot, position + len(piece), tokens[len(piece) :])))
                else:
                    picks.append(used - 1)
                    finished.append(index)
            feeds = {"tokens": np.concatenate(pieces), "picks": np.array(picks), "segments": np.array(segments)}
            result[finished] = self._program.run(feeds, {TOKENS: used, PICKED: len(picks), SEGMENTS: len(segments)})[0]
        return result
