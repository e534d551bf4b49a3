"""Replies that join and leave one running batch, in the engine's decode slots.

No reply depends on another, to the bit. Each one's next token shares a pass with the others', which takes kernels that
treat every row alike. Anything longer has passes of its own, which are cut at the same places whatever else is running.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from uzaleat.engine import Continuation
from uzaleat.engine.decoder import Decoder
from uzaleat.generation.draft import Draft
from uzaleat.plugins.hookspecs import Reals
from uzaleat.serving.jobs import Job, News

PIECE_TOKENS = 128  # of a prompt, in one pass
READ_BETWEEN_STEPS = 256  # tokens of prompts, after which the replies under way get their next token


@dataclass(eq=False)
class _Slot:
    number: int
    held: list[int] = field(default_factory=list)  # what its state has read
    prompt_tokens: int = 0  # of those, the last job's prompt
    reading: list[int] | None = None  # the growing text that it follows, while a job has it
    skipped: int = 0  # tokens of that, which no longer fit the context
    logits: Reals | None = None  # after all of it

    @property
    def unread(self) -> list[int]:
        assert self.reading is not None
        return self.reading[self.skipped + len(self.held) :]

    def reusable(self, prompt: list[int], can_rewind: bool) -> int:
        """A conversation goes on from where it stands. Another keeps whole pieces, and only if those are most of it."""
        same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self.held, prompt[:-1], strict=False))
        common = sum(1 for _ in same)
        if self.skipped or not (can_rewind or common == len(self.held)):
            return 0
        if common >= self.prompt_tokens:
            return common
        return common - common % PIECE_TOKENS if 2 * common >= self.prompt_tokens else 0


class SlotBatch:
    def __init__(self, decoder: Decoder, slots: int, reach: int) -> None:
        self._decoder, self._reach = decoder, reach
        self._free = [_Slot(number) for number in range(slots)]  # the longest unused first
        self._running: dict[Job[Draft], list[_Slot]] = {}

    @property
    def jobs(self) -> Sequence[Job[Draft]]:
        return list(self._running)

    def admit(self, job: Job[Draft]) -> bool:
        if len(job.work.readings) > len(self._free):
            return False
        self._running[job] = slots = [self._take(reading) for reading in job.work.readings]
        job.reused_tokens = len(slots[0].held)
        return True

    def _take(self, prompt: list[int]) -> _Slot:
        reusable = {slot: slot.reusable(prompt, self._decoder.can_rewind) for slot in self._free}
        slot = max(self._free, key=reusable.__getitem__)
        self._free.remove(slot)
        del slot.held[reusable[slot] :]
        slot.reading, slot.prompt_tokens, slot.skipped = prompt, len(prompt), 0
        return slot

    def _end(self, job: Job[Draft], news: News) -> None:
        for slot in self._running.pop(job):
            slot.reading = slot.logits = None
            self._free.append(slot)
        job.tell(news)

    def advance(self) -> None:
        for job in self.jobs:
            if job.abandoned.is_set() or job.work.is_finished:
                self._end(job, None)
        slots = [slot for own in self._running.values() for slot in own]
        try:
            self._read_prompts(slots)
            self._read({slot: unread for slot in slots if len(unread := slot.unread) == 1})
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

    def _read_prompts(self, slots: Sequence[_Slot]) -> None:
        """The shortest first, so that a short question never waits for a long document."""
        left = READ_BETWEEN_STEPS
        for slot in sorted(slots, key=lambda slot: len(slot.unread)):
            while left > 0 and len(unread := slot.unread) > 1:
                self._read({slot: (piece := unread[:PIECE_TOKENS])})
                left -= len(piece)

    def _read(self, pieces: dict[_Slot, list[int]]) -> None:
        parts = [Continuation(slot.number, len(slot.held), np.array(ids, np.int32)) for slot, ids in pieces.items()]
        for (slot, ids), logits in zip(pieces.items(), self._decoder.logits(parts), strict=True):
            slot.held += ids
            slot.logits = None if slot.unread else logits

    def _write(self, job: Job[Draft]) -> None:
        slots, draft = self._running[job], job.work
        if len(logits := [slot.logits for slot in slots if slot.logits is not None]) < len(slots):
            return
        job.tell(draft.add(draft.draw(logits)))
        if draft.is_finished:
            self._end(job, None)
            return
        for slot, reading in zip(slots, draft.readings, strict=True):
            slot.logits = None
            if len(reading) - slot.skipped > self._reach:  # it starts again from the last half, as `generate` does
                slot.held, slot.skipped = [], len(reading) - max(1, self._reach // 2)
