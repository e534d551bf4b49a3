"""Work that the HTTP thread hands to the model's thread, and the line in which it waits."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NoReturn, Protocol, TypeVar

from uzaleat.serving.limits import MOST_WAITING
from uzaleat.serving.refusals import Refusal

Work = TypeVar("Work")
News = str | Exception | None  # a piece of text; or the job's end, by a failure or with all done


@dataclass(eq=False)
class Job(Generic[Work]):
    work: Work
    tell: Callable[[News], None]
    abandoned: threading.Event  # by its client
    reused_tokens: int = 0  # of its prompt, which the model had read before


class Runner(Protocol[Work]):
    @property
    def jobs(self) -> Sequence[Job[Work]]:
        """Those that it is running."""

    def admit(self, job: Job[Work]) -> bool:
        """Whether it had room."""

    def advance(self) -> None:
        """A short stretch of work, after which others may join. A failure goes to the jobs that it ends."""


class InTurn(Generic[Work]):
    """Runs one job at a time."""

    def __init__(self, start: Callable[[Work], Iterator[str]]) -> None:
        self._start = start
        self._pieces: Iterator[str] = iter(())
        self.jobs: list[Job[Work]] = []

    def admit(self, job: Job[Work]) -> bool:
        if self.jobs:
            return False
        self.jobs, self._pieces = [job], self._start(job.work)
        return True

    def advance(self) -> None:
        (job,), news = self.jobs, None
        try:
            piece = None if job.abandoned.is_set() else next(self._pieces, None)
        except Exception as error:
            piece, news = None, error
        job.tell(news or piece)
        if piece is None:
            self.jobs, self._pieces = [], iter(())


class Line(Generic[Work]):
    """First come, first served. Any thread may join it; one calls `serve`."""

    def __init__(self, runner: Runner[Work]) -> None:
        self._runner = runner
        self._waiting: deque[Job[Work]] = deque()
        self._changed = threading.Condition()
        self._closed = False

    def require_room(self, count: int = 1) -> None:
        with self._changed:
            self._waiting = deque(job for job in self._waiting if not job.abandoned.is_set())
            if self._closed:
                raise _closing()
            if len(self._waiting) + count > MOST_WAITING:
                message = f"the queue is at its limit of {MOST_WAITING} replies; try again soon"
                raise Refusal(429, message, "queue_full")

    def join(self, jobs: Sequence[Job[Work]]) -> None:
        with self._changed:
            self.require_room(len(jobs))
            self._waiting += jobs
            self._changed.notify()

    def serve(self) -> NoReturn:
        """Until Ctrl-C or another signal unwinds it."""
        runner = self._runner
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._waiting or runner.jobs)
                    while self._waiting and (self._waiting[0].abandoned.is_set() or runner.admit(self._waiting[0])):
                        self._waiting.popleft()
                if runner.jobs:
                    runner.advance()
        finally:
            with self._changed:
                self._closed = True
                for job in (*runner.jobs, *self._waiting):
                    job.tell(_closing())


def _closing() -> Refusal:
    return Refusal(503, "the server is shutting down", "shutting_down")
