"""Continuous batching: replies join and leave one running batch, in the engine's decode slots.

No reply depends on another, to the bit. Each one's next token shares a pass with the others', which takes kernels that
treat every row alike. Anything longer has passes of its own, which are cut at the same places whatever else is running.
Only a reply that is preempted differs, by rounding: it reads its own tokens again as a prompt.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from uzaleat.engine import Continuation, Engine
from uzaleat.engine.decoder import Decoder
from uzaleat.engine.memory import slot_bytes
from uzaleat.errors import TextTooLongError
from uzaleat.generation.jobs import Job, News
from uzaleat.generation.sequence import SequenceState
from uzaleat.plugins.hookspecs import Reals

PIECE_TOKENS = 128  # of a prompt, in one pass
READ_BETWEEN_STEPS = 256  # tokens of prompts, after which the replies under way get their next token
STATE_SHARE = 0.5  # of the memory that the weights leave, for the slots


def fitting_slots(engine: Engine, tokens: int, most: int) -> tuple[int, int]:
    """How many slots fit the memory with so many tokens in each, from 1 to `most`; and the bytes of one."""
    each = slot_bytes(engine, tokens)
    return max(1, min(most, int(STATE_SHARE * engine.device.spare_bytes()) // max(each, 1))), each


@dataclass(eq=False)
class _Slot:
    number: int
    held: list[int] = field(default_factory=list)  # what its state has read
    prompt_tokens: int = 0  # of those, the last job's prompt
    reading: list[int] | None = None  # the growing text that it follows, while a job has it
    skipped: int = 0  # tokens of that, which no longer fit the context
    logits: Reals | None = None  # after all of it
    last_piece: int = 0  # when it last read a piece of a prompt, or else was taken

    @property
    def unread(self) -> list[int]:
        assert self.reading is not None
        return self.reading[self.skipped + len(self.held) :]

    def reusable(self, prompt: list[int], decoder: Decoder) -> int:
        """Prefix caching: the prompt's tokens that this slot has read. A new chat reuses only whole pieces, if most."""
        same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self.held, prompt[:-1], strict=False))
        common = sum(1 for _ in same)
        if common < self.prompt_tokens:
            common = common - common % PIECE_TOKENS if 2 * common >= self.prompt_tokens else 0
        return common if not self.skipped and decoder.can_rewind(self.number, common) else 0


class SlotBatch:
    def __init__(self, decoder: Decoder, slots: int, reach: int) -> None:
        self._decoder, self._reach = decoder, reach
        self._free = [_Slot(number) for number in range(slots)]  # the longest unused first
        self._running: dict[Job[SequenceState], list[_Slot]] = {}
        self._clock = itertools.count()

    @property
    def jobs(self) -> Sequence[Job[SequenceState]]:
        return list(self._running)

    def admit(self, job: Job[SequenceState]) -> bool:
        if len(job.work.readings) > len(self._free):
            return False
        self._running[job] = slots = [self._take(reading) for reading in job.work.readings]
        if not job.has_begun:
            job.reused_tokens = len(slots[0].held)
        return True

    def preempt(self, job: Job[SequenceState]) -> int:
        self._release(job)
        return sum(len(reading) - self._skipped(reading) for reading in job.work.readings)

    def _skipped(self, reading: list[int]) -> int:
        """The leading tokens to drop. Whenever a text outgrows the context, it restarts from the last half."""
        stride = self._reach + 1 - max(1, self._reach // 2)
        return max(0, math.ceil((len(reading) - self._reach) / stride)) * stride

    def _take(self, prompt: list[int]) -> _Slot:
        skipped = self._skipped(prompt)
        reusable = {slot: 0 if skipped else slot.reusable(prompt, self._decoder) for slot in self._free}
        slot = max(self._free, key=reusable.__getitem__)
        self._free.remove(slot)
        del slot.held[reusable[slot] :]
        self._decoder.forget(slot.number, len(slot.held))
        slot.reading, slot.prompt_tokens, slot.skipped = prompt, len(prompt), skipped
        slot.last_piece = next(self._clock)
        return slot

    def _release(self, job: Job[SequenceState]) -> None:
        for slot in self._running.pop(job):
            slot.reading = slot.logits = None
            self._free.append(slot)

    def _end(self, job: Job[SequenceState], news: News) -> None:
        self._release(job)
        job.tell(news)

    def advance(self) -> None:
        for job in self.jobs:
            if job.abandoned.is_set() or job.work.is_finished:
                self._end(job, None)
        slots = [slot for own in self._running.values() for slot in own]
        try:
            self._read_prompts(slots)
            self._read({slot: unread for slot in slots if len(unread := slot.unread) == 1})
        except TextTooLongError as error:
            self._free_memory(error)
        except Exception as error:  # such as a lost GPU
            for slot in slots:
                slot.held = []
            for job in self.jobs:
                self._end(job, error)
        for job in self.jobs:
            try:
                self._write(job)
            except Exception as error:
                self._end(job, error)

    def _free_memory(self, error: TextTooLongError) -> None:
        """Idle slots give up their texts. Once they have, the reply with the longest text ends, and the rest go on."""
        if not any(slot.held for slot in self._free):
            self._end(max(self.jobs, key=lambda job: sum(map(len, job.work.readings))), error)
        for slot in self._free:
            slot.held = []
            self._decoder.forget(slot.number)

    def _read_prompts(self, slots: Sequence[_Slot]) -> None:
        """Chunked prefill: reads a piece of each prompt in turn, so neither short nor long prompts starve."""
        left = READ_BETWEEN_STEPS
        while left > 0 and (prompts := [slot for slot in slots if len(slot.unread) > 1]):
            slot = min(prompts, key=lambda slot: slot.last_piece)
            slot.last_piece = next(self._clock)
            self._read({slot: (piece := slot.unread[:PIECE_TOKENS])})
            left -= len(piece)

    def _read(self, pieces: dict[_Slot, list[int]]) -> None:
        parts = [Continuation(slot.number, len(slot.held), np.array(ids, np.int32)) for slot, ids in pieces.items()]
        for (slot, ids), logits in zip(pieces.items(), self._decoder.logits(parts), strict=True):
            slot.held += ids
            slot.logits = None if slot.unread else logits

    def _write(self, job: Job[SequenceState]) -> None:
        slots, sequence = self._running[job], job.work
        if len(logits := [slot.logits for slot in slots if slot.logits is not None]) < len(slots):
            return
        job.steps += 1
        job.tell(sequence.add(sequence.draw(logits)))
        if sequence.is_finished:
            self._end(job, None)
            return
        for slot, reading in zip(slots, sequence.readings, strict=True):
            slot.logits = None
            if (skipped := self._skipped(reading)) != slot.skipped:
                slot.held, slot.skipped = [], skipped
