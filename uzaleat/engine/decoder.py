"""Next-token logits with kept state. The model's author writes none of this: its sequence ops bring their caches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Ids
from uzaleat.engine.device import Device
from uzaleat.engine.trace import PICKED, Trace
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS, Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.shapes import Shape
from uzaleat.graph.tensor import Array

PROMPT_TOKENS = 512  # a longer prompt is read in pieces

_CACHE_NUMBERS = itertools.count()  # so that two decoders of one model share no state


class Continuation(NamedTuple):
    """Tokens for a slot. Its state up to `position` stays, and whatever it held after that is forgotten."""

    slot: int
    position: int
    tokens: Ids


class _State:
    def __init__(self, slots: int, context: int) -> None:
        self._slots, self._context = slots, context

    def cache(self, shape: Shape) -> Tensor:
        return self.kept((self._context, *shape))

    def kept(self, shape: Shape) -> Tensor:
        return Variable(f"state.{next(_CACHE_NUMBERS)}", (self._slots, *shape))()


class Decoder:
    def __init__(self, device: Device, trace: Trace, context: int, slots: int) -> None:
        self._vocab, self._context, self._slots = trace.vocab, context, slots
        self._capacity = max(min(context, PROMPT_TOKENS), slots)
        capacities = {TOKENS: self._capacity, PICKED: slots, SEGMENTS: slots}
        self._program = device.load([trace.for_inference(_State(slots, context))], [], capacities)

    def _check(self, continuations: Sequence[Continuation]) -> None:
        free = set(range(self._slots))
        for slot, position, tokens in continuations:
            if slot not in free:
                raise UzaleatError(f"each continuation needs its own slot, from 0 to {self._slots - 1}; got {slot}")
            free.remove(slot)
            if not len(tokens):
                raise UzaleatError("a continuation needs at least one token")
            if not 0 <= position <= self._context - len(tokens):
                raise UzaleatError(
                    f"{len(tokens):,} tokens from position {position:,} do not fit a context of {self._context:,}"
                )

    def logits(self, continuations: Sequence[Continuation]) -> Array:
        """[continuations, vocabulary]: what follows the last token of each. They share passes through the model."""
        self._check(continuations)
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
