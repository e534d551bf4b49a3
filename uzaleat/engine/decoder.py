"""Next-token logits with kept state. The model's author writes none of this: its sequence ops bring their caches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from uzaleat.batch import Ids
from uzaleat.engine.decode_state import State
from uzaleat.engine.device import Device, Planned
from uzaleat.engine.feeding import Track
from uzaleat.engine.head import PICKED
from uzaleat.engine.trace import Trace
from uzaleat.errors import UzaleatError
from uzaleat.graph import TOKENS
from uzaleat.graph.ops.sequence import SEGMENTS
from uzaleat.graph.plan import Program
from uzaleat.graph.tensor import Array

UNBOUNDED = 2**31 - 1  # the context of a model whose state has one size, however much it has read
PROMPT_TOKENS = 512  # a longer prompt is read in pieces
PROMPT_TURNS = 32  # likewise under a scan, whose plan takes all its turns however few tokens there are


class Continuation(NamedTuple):
    """Tokens for a slot. Its state up to `position` stays, and whatever it held after that is forgotten."""

    slot: int
    position: int
    tokens: Ids


class _Plan(NamedTuple):
    planned: Planned
    capacity: int  # tokens
    track: Track | None

    def takes(self, lengths: Array) -> bool:
        return bool(lengths.sum() <= self.capacity and (not self.track or lengths.max() <= self.track.turns))


class Decoder:
    def __init__(self, device: Device, trace: Trace, context: int, slots: int, temporary: bool = False) -> None:
        """A `temporary` one adds nothing to the device's scratch, so `close` frees all that it has taken."""
        self._vocab, self._slots = trace.vocab, slots
        self._context = context if trace.is_bounded else UNBOUNDED
        self._read = [0] * slots
        self._furthest = [0] * slots  # that each has read since it last started from 0
        self._capacity = PROMPT_TURNS * slots if trace.has_scan else max(min(context, PROMPT_TOKENS), slots)
        self._longest = PROMPT_TURNS if trace.has_scan else self._capacity
        self._plans: list[_Plan] = []  # the smallest first
        self._device, self._state = device, State(device, slots, self._context, self._longest)
        has_step = trace.has_scan or device.backend.limits.pays_for_capacity
        for capacity, turns in [(slots, 1)] * has_step + [(self._capacity, PROMPT_TURNS)]:
            track = Track(slots, turns) if trace.has_scan else None
            logits, effects = trace.for_decoding(self._state.for_another_plan(), track.inputs if track else None)
            capacities = {TOKENS: capacity, PICKED: slots, SEGMENTS: slots}
            planned = device.plan([logits], effects, capacities, temporary=temporary)
            self._plans.append(_Plan(planned, capacity, track))
        self._programs: dict[int, Program] = {}  # by the plan's number, on the caches as they lie now
        self._state.move(self._state.first_rooms(), self._read)
        for number in range(len(self._plans)):
            self._program(number)

    def close(self) -> None:
        """Frees its slots."""
        self._programs.clear()
        self._state.drop()

    def _program(self, number: int) -> Program:
        if number not in self._programs:
            planned = self._plans[number].planned
            self._programs[number] = self._device.start(planned._replace(plan=self._state.fitted(planned.plan)))
        return self._programs[number]

    def further_bytes(self, length: int) -> int:
        """That its caches would take if every slot had read so many tokens. It is negative if they have more room."""
        return self._state.cache_bytes([length] * self._slots) - self._state.cache_bytes(self._state.rooms)

    def forget(self, slot: int, position: int = 0) -> None:
        """What the slot has read from there on, so that others can have that memory when it is short."""
        self._read[slot] = min(self._read[slot], position)

    def _make_room(self, continuations: Sequence[Continuation]) -> None:
        if all(position + len(tokens) <= self._state.rooms[slot] for slot, position, tokens in continuations):
            return
        held, lengths = self._read.copy(), self._read.copy()
        for slot, position, tokens in continuations:
            held[slot], lengths[slot] = position, position + len(tokens)
        rooms = self._state.rooms_for(lengths, self._read)
        self._programs.clear()  # which hold the old caches
        try:
            self._state.move(rooms, held)
        except BaseException:  # such as Ctrl-C, after which some caches have moved and some have not
            self._state.drop_caches()
            self._read, self._furthest = [0] * self._slots, [0] * self._slots
            raise

    def can_rewind(self, slot: int, position: int) -> bool:
        """Whether the slot still holds what it needs to go on from there.

        A window's cache is a ring with one piece to spare. Once it has gone round, that is how far back it reaches.
        """
        read, furthest = self._read[slot], self._furthest[slot]
        behind = 0 if furthest <= self._state.fewest_places else furthest - self._longest
        earliest = read if self._state.is_recurrent else behind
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
        self._make_room(continuations)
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
        feeds: dict[str, Array] = {"tokens": tokens, "picks": picks, "segments": segments} | self._state.feeds
        number = next(number for number, plan in enumerate(self._plans) if plan.takes(segments[:, 1]))
        if track := self._plans[number].track:
            feeds |= track.feeds(segments, segments[:, 3].tolist(), [0] * len(segments), holding=True)
        return self._program(number).run(feeds, {TOKENS: len(tokens), PICKED: len(picks), SEGMENTS: len(segments)})[0]
