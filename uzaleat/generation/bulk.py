"""Runs many sequences to their ends: in the server's running batch, or one at a time where the engine cannot decode."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from uzaleat.engine.decoder import Decoder
from uzaleat.errors import TextTooLongError
from uzaleat.generation.batching import SlotBatch
from uzaleat.generation.completion import Writer
from uzaleat.generation.jobs import InTurn, Job, News, Runner
from uzaleat.generation.sequence import SequenceState
from uzaleat.plugins.engine_runtime import EngineRuntime
from uzaleat.plugins.runtime import Runtime

State = TypeVar("State", bound=SequenceState)


def reach_of(runtime: Runtime, context: int | None) -> int:
    """The tokens that a sequence can read. Only the engine's slots can have another `context` than the runtime."""
    has_slots = isinstance(runtime, EngineRuntime) and runtime.decodes and runtime.engine.trace.is_bounded
    return min(context, runtime.sizes.context) if context and has_slots else runtime.reach


@contextmanager
def _runner(runtime: Runtime, slots: int, context: int | None) -> Iterator[Runner[SequenceState]]:
    def alone(sequence: SequenceState) -> Iterator[str]:
        runtime.reader.forget()
        return iter(Writer(runtime, sequence))

    if not (isinstance(runtime, EngineRuntime) and runtime.decodes):
        yield InTurn(alone, lambda sequence: 0)
        return
    engine, reach = runtime.engine, reach_of(runtime, context)
    with closing(Decoder(engine.device, engine.trace, reach, slots, temporary=True)) as decoder:
        yield SlotBatch(decoder, slots, reach)


def finish_all(
    runtime: Runtime,
    sequences: Iterable[State],
    on_finished: Callable[[State], None],
    slots: int,
    context: int | None = None,
) -> None:
    """Takes each sequence when there is a slot for it. Guidance needs two. The slots' memory is freed by the return.

    `on_finished` hears of each as it ends, in any order, even if Ctrl-C or a failure then ends the rest.
    """
    rest, waiting, ended = iter(sequences), deque[State](), deque[tuple[State, News]]()
    most = slots  # sequences at once; fewer, once they have not fitted the memory

    def job_for(sequence: State) -> Job[SequenceState]:
        def tell(news: News) -> None:
            if not isinstance(news, str):
                ended.append((sequence, news))

        return Job(sequence, tell, threading.Event())

    with _runner(runtime, slots, context) as runner:
        while True:
            while len(runner.jobs) < most and (sequence := waiting.popleft() if waiting else next(rest, None)):
                if not runner.admit(job_for(sequence)):
                    waiting.appendleft(sequence)
                    break
            if not runner.jobs:
                assert not waiting, "guidance needs two slots"
                return
            try:
                runner.advance()
            finally:
                for sequence, failure in ended:
                    if not failure:
                        on_finished(sequence)
            while ended:
                sequence, failure = ended.popleft()
                if isinstance(failure, TextTooLongError) and runner.jobs:
                    waiting.append(sequence)
                    most = len(runner.jobs)
                elif isinstance(failure, Exception):
                    raise failure
