"""Next-token logits with kept state. The model's author writes none of this: its sequence ops bring their caches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Ids
from uzaleat.engine.device import Device
from uzaleat.engine.feeding import Track
from uzaleat.engine.head import PICKED
from uzaleat.engine.trace import Trace
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS, Tensor
from uzaleat.graph.ops.leaves import Variable
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.plan import Program
from uzaleat.graph.shapes import Shape
from uzaleat.graph.tensor import Array

UNBOUNDED = 2**31 - 1  # the context of a model whose state has one size, however much it has read
PROMPT_TOKENS = 512  # a longer prompt is read in pieces
PROMPT_TURNS = 32  # likewise under a scan, whose plan takes all its turns however few tokens there are

_DECODERS = itertools.count()  # so that two decoders of one model share no state


class Continuation(NamedTuple):
    """Tokens for a slot. Its state up to `position` stays, and whatever it held after that is forgotten."""

    slot: int
    position: int
    tokens: Ids


class _Plan(NamedTuple):
    program: Program
    capacity: int  # tokens
    track: Track | None

    def takes(self, lengths: Array) -> bool:
        return bool(lengths.sum() <= self.capacity and (not self.track or lengths.max() <= self.track.turns))


class _State:
    """Names its variables in order, so that two plans of one decoder share them."""

    def __init__(self, decoder: int, slots: int, context: int, longest: int) -> None:
        self._names = (f"state.{decoder}.{number}" for number in itertools.count())
        self._slots, self._context, self._longest = slots, context, longest
        self.is_recurrent = False
        self.fewest_places = UNBOUNDED  # of any cache

    def cache(self, shape: Shape, window: int = 0) -> Tensor:
        places = min(self._context, (window or self._context) - 1 + self._longest)
        self.fewest_places = min(self.fewest_places, places)
        return Variable(next(self._names), (self._slots, places, *shape))()

    def kept(self, shape: Shape) -> Tensor:
        self.is_recurrent = True
        return Variable(next(self._names), (self._slots, *shape))()


class Decoder:
    def __init__(self, device: Device, trace: Trace, context: int, slots: int) -> None:
        self._vocab, self._slots = trace.vocab, slots
        self._context = context if trace.is_bounded else UNBOUNDED
        self._read = [0] * slots
        self._furthest = [0] * slots  # that each has read since it last started from 0
        self._capacity = PROMPT_TURNS * slots if trace.has_scan else max(min(context, PROMPT_TOKENS), slots)
        self._longest = PROMPT_TURNS if trace.has_scan else self._capacity
        self._plans: list[_Plan] = []  # the smallest first
        number, has_step = next(_DECODERS), trace.has_scan or device.backend.limits.pays_for_capacity
        for capacity, turns in [(slots, 1)] * has_step + [(self._capacity, PROMPT_TURNS)]:
            state = _State(number, slots, context, self._longest)
            track = Track(slots, turns) if trace.has_scan else None
            logits, effects = trace.for_decoding(state, track.inputs if track else None)
            program = device.load([logits], effects, {TOKENS: capacity, PICKED: slots, SEGMENTS: slots})
            self._plans.append(_Plan(program, capacity, track))
        self._is_recurrent, self._fewest_places = state.is_recurrent, state.fewest_places

    def can_rewind(self, slot: int, position: int) -> bool:
        """Whether the slot still holds what it needs to go on from there.

        A window's cache is a ring with one piece to spare. Once it has gone round, that is how far back it reaches.
        """
        read, furthest = self._read[slot], self._furthest[slot]
        earliest = read if self._is_recurrent else 0 if furthest <= self._fewest_places else furthest - self._longest
        return position == 0 or earliest <= position <= read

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
            if not self.can_rewind(slot, position):
                raise UzaleatError(
                    f"slot {slot} has read {self._read[slot]:,} tokens, and cannot go on from {position:,}"
                )

    def logits(self, continuations: Sequence[Continuation]) -> Array:
        """[continuations, vocabulary]: what follows the last token of each. They share passes through the model."""
        self._check(continuations)
        result = np.empty((len(continuations), self._vocab), np.float32)
        pending = list(enumerate(continuations))
        while pending:
            pieces, segments, picks, finished, later, used = [], [], [], [], [], 0
            while pending and used < self._capacity:
                index, (slot, position, tokens) = pending.pop(0)
                piece = tokens[: min(self._capacity - used, self._longest)]
                pieces.append(piece)
                segments.append((used, len(piece), position, slot))
                used += len(piece)
                self._read[slot] = position + len(piece)
                self._furthest[slot] = max(self._read[slot], self._furthest[slot] if position else 0)
                if len(piece) < len(tokens):
                    later.append((index, Continuation(slot, self._read[slot], tokens[len(piece) :])))
                else:
                    picks.append(used - 1)
                    finished.append(index)
            result[finished] = self._run(np.concatenate(pieces), np.array(segments), np.array(picks))
            pending = later + pending
        return result

    def _run(self, tokens: Ids, segments: Array, picks: Array) -> Array:
        feeds: dict[str, Array] = {"tokens": tokens, "picks": picks, "segments": segments}
        program, _, track = next(plan for plan in self._plans if plan.takes(segments[:, 1]))
        if track:
            feeds |= track.feeds(segments, segments[:, 3].tolist(), [0] * len(segments), holding=True)
        return program.run(feeds, {TOKENS: len(tokens), PICKED: len(picks), SEGMENTS: len(segments)})[0]
